//! One VM on the host. All of it blocks, and each change runs to its end before the next begins.
//!
//! ```text
//!        furnish, start            save
//! Idle ─────────────────▶ Running ──────▶ Idle, with a snapshot          any ──remove──▶ Removed
//!                            ▲────restore────┘
//! ```

use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use dsec_container::Limits;
use dsec_linux::core_scheduling::{self, Support};
use dsec_linux::{Context, Error, Result};
use dsec_vmm::control::{self, LastWords, StartError};
use dsec_vmm::spec::{Confinement, Launch, Origin};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};

use super::{Design, remove_folder};
use crate::node::Settings;

const DESIGN: &str = "design.json";
const RUNNING: &str = "running";
const PAUSED: &str = "paused";
/// A snapshot that is not yet the VM, or no longer.
const SPARE: &str = "spare";

/// Monitors' users and groups start here, above those of containers and their agents.
const FIRST_USER: u32 = 0x7003_0000;

/// How long after its agent's last byte a failed guest may take to end.
const DYING: Timespec = Timespec { tv_sec: 3, tv_nsec: 0 };

#[derive(Debug)]
pub struct Vm {
    settings: Arc<Settings>,
    name: String,
    pub design: Design,
    placement: Placement,
    life: Mutex<Life>,
}

#[derive(Debug, Default)]
pub struct Placement {
    /// A number that no other live VM of the node has.
    pub seat: u32,
    pub cores: Vec<usize>,
    pub is_latency_sensitive: bool,
}

#[derive(Debug)]
enum Life {
    Idle,
    /// With its monitor's pidfd.
    Running(OwnedFd),
    Removed,
}

impl Vm {
    pub fn new(settings: Arc<Settings>, name: String, design: Design, placement: Placement) -> Self {
        Self { settings, name, design, placement, life: Mutex::new(Life::Idle) }
    }

    /// What an earlier engine left of a VM, and whether that is a snapshot.
    pub fn find(settings: Arc<Settings>, name: String, placement: Placement) -> Result<(Self, bool)> {
        let design = fs::read(super::folder(&settings).join(&name).join(DESIGN))
            .and_then(|bytes| Ok(serde_json::from_slice(&bytes)?))
            .step("read a VM's design")?;
        let vm = Self::new(settings, name, design, placement);
        remove_folder(&vm.path(SPARE))?;
        let is_saved = vm.path(PAUSED).exists();
        if is_saved {
            vm.settings.site.cgroups().kill_sandbox(&vm.name)?;
        } else {
            let (_, monitor) = vm.settings.site.connect_agent(&vm.name)?;
            *vm.lock()? = Life::Running(open_process(monitor)?);
        }
        Ok((vm, is_saved))
    }

    /// Makes its folder and its cgroups.
    pub fn furnish(&self, limits: Limits) -> Result<()> {
        let _life = self.lock()?;
        fs::create_dir_all(self.path(""))
            .and_then(|()| fs::write(self.path(DESIGN), serde_json::to_vec(&self.design)?))
            .step("write a VM's design")?;
        self.settings.site.cgroups().create_sandbox(&self.name, limits, 0).map(drop)
    }

    pub fn start(&self, origin: Origin, layers: Vec<PathBuf>) -> Result<(), StartError> {
        let mut life = self.lock()?;
        *life = Life::Running(self.start_monitor(origin, layers)?);
        Ok(())
    }

    /// Writes a snapshot, and lets the VM run on.
    pub fn snapshot(&self, to: &Path) -> Result<()> {
        let _life = self.lock()?;
        control::snapshot(&self.path(RUNNING), to).map(drop)
    }

    /// Writes a snapshot, and ends the monitor. After a failure the VM runs on.
    pub fn save(&self) -> Result<()> {
        let mut life = self.lock()?;
        let _frozen = control::snapshot(&self.path(RUNNING), &self.path(SPARE))?;
        fs::rename(self.path(SPARE), self.path(PAUSED)).step("keep a snapshot")?;
        life.change_to(Life::Idle);
        // Whatever stays goes with the next start.
        let _ = remove_folder(&self.path(RUNNING));
        let _ = dsec_vmm::snapshot::evict(&self.path(PAUSED));
        Ok(())
    }

