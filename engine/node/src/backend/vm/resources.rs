//! What a VM has on the host: its folder, its cgroups and its monitor's process. All of it blocks.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use dsec_container::Limits;
use dsec_linux::core_scheduling::{self, Support};
use dsec_linux::{Context, Error, Result};
use dsec_vmm::control::{self, ExitReport};
use dsec_vmm::spec::Confinement;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};

use super::folder::{folder, remove_folder};
use crate::backend::context::Description;
use crate::config::Settings;

/// The monitor's own folder.
pub const RUNNING: &str = "running";

/// Monitors' users and groups start here, above those of containers and their agents.
const FIRST_USER: u32 = 0x7003_0000;

/// How long after its agent's last byte a failed guest may take to end.
const DYING: Timespec = Timespec { tv_sec: 3, tv_nsec: 0 };

#[derive(Debug)]
pub struct Resources {
    pub settings: Arc<Settings>,
    pub name: String,
    pub placement: Placement,
    life: Mutex<Life>,
}

#[derive(Debug, Default)]
pub struct Placement {
    /// A number that no other live VM of the node has.
    pub permit: u32,
    pub cores: Vec<usize>,
    pub is_latency_sensitive: bool,
}

#[derive(Debug)]
pub enum Life {
    Idle,
    /// With its monitor's pidfd.
    Running(OwnedFd),
    Removed,
}

impl Resources {
    pub fn new(settings: Arc<Settings>, name: String, placement: Placement) -> Self {
        Self { settings, name, placement, life: Mutex::new(Life::Idle) }
    }

    pub fn of(settings: &Arc<Settings>, sandbox: &Description) -> Arc<Self> {
        let placement = Placement {
            permit: sandbox.permit.number,
            cores: settings.cores_of(&sandbox.permit),
            is_latency_sensitive: sandbox.spec.latency_sensitive,
        };
        Self::new(settings.clone(), sandbox.name.clone(), placement).into()
    }

    /// Makes its folder and its cgroups.
    pub fn create(&self, limits: Limits) -> Result<()> {
        fs::create_dir_all(self.path("")).step("make a VM's folder")?;
        self.settings.containers.cgroups().create_sandbox(&self.name, limits, 0).map(drop)
    }

    pub fn confinement(&self) -> Confinement {
        let (cgroups, user) =
            (self.settings.containers.cgroups().sandbox(&self.name), FIRST_USER + self.placement.permit);
        Confinement {
            uid: user,
            gid: user,
            legacy_cgroups: cgroups.distinct_legacy().into_iter().map(PathBuf::from).collect(),
            cgroup: Some(cgroups.unified),
            cores: self.placement.cores.clone(),
        }
    }

    /// For a monitor that has just been started. After a failure it has ended.
    pub fn take_in(&self, monitor: Pid) -> Result<Life> {
        let take_in = || {
            if self.placement.is_latency_sensitive && core_scheduling::support() == Support::Present {
                core_scheduling::give_own_cookie(monitor)?;
            }
            open_process(monitor)
        };
        take_in().map(Life::Running).inspect_err(|_| control::end(monitor))
    }

    /// Finds the monitor that an earlier engine started.
    pub fn adopt(&self) -> Result<()> {
        let monitor = self.settings.containers.connect_agent(&self.name)?.1.pid;
        *self.lock()? = Life::Running(open_process(monitor)?);
        Ok(())
    }

    /// Gives what the monitor and the guest said last, and whether they have ended.
    pub fn exit_report(&self) -> Result<(ExitReport, bool)> {
        let has_ended = self.lock()?.has_ended(Some(&DYING));
        Ok((control::exit_report(&self.path(RUNNING)), has_ended))
    }

    pub fn remove(&self) -> Result<()> {
        // This cuts short a start or a snapshot, which would hold the lock for long.
        let killed = self.settings.containers.cgroups().kill_sandbox(&self.name);
        self.lock()?.change_to(Life::Removed);
        killed.and(self.settings.containers.remove_container(&self.name)).and(remove_folder(&self.path("")))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        folder(&self.settings).join(&self.name).join(name)
    }

    /// Each change holds this, and so runs to its end before the next begins.
    pub fn lock(&self) -> Result<MutexGuard<'_, Life>> {
        let life = self.life.lock().expect("a panic ends the process");
        if matches!(*life, Life::Removed) { Err(Error::new("use a VM", "it was removed")) } else { Ok(life) }
    }
}

impl Life {
    /// Ends the monitor, if there is one.
    pub fn change_to(&mut self, next: Self) {
        if let Self::Running(monitor) = &*self {
            let _ = process::pidfd_send_signal(monitor, Signal::KILL);
            while !self.has_ended(None) {}
            // One that was adopted is another's to reap.
            let _ = process::waitid(WaitId::PidFd(monitor.as_fd()), WaitIdOptions::EXITED);
        }
        *self = next;
    }

    fn has_ended(&self, timeout: Option<&Timespec>) -> bool {
        let Self::Running(monitor) = self else { return true };
        rustix::event::poll(&mut [PollFd::new(monitor, PollFlags::IN)], timeout) == Ok(1)
    }
}

fn open_process(monitor: Pid) -> Result<OwnedFd> {
    process::pidfd_open(monitor, PidfdFlags::empty()).step("open a monitor's process")
}
