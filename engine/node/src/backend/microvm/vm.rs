//! One microVM on the host. All of it blocks.
//!
//! ```text
//!        create, start             save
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

use super::design::Design;
use crate::backend::vm::{Life, RUNNING, Resources, remove_folder};

const DESIGN: &str = "design.json";
const PAUSED: &str = "paused";
/// A snapshot that is not yet the VM, or no longer.
const SPARE: &str = "spare";

/// The design of what an earlier engine left, and whether that is a snapshot.
pub fn find(vm: &Resources) -> Result<(Design, bool)> {
    let design = fs::read(vm.path(DESIGN))
        .and_then(|bytes| Ok(serde_json::from_slice(&bytes)?))
        .step("read a VM's design")?;
    remove_folder(&vm.path(SPARE))?;
    let is_saved = vm.path(PAUSED).exists();
    if is_saved { vm.settings.containers.cgroups().kill_sandbox(&vm.name) } else { vm.adopt() }?;
    Ok((design, is_saved))
}

pub fn create(vm: &Resources, design: &Design, limits: Limits) -> Result<()> {
    let _life = vm.lock()?;
    vm.create(limits)?;
    let write = || fs::write(vm.path(DESIGN), serde_json::to_vec(design)?);
    write().step("write a VM's design")
}

pub fn start(vm: &Resources, design: Design, origin: Origin, layers: Vec<PathBuf>) -> Result<(), StartError> {
    let mut life = vm.lock()?;
    *life = start_monitor(vm, design, origin, layers)?;
    Ok(())
}

/// Writes a snapshot, and lets the VM run on.
pub fn snapshot(vm: &Resources, to: &Path) -> Result<()> {
    let _life = vm.lock()?;
    control::snapshot(&vm.path(RUNNING), to).map(drop)
}

/// Writes a snapshot, and ends the monitor. After a failure the VM runs on.
pub fn save(vm: &Resources) -> Result<()> {
    let mut life = vm.lock()?;
    let _frozen = control::snapshot(&vm.path(RUNNING), &vm.path(SPARE))?;
    fs::rename(vm.path(SPARE), vm.path(PAUSED)).step("keep a snapshot")?;
    life.change_to(Life::Idle);
    // Whatever stays goes with the next start.
    let _ = remove_folder(&vm.path(RUNNING));
    let _ = dsec_vmm::snapshot::evict(&vm.path(PAUSED));
    Ok(())
}

/// The snapshot is gone before anyone speaks to the guest, so that nothing which it then does is ever undone.
pub fn restore(vm: &Resources, design: Design, layers: Vec<PathBuf>) -> Result<(), StartError> {
    let mut life = vm.lock()?;
    *life = start_monitor(vm, design, Origin::Restore { snapshot: vm.path(PAUSED) }, layers)?;
    let spent = fs::rename(vm.path(PAUSED), vm.path(SPARE)).step("use up a snapshot");
    spent.inspect_err(|_| life.change_to(Life::Idle))?;
    let _ = remove_folder(&vm.path(SPARE));
    Ok(())
}

pub fn attach_tap(vm: &Resources, tap: BorrowedFd) -> Result<()> {
    let _life = vm.lock()?;
    control::attach_tap(&vm.path(RUNNING), tap)
}

fn start_monitor(
    vm: &Resources,
    design: Design,
    origin: Origin,
    layers: Vec<PathBuf>,
) -> Result<Life, StartError> {
    let Design { accelerator, kernel, shape } = design;
    let (folder, agent_socket) = (vm.path(RUNNING), vm.settings.containers.agent_socket(&vm.name));
    let confinement = vm.confinement();
    let launch = Launch { accelerator, kernel, shape, origin, layers, folder, agent_socket, confinement };
    Ok(vm.take_in(control::start(&launch)?)?)
}
