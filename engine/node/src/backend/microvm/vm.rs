//! One microVM on the host. All of it blocks.
//!
//! ```text
//!        create, start             save
//! Idle ─────────────────▶ Running ──────▶ Idle, with a snapshot
//!                            ▲────restore────┘
//! ```

use std::fs::{self, File};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use dsec_container::Limits;
use dsec_linux::{Context, Result};
use dsec_vmm::control::{self, StartError};
use dsec_vmm::spec::{Launch, Origin};
use rustix::fs::SeekFrom;

use super::design::Design;
use crate::backend::vm::{Life, RUNNING, Resources, entries, remove_folder};

const DESIGN: &str = "design.json";
const PAUSED: &str = "paused";
/// A snapshot that is not yet the VM, or no longer.
const SPARE: &str = "spare";

/// The design of what an earlier engine left, and whether that is a snapshot.
pub fn find(vm: &Resources) -> Result<(Design, bool)> {
    let design = read_design(&vm.path(""))?;
    remove_folder(&vm.path(SPARE))?;
    let is_saved = vm.path(PAUSED).exists();
    if is_saved { vm.settings.containers.cgroups().kill_sandbox(&vm.name) } else { vm.adopt() }?;
    Ok((design, is_saved))
}

pub fn create(vm: &Resources, design: &Design, limits: Limits) -> Result<()> {
    let _life = vm.lock()?;
    vm.create(limits)?;
    write_design(&vm.path(""), design)
}

pub fn write_design(folder: &Path, design: &Design) -> Result<()> {
    let write = || fs::write(folder.join(DESIGN), serde_json::to_vec(design)?);
    write().step("write a VM's design")
}

pub fn read_design(folder: &Path) -> Result<Design> {
    let read = || std::io::Result::Ok(serde_json::from_slice(&fs::read(folder.join(DESIGN))?)?);
    read().step("read a VM's design")
}

/// Copies the files of several folders into a new one, with their times, and with holes for their zeros.
pub fn gather(folders: &[PathBuf], to: &Path) -> Result<()> {
    const BLOCK_BYTES: usize = 64 << 10;
    let copy = |path: PathBuf| {
        let (source, copy) =
            (File::open(&path)?, File::create_new(to.join(path.file_name().unwrap_or_default()))?);
        let (facts, mut block) = (source.metadata()?, vec![0; BLOCK_BYTES]);
        let mut offset = 0;
        while let Ok(start) = rustix::fs::seek(&source, SeekFrom::Data(offset)) {
            let length = source.read_at(&mut block, start)?;
            if block[..length].iter().any(|byte| *byte != 0) {
                copy.write_all_at(&block[..length], start)?;
            }
            offset = start + length.max(1) as u64;
        }
        copy.set_len(facts.len()).and(copy.set_modified(facts.modified()?))
    };
    let files = folders.iter().map(|folder| entries(folder)).collect::<Result<Vec<_>>>()?;
    fs::create_dir_all(to)
        .and_then(|()| files.into_iter().flatten().try_for_each(copy))
        .step("copy a checkpoint from the store")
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
