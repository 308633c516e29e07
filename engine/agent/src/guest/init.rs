//! The guest's first process, which does for the agent what takes the real root.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use dsec_linux::cgroup::{Frozen, Limits};
use dsec_linux::mount::{Mount, READ_ONLY};
use dsec_linux::namespace::MountNamespace;
use dsec_linux::process::SingleThreaded;
use dsec_linux::{Context, machine};
use dsec_proto::guest::{Assemble, Body, ReadChanges, Wake};
use dsec_proto::limits::CHUNK_BYTES;
use dsec_proto::message::{ChangedFiles, Chunk, Done, Stream};
use dsec_proto::{Code, Fault, Result};
use dsec_sandbox::changes::{self, Selection};
use dsec_sandbox::rootfs::{self, Devices, Rootfs};
use rustix::process::WaitOptions;
use rustix::system::RebootCommand;

use super::boot::{AGENT_USER, Booted};
use super::init_call::InitCall;
use super::network::Network;
use super::{disks, privileged, reclaim};

/// The name of the one sandbox's cgroup.
const SANDBOX: &str = "sandbox";

/// The kernel's own never changes, and so is the same in all clones. This file is mounted over it.
const BOOT_ID: &str = "boot_id";

/// Processes stop at once, unless they are waiting for a disk or a layer.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(1);

struct Init {
    booted: Booted,
    is_assembled: bool,
    layers: Vec<String>,
    suspension: Option<Frozen>,
    sandbox: Option<String>,
    network: Network,
}

pub fn run(alone: SingleThreaded) -> ! {
    let booted = Booted::boot(alone).unwrap_or_else(|error| halt(error));
    let network = Network::new(booted.agent);
    let mut init =
        Init { booted, is_assembled: false, layers: Vec::new(), suspension: None, sandbox: None, network };
    while let Ok(call) = InitCall::next(&init.booted.init_calls) {
        let outcome = call.request().and_then(|request| init.answer(&call, request));
        let _ = call.reply(outcome.map_or_else(Body::from, |()| Done {}.into()));
    }
    let ended = rustix::process::waitpid(Some(init.booted.agent), WaitOptions::empty()).ok().flatten();
    match ended.and_then(|(_, status)| status.terminating_signal()) {
        Some(signal) => halt(format_args!("the agent was killed by signal {signal}")),
        None => halt("the agent has exited"),
    }
}

/// Ends the machine. To exit would do that too, with a stack trace in place of the console's last lines.
pub fn halt(reason: impl std::fmt::Display) -> ! {
    eprintln!("dsec-init: {reason}");
    // SAFETY: the call takes only a number.
    unsafe { libc::tcdrain(libc::STDERR_FILENO) };
    let _ = rustix::system::reboot(RebootCommand::Restart);
    std::process::exit(1)
}

impl Init {
    fn answer(&mut self, call: &InitCall, request: Body) -> Result<()> {
        match request {
            Body::Assemble(request) => self.assemble(&request).map_err(unavailable),
            Body::Wake(request) => self.wake(*request),
            Body::SetAddresses(request) => self.network.configure(&request.addresses),
            Body::Suspend(_) if self.suspension.is_some() || !self.is_assembled => Ok(()),
            Body::Suspend(_) => self.freeze().map(|frozen| self.suspension = Some(frozen)),
            Body::ReadChanges(request) => self.read_changes(call, &request),
            Body::ListChanges(_) => call.reply(self.list_changes().map_err(Fault::internal)?),
            other => Err(other.unexpected()),
        }
    }

