//! A container's part in a checkpoint: what the engine asks of its agent, and of the helper that runs CRIU.

use std::fs;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use dsec_container::checkpoint::helper::{Direction, Failure, Job, Outcome};
use dsec_container::checkpoint::{self, Folder};
use dsec_proto::frame::{self, Decoder};
use dsec_proto::guest::{Body, DumpReady, Frame, Remains};
use dsec_proto::limits::{MAX_FRAME_BYTES, MAX_MOUNTS, within};
use dsec_proto::{Code, Fault, Result};
use rustix::process::Pid;

use crate::backend::context::Context;
use crate::backend::interface::Saved;
use crate::host::{Host, unavailable};
use crate::interface;
use crate::runtime::on_own_thread;

const REMAINS: &str = "remains";

/// It is there if the container had TCP connections.
const CONNECTED: &str = "connected";

/// A checkpoint that has been found sound.
#[derive(Debug)]
pub struct Origin {
    pub saved: Saved,
    pub remains: Remains,
    pub was_connected: bool,
    has_parted_links: bool,
}

impl Origin {
    pub async fn check(saved: Saved) -> Result<Self> {
        let (id, state, has_processes) = (saved.id, state_of(&saved), saved.has_processes);
        let has_files = saved.local.as_ref().is_none_or(Folder::has_files);
        let read = move || {
            has_processes.then(criu).transpose()?;
            let damaged = |why: String| id.refused(format_args!("it is damaged: {why}"));
            has_files.then_some(()).ok_or_else(|| damaged("its files are missing".into()))?;
            checkpoint::verify(&state).map_err(damaged)?;
            let mut decoder = Decoder::default();
            decoder.feed(&fs::read(state.join(REMAINS)).map_err(unavailable)?);
            let (frame, _) = decoder.next::<Body>(MAX_FRAME_BYTES)?.ok_or_else(|| damaged(REMAINS.into()))?;
            Ok((
                *DumpReady::try_from(frame.body)?.remains,
                [CONNECTED, checkpoint::HARD_LINKS].map(|name| state.join(name).exists()),
            ))
        };
        let (remains, [was_connected, has_links]) = on_own_thread(read).await?;
        Ok(Self { has_parted_links: has_links && saved.local.is_none(), saved, remains, was_connected })
    }

    /// Its folder, and whether that lists hard links to be joined.
    pub fn state(&self) -> (PathBuf, bool) {
        (state_of(&self.saved), self.has_parted_links)
    }
}

/// Comes last, once the helper has done its part.
pub fn finish_state(state: &Path, ready: DumpReady, is_connected: bool) -> Result<()> {
    let mut bytes = Vec::new();
    frame::encode(&Frame::new(0, false, ready), &mut bytes)?;
    let files = [Some((REMAINS, bytes)), is_connected.then(|| (CONNECTED, Vec::new()))];
    files
        .into_iter()
        .flatten()
        .try_for_each(|(name, bytes)| fs::write(state.join(name), bytes))
        .map_err(unavailable)?;
    checkpoint::seal(state).map_err(unavailable)
}

/// Gives the restored agent, if there is one. It starts no process if files are all there is.
pub async fn run_helper(
    (host, context): (&Host, &Context),
    (agent, process): (Pid, OwnedFd),
    (state, has_parted_links): (PathBuf, bool),
    ready: &DumpReady,
    direction: Direction,
) -> Result<Option<Pid>> {
    let (descriptor, memory_folders) = (ready.descriptor, ready.remains.memory_folders.clone());
    if within("the number of folders in memory", memory_folders.len(), 0..=2 * MAX_MOUNTS)? == 0
        && descriptor.is_none()
        && !has_parted_links
    {
        return Ok(None);
    }
    let addresses =
        context.network.slot().into_iter().flat_map(|slot| [IpAddr::from(slot.v4()), slot.v6().into()]);
    let (containers, sandbox) = (host.settings.containers.clone(), context.about.name.clone());
    let (agent, addresses) = (agent.as_raw_pid(), addresses.collect());
    let run = move || {
        let processes =
            descriptor.map(|descriptor| criu().map(|program| (program, descriptor))).transpose()?;
        let job = Job {
            containers,
            sandbox,
            agent,
            state,
            memory_folders,
            has_parted_links,
            processes,
            addresses,
            direction,
        };
        let (mut child, channel) = interface::start("/proc/self/exe", "checkpoint").map_err(unavailable)?;
        let outcome = channel.send(&job, &[process.as_fd()]).and_then(|()| channel.receive::<Outcome>());
        child
            .wait()
            .and(outcome)
            .map_err(|error| unavailable(format_args!("the checkpoint's helper failed: {error}")))
    };
    let _thread = host.threads.checkpoints.acquire().await.map_err(Fault::internal)?;
    match on_own_thread(run).await?.0 {
        Ok(restored) => Ok(restored.and_then(Pid::from_raw)),
        Err(Failure::Failed(why)) => Err(host.failure(why)),
        Err(Failure::Unfit(why)) => host.disk.check_now().and(Err(unfit(context, &why))),
    }
}

pub fn unfit(context: &Context, why: &str) -> Fault {
    Fault::new(Code::CheckpointFailed, format!("cannot checkpoint sandbox {}: {why}", context.about.name))
}

/// A failure is not remembered, so CRIU can be installed under a running node. It blocks.
fn criu() -> Result<PathBuf> {
    static FOUND: OnceLock<PathBuf> = OnceLock::new();
    if let Some(found) = FOUND.get() {
        return Ok(found.clone());
    }
    let (program, _) =
        checkpoint::find_criu().map_err(|error| Fault::new(Code::Unsupported, error.to_string()))?;
    Ok(FOUND.get_or_init(|| program).clone())
}

fn state_of(saved: &Saved) -> PathBuf {
    saved.state.first().cloned().unwrap_or_default()
}
