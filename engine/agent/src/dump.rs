//! A container's agent in a checkpoint. With any process left it is dumped too, and so keeps its sessions, jobs and
//! steps. Otherwise a new agent takes over its [`Remains`].

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use dsec_linux::channel::Channel;
use dsec_linux::thread::Status;
use dsec_proto::guest::{DumpReady, PrepareDump, Remains, SmallFile};
use dsec_proto::{Code, Fault, Result};
use dsec_sandbox::parking::{self, BUSY, CHANNEL, PARK, PARKED, RESTORED, SESSIONS};
use dsec_sandbox::{rootfs, skeleton};
use tokio::task::spawn_local;

use crate::agent::Agent;
use crate::image_shell::ImageShell;
use crate::outside::{self, Gaps};
use crate::owner::{reset_ids, with_known_ids};
use crate::pipe::Pipe;
use crate::process::exhausted;
use crate::{engine, main_process};

/// How long a dump waits for file calls. A file that one is writing would not fit what is saved of its helper.
const HELPER_TIMEOUT: Duration = Duration::from_secs(30);

/// A longer one stays in the sandbox's own layer.
const MAX_NAME_FILE_BYTES: u64 = 256 << 10;

/// The label of each file of its limits, whose number depends on the host.
const LIMIT: &str = "limit";

pub fn prepare(agent: &Rc<Agent>, request: &PrepareDump) -> Result<DumpReady> {
    check_spawns(agent)?;
    if request.with_sessions {
        agent.sessions.mount()?;
    }
    let has_more_than_files = agent.runner.reaper.has_processes()
        || has_ipc_objects()
        || !agent.sessions.is_empty()
        || agent.jobs.has_leader()
        || !agent.watchers.is_empty()
        || main_process::is_supervised(&agent.main);
    let descriptor = (has_more_than_files || request.is_scaffold).then(|| await_helper(agent)).transpose()?;
    Ok(DumpReady { remains: remains(agent, has_more_than_files)?.into(), descriptor })
}

/// CRIU cannot dump a child that has the agent's memory. The pause has waited for each that was not held up.
fn check_spawns(agent: &Agent) -> Result<()> {
    let spawns = agent.runner.reaper.spawns_under_way();
    let mut children = spawns.iter().filter_map(|spawn| Status::of(spawn.child()?.ok()?));
    if children.any(|child| child.is_stopped()) {
        let message = "cannot save a command that was stopped before its program began";
        return Err(Fault::new(Code::CheckpointFailed, message));
    }
    spawns
        .is_empty()
        .then_some(())
        .ok_or_else(|| Fault::new(Code::Unavailable, "a command is still starting"))
}

/// Comes first in the setup of a sandbox whose files are a checkpoint's.
pub fn inherit(agent: &Agent, remains: Remains) -> Result<()> {
    if let Some((path, bytes)) = remains.shell_path.zip(remains.shell) {
        let _ = agent.runner.image_shell.set(ImageShell::kept(&path, bytes));
    }
    agent.earlier_log.replace(remains.main_log.unwrap_or_default());
    renumber(agent);
    let is_changed = |file: &&SmallFile| read_small(&file.path).is_some_and(|found| found != **file);
    let mut changed = remains.name_files.iter().filter(is_changed);
    changed.try_for_each(|file| with_known_ids(|| fs::write(&file.path, &file.data))).map_err(Fault::internal)
}

fn remains(agent: &Agent, is_dumped: bool) -> Result<Remains> {
    let shell = agent.runner.image_shell.get().and_then(Option::as_ref);
    let (shell_path, shell) =
        shell.map_or(Ok(None), ImageShell::keep_if_changed)?.filter(|_| !is_dumped).unzip();
    let setup = agent.runner.defaults();
    let own = setup.system.iter().flat_map(|system| system.mounts.iter().flatten());
    let own =
        own.filter(|mount| mount.source.is_none() && !mount.read_only).map(|mount| mount.target.as_str());
    let has_files = |folder: &&str| fs::read_dir(folder).is_ok_and(|mut names| names.next().is_some());
    let given = [
        (!rootfs::has_plain_dev()).then_some("/dev"),
        (is_dumped && agent.sessions.is_mounted()).then_some(SESSIONS),
    ];
    let folders = given.into_iter().flatten().chain(["/dev/shm"].into_iter().chain(own).filter(has_files));
    Ok(Remains {
        main_log: (!is_dumped).then(|| main_process::read_log(&agent.main, &agent.earlier_log.borrow())),
        shell,
        shell_path,
        name_files: skeleton::NAME_FILES.into_iter().filter_map(read_small).collect(),
        memory_folders: folders.map(str::to_owned).collect(),
    })
}