    fn assemble(&mut self, request: &Assemble) -> dsec_linux::Result<()> {
        let Assemble { memory_bytes, cpu_millis, pids, .. } = *request;
        let limits = Limits { memory_bytes, cpu_millis, pids, is_best_effort: false };
        let is_privileged = machine::is_claimed();
        let cgroups = self.booted.cgroups.create_sandbox(
            SANDBOX,
            limits,
            if is_privileged { 0 } else { AGENT_USER },
        )?;
        let delegated = cgroups.open_for_agent()?;
        self.layers = disks::mount_layers(request)?;
        let root = disks::mount(&self.layers, request.disk_bytes)?;
        if request.reclaim {
            reclaim::drop_cold_files()?;
        }
        if self.sandbox.is_none() {
            renew_boot_id()?;
        }
        let boot_id = Mount::bind(Path::new(BOOT_ID), READ_ONLY)?;
        let inside = MountNamespace::of(self.booted.agent)?;

        let extras = is_privileged.then(|| privileged::Mounts::prepare(Path::new(disks::VOLUME), &cgroups));
        let extras = extras.transpose()?;
        let (devices, limits) =
            if is_privileged { (Devices::of_machine(), None) } else { (Devices::make(), Some(&cgroups)) };
        let prepare = |devices| Rootfs::prepare(root, devices, rootfs::shm_bytes(memory_bytes), None, limits);
        let handed = devices.and_then(prepare).and_then(|rootfs| {
            inside.enter()?;
            extras.map_or_else(|| rootfs.assemble(), |extras| extras.assemble(&rootfs))?;
            boot_id.attach("proc/sys/kernel/random/boot_id")?;
            rootfs.hand_over(&self.booted.launcher, &delegated)
        });
        self.is_assembled = handed.is_ok();
        self.booted.return_to_init().and(handed)
    }

    fn wake(&mut self, wake: Wake) -> Result<()> {
        take_in(&wake)?;
        if self.sandbox.as_ref() != Some(&wake.sandbox) {
            renew_boot_id().map_err(unavailable)?;
            self.sandbox = Some(wake.sandbox);
        }
        self.suspension = None;
        Ok(())
    }

    fn freeze(&self) -> Result<Frozen> {
        self.booted.cgroups.freeze_sandbox(SANDBOX, FREEZE_TIMEOUT).map_err(unavailable)
    }

    fn list_changes(&self) -> std::io::Result<ChangedFiles> {
        let upper = File::open(disks::UPPER)?;
        changes::list(upper.into(), || rootfs::mount_view(Path::new("."), &self.layers, None))
    }

    fn read_changes(&self, call: &InitCall, request: &ReadChanges) -> Result<()> {
        let select = |paths| Selection::new(paths, request.workdir.as_deref().unwrap_or("/"));
        let selection = request.paths.as_deref().map(select).transpose().map_err(Fault::invalid)?;
        let _frozen = self.suspension.is_none().then(|| self.freeze()).transpose()?;
        let open = |path| File::open(path).map(Into::into).map_err(Fault::of_pack);
        match selection {
            Some(selection) => {
                send(call, changes::of_paths(open(disks::MERGED)?, selection, request.max_bytes))
            }
            None => {
                match changes::of_upper(open(disks::UPPER)?, request.max_bytes).map_err(Fault::of_pack)? {
                    Some(tar) => send(call, tar),
                    None => Ok(()),
                }
            }
        }
    }
}

/// Sets the guest's clock, and renews its randomness.
pub fn take_in(Wake { unix_s, entropy, .. }: &Wake) -> Result<()> {
    let now = Duration::try_from_secs_f64(*unix_s).map_err(|_| Fault::invalid("unix_s is not a time"))?;
    let seed = entropy.first_chunk().ok_or_else(|| Fault::invalid("entropy must be at least 32 bytes"))?;
    machine::set_wall_clock(now).and_then(|()| machine::reseed(seed)).map_err(unavailable)
}

fn send(call: &InitCall, mut tar: impl Read) -> Result<()> {
    loop {
        let mut data = Vec::with_capacity(CHUNK_BYTES);
        if tar.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut data).map_err(Fault::of_pack)? == 0 {
            return Ok(());
        }
        call.reply(Chunk { stream: Stream::Data, data })?;
    }
}

fn renew_boot_id() -> dsec_linux::Result<()> {
    fs::read("/proc/sys/kernel/random/uuid").and_then(|id| fs::write(BOOT_ID, id)).step("make a boot id")
}

pub fn unavailable(error: dsec_linux::Error) -> Fault {
    Fault::new(Code::Unavailable, format!("the guest {error}"))
}