    /// The snapshot is gone before anyone speaks to the guest, so that nothing which it then does is ever undone.
    pub fn restore(&self, layers: Vec<PathBuf>) -> Result<(), StartError> {
        let mut life = self.lock()?;
        *life = Life::Running(self.start_monitor(Origin::Restore { snapshot: self.path(PAUSED) }, layers)?);
        let spent = fs::rename(self.path(PAUSED), self.path(SPARE)).step("use up a snapshot");
        spent.inspect_err(|_| life.change_to(Life::Idle))?;
        let _ = remove_folder(&self.path(SPARE));
        Ok(())
    }

    pub fn attach_tap(&self, tap: BorrowedFd) -> Result<()> {
        let _life = self.lock()?;
        control::attach_tap(&self.path(RUNNING), tap)
    }

    /// Gives what the monitor and the guest said last, and whether they have ended.
    pub fn last_words(&self) -> Result<(LastWords, bool)> {
        let has_ended = self.lock()?.has_ended(Some(&DYING));
        Ok((control::last_words(&self.path(RUNNING)), has_ended))
    }

    pub fn remove(&self) -> Result<()> {
        // This cuts short a start or a snapshot, which would hold the lock for long.
        let killed = self.settings.site.cgroups().kill_sandbox(&self.name);
        self.lock()?.change_to(Life::Removed);
        killed.and(self.settings.site.remove_container(&self.name)).and(remove_folder(&self.path("")))
    }

    fn start_monitor(&self, origin: Origin, layers: Vec<PathBuf>) -> Result<OwnedFd, StartError> {
        let (site, Design { accelerator, kernel, shape }) = (&self.settings.site, self.design.clone());
        let (cgroups, user) = (site.cgroups().sandbox(&self.name), FIRST_USER + self.placement.seat);
        let confinement = Confinement {
            uid: user,
            gid: user,
            legacy_cgroups: cgroups.distinct_legacy().into_iter().map(PathBuf::from).collect(),
            cgroup: Some(cgroups.unified),
            cores: self.placement.cores.clone(),
        };
        let (folder, agent_socket) = (self.path(RUNNING), site.agent_socket(&self.name));
        let launch = Launch { accelerator, kernel, shape, origin, layers, folder, agent_socket, confinement };
        let monitor = control::start(&launch)?;
        let take_in = || {
            if self.placement.is_latency_sensitive && core_scheduling::support() == Support::Present {
                core_scheduling::give_own_cookie(monitor)?;
            }
            open_process(monitor)
        };
        Ok(take_in().inspect_err(|_| control::end(monitor))?)
    }

    fn path(&self, name: &str) -> PathBuf {
        super::folder(&self.settings).join(&self.name).join(name)
    }

    fn lock(&self) -> Result<MutexGuard<'_, Life>> {
        let life = self.life.lock().expect("a panic ends the process");
        if matches!(*life, Life::Removed) { Err(Error::new("use a VM", "it was removed")) } else { Ok(life) }
    }
}

impl Life {
    /// Ends the monitor, if there is one.
    fn change_to(&mut self, next: Self) {
        if let Self::Running(monitor) = &*self {
            let _ = process::pidfd_send_signal(monitor, Signal::KILL);
            while !self.has_ended(None) {}
            // One that was adopted is another's to reap.
            let _ = process::waitid(WaitId::PidFd(monitor.as_fd()), WaitIdOptions::EXITED);
        }
        *self = next;
    }

    fn has_ended(&self, patience: Option<&Timespec>) -> bool {
        let Self::Running(monitor) = self else { return true };
        rustix::event::poll(&mut [PollFd::new(monitor, PollFlags::IN)], patience) == Ok(1)
    }
}

fn open_process(monitor: Pid) -> Result<OwnedFd> {
    process::pidfd_open(monitor, PidfdFlags::empty()).step("open a monitor's process")
}