fn read_small(path: &str) -> Option<SmallFile> {
    let is_plain =
        Path::new(path).symlink_metadata().is_ok_and(|it| it.is_file() && it.len() <= MAX_NAME_FILE_BYTES);
    let open =
        || File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path).ok();
    let mut data = Vec::new();
    is_plain.then(open)??.take(MAX_NAME_FILE_BYTES).read_to_end(&mut data).ok()?;
    Some(SmallFile { path: path.into(), data })
}

/// Those of System V outlive their processes.
fn has_ipc_objects() -> bool {
    let has_rows = |kind: &&str| {
        let mut start = String::new();
        let read = File::open(format!("/proc/sysvipc/{kind}"))
            .and_then(|it| it.take(512).read_to_string(&mut start));
        read.is_ok() && start.lines().count() > 1
    };
    ["shm", "sem", "msg"].iter().any(has_rows)
}

/// So that no handle from another branch comes to mean a new session or job.
pub fn renumber(agent: &Agent) {
    let number = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros().try_into().unwrap_or(0);
    agent.sessions.number_from(number);
    agent.runner.targets.number_from(number);
}

/// Gives the number of the socket that the helper is to take.
fn await_helper(agent: &Rc<Agent>) -> Result<i32> {
    let (channel, theirs) = Channel::pair().map_err(exhausted)?;
    let (number, parked) = (theirs.as_raw_fd(), agent.clone());
    let serve = async move {
        Pipe::new(channel.as_fd().try_clone_to_owned()?)?.until_readable().await?;
        drop(theirs);
        rustix::fs::fcntl_setfl(&channel, rustix::fs::OFlags::empty())?;
        if channel.receive_labelled()?.0 != PARK {
            return Ok(());
        }
        let start = Instant::now();
        while parked.runner.reaper.has_helpers() {
            if start.elapsed() > HELPER_TIMEOUT {
                return channel.send_labelled(BUSY, None);
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        if park(&parked, &channel).is_err() {
            // Without its descriptors it can vouch for nothing, so the sandbox is lost.
            std::process::exit(1);
        }
        io::Result::Ok(())
    };
    // The last one's engine may have died before it started a helper.
    agent.dump.replace(Some(spawn_local(serve).abort_handle())).into_iter().for_each(|last| last.abort());
    Ok(number)
}

/// Returns after the dump, or else in a restored copy.
fn park(agent: &Agent, channel: &Channel) -> io::Result<()> {
    let runner = &agent.runner;
    channel.send_labelled(CHANNEL, Some(channel.as_fd()))?;
    for file in runner.cgroups.take_files() {
        channel.send_labelled(LIMIT, Some(file.as_fd()))?;
    }
    outside::label("null", &runner.null);
    // SAFETY: nothing here yields, or uses any descriptor but the channel, before the gaps are filled.
    let (gaps, parked) = unsafe { Gaps::open(runner.cgroups.directory()) }?;
    parking::send(channel, parked, PARKED)?;

    let (mut parked, word) = parking::receive(channel, |fd| gaps.above(fd))?;
    let is_restored = word == RESTORED;
    if is_restored {
        // CRIU made the files of its pipes as root, and has left it that id for files.
        outside::reopen_pipes_to_all()?;
        reset_ids();
        parked
            .iter()
            .filter(|(label, _)| label == engine::ADDRESS)
            .try_for_each(|(_, fd)| engine::listen(fd))?;
        // This connection is the scaffold's.
        let ended = gaps.above(std::os::unix::net::UnixStream::pair()?.0)?;
        parked.retain(|(label, _)| label != engine::CONNECTION);
        parked.push((engine::CONNECTION.into(), ended));
    }
    gaps.fill(&parked)?;
    let limits = parked.into_iter().filter(|(label, _)| label == LIMIT).map(|(_, file)| file);
    runner.cgroups.put_back_files(limits.collect(), is_restored);
    if is_restored {
        runner.is_restored.set(true);
        runner.refused.start_over();
        runner.image_shell.get().into_iter().flatten().for_each(ImageShell::note_restore);
        renumber(agent);
    }
    Ok(())
}
