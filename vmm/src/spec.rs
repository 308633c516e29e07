//! What a VM is made of, and where its monitor runs.

use std::fs::File;
use std::path::{Path, PathBuf};

use dsec_linux::{Context, Error, Result};
use serde::{Deserialize, Serialize};

use crate::window;

pub const MAX_VCPUS: u8 = 64;
pub const MIN_MEMORY_BYTES: u64 = 64 << 20;
pub const MAX_MEMORY_BYTES: u64 = 256 << 30;
/// A guest's memory is a multiple of this.
pub const MEMORY_STEP_BYTES: u64 = 2 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    pub accelerator: Accelerator,
    pub kernel: Kernel,
    pub shape: Shape,
    pub origin: Origin,
    /// EROFS files, for [`window::lay_out`]. A template has none, and is restored with any that fit.
    pub layers: Vec<PathBuf>,
    /// The VM's own, which is made anew. Files are hard-linked between it, its origin and its snapshots, so all
    /// must be on one mount and in one subvolume. The caller removes it once the monitor has ended.
    pub folder: PathBuf,
    /// Each connection here becomes one to the guest's agent. Its peer is the monitor's process.
    pub agent_socket: PathBuf,
    pub confinement: Confinement,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Accelerator {
    Kvm,
    /// QEMU's TCG.
    Emulated,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kernel {
    /// An ELF `vmlinux`.
    pub path: PathBuf,
    pub digest: String,
}

impl Kernel {
    /// Reads all of it, so a node does this once.
    pub fn at(path: &Path) -> Result<Self> {
        let digest =
            File::open(path).and_then(|file| Ok(blake3::Hasher::new().update_reader(file)?.finalize()));
        let digest = digest.step(format_args!("read the kernel {path:?}"))?.to_string();
        Ok(Self { path: path.to_owned(), digest })
    }
}

/// All that a guest can see of its machine before it mounts anything. A snapshot fits its own shape only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    /// With the kernel's share.
    pub memory_bytes: u64,
    pub vcpus: u8,
    pub disk_bytes: u64,
    /// A size class, from [`window::lay_out`].
    pub window_bytes: u64,
    pub layers_on: LayersOn,
    /// Whether the guest reclaims cold memory and reports its free pages.
    pub reclaims: bool,
    /// Whether the sandbox's root is the guest's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_privileged: bool,
}

/// The device that shows the window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayersOn {
    /// `/dev/pmem0`.
    Pmem,
    /// `/dev/vdb`, which is read-only. The disk is always `/dev/vda`.
    Block,
}

impl Shape {
    pub fn check(&self) -> Result<()> {
        let Self { memory_bytes, vcpus, window_bytes, .. } = *self;
        let problem = if !(1..=MAX_VCPUS).contains(&vcpus) {
            format!("it may have 1 to {MAX_VCPUS} vCPUs, not {vcpus}")
        } else if !(MIN_MEMORY_BYTES..=MAX_MEMORY_BYTES).contains(&memory_bytes)
            || !memory_bytes.is_multiple_of(MEMORY_STEP_BYTES)
        {
            format!("its memory must be 64 MiB to 256 GiB in steps of 2 MiB, not {memory_bytes} bytes")
        } else if window::size_class(window_bytes) != Some(window_bytes) {
            format!("{window_bytes} bytes is not a size that its window can have")
        } else {
            return Ok(());
        };
        Err(Error::new("make a VM", problem))
    }
}

/// Either way the VM writes to a new, empty top, and changes nothing of its origin.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Origin {
    /// `blank_disk` is the sealed lowest layer of the disk.
    Boot { blank_disk: PathBuf },
    /// The folder may be removed as soon as the VM has started.
    Restore { snapshot: PathBuf },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Confinement {
    /// No other process should be this user.
    pub uid: u32,
    pub gid: u32,
    /// The folder of the version 2 cgroup to be born in.
    pub cgroup: Option<PathBuf>,
    /// The folders of the version 1 cgroups to join.
    pub legacy_cgroups: Vec<PathBuf>,
    /// With none, those of the caller.
    pub cores: Vec<usize>,
}
