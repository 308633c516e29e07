//! One microVM on the host. All of it blocks.
//!
//! ```text
//!        furnish, start            save
//! Idle ─────────────────▶ Running ──────▶ Idle, with a snapshot
//!                            ▲────restore────┘
//! ```

use std::fs;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use dsec_container::Limits;
use dsec_linux::{Context, Result};
use dsec_vmm::control::{self, StartError};
use dsec_vmm::spec::{Launch, Origin};

use super::berth::{Berth, Life, RUNNING};
use super::{Design, remove_folder};

const DESIGN: &str = "design.json";
const PAUSED: &str = "paused";
/// A snapshot that is not yet the VM, or no longer.
const SPARE: &str = "spare";

#[derive(Debug)]
pub struct Vm {
    pub berth: Berth,
    pub design: Design,
}

impl Vm {
    /// What an earlier engine left of a VM, and whether that is a snapshot.
    pub fn find(berth: Berth) -> Result<(Self, bool)> {
        let design = fs::read(berth.path(DESIGN))
            .and_then(|bytes| Ok(serde_json::from_slice(&bytes)?))
            .step("read a VM's design")?;
        remove_folder(&berth.path(SPARE))?;
        let is_saved = berth.path(PAUSED).exists();
        if is_saved { berth.settings.site.cgroups().kill_sandbox(&berth.name) } else { berth.adopt() }?;
        Ok((Self { berth, design }, is_saved))
    }

    pub fn furnish(&self, limits: Limits) -> Result<()> {
        let _life = self.berth.lock()?;
        self.berth.furnish(limits)?;
        let write = || fs::write(self.path(DESIGN), serde_json::to_vec(&self.design)?);
        write().step("write a VM's design")
    }

    pub fn start(&self, origin: Origin, layers: Vec<PathBuf>) -> Result<(), StartError> {
        let mut life = self.berth.lock()?;
        *life = self.start_monitor(origin, layers)?;
        Ok(())
    }

    /// Writes a snapshot, and lets the VM run on.
    pub fn snapshot(&self, to: &Path) -> Result<()> {
        let _life = self.berth.lock()?;
        control::snapshot(&self.path(RUNNING), to).map(drop)
    }

    /// Writes a snapshot, and ends the monitor. After a failure the VM runs on.
    pub fn save(&self) -> Result<()> {
        let mut life = self.berth.lock()?;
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
        let mut life = self.berth.lock()?;
        *life = self.start_monitor(Origin::Restore { snapshot: self.path(PAUSED) }, layers)?;
        let spent = fs::rename(self.path(PAUSED), self.path(SPARE)).step("use up a snapshot");
        spent.inspect_err(|_| life.change_to(Life::Idle))?;
        let _ = remove_folder(&self.path(SPARE));
        Ok(())
    }

    pub fn attach_tap(&self, tap: BorrowedFd) -> Result<()> {
        let _life = self.berth.lock()?;
        control::attach_tap(&self.path(RUNNING), tap)
    }

    fn start_monitor(&self, origin: Origin, layers: Vec<PathBuf>) -> Result<Life, StartError> {
        let (berth, Design { accelerator, kernel, shape }) = (&self.berth, self.design.clone());
        let (folder, agent_socket) = (self.path(RUNNING), berth.settings.site.agent_socket(&berth.name));
        let confinement = berth.confinement();
        let launch = Launch { accelerator, kernel, shape, origin, layers, folder, agent_socket, confinement };
        Ok(berth.take_in(control::start(&launch)?)?)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.berth.path(name)
    }
}
