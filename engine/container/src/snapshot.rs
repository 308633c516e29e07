//! A container's files as they were at one moment, and tars of them in overlayfs's notation.
//!
//! What is read is a read-only copy that no container can reach. So nothing changes under the reader,
//! it has no mounts to cross, and the container runs on, or is removed, however long the store takes.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use dsec_linux::{Context, Result, btrfs};
use dsec_sandbox::changes::{self, Limit};
use dsec_sandbox::rootfs;

use crate::containers::SCRATCH;
use crate::pause::FREEZE_TIMEOUT;
use crate::{Containers, scratch};

pub use dsec_sandbox::changes::Selection;

const _: () = assert!(
    Limit::NameBytes.max() == dsec_image::Limit::NameBytes.max()
        && Limit::PathBytes.max() == dsec_image::Limit::PathBytes.max()
        && dsec_sandbox::ids::MAX == dsec_image::MAX_ID
        && Limit::Depth.max() == dsec_image::Limit::Depth.max()
        && Limit::Entries.max() == dsec_image::Limit::Entries.max()
        && Limit::SparseExtents.max() == dsec_image::Limit::SparseExtents.max()
        && Limit::MetadataBytes.max() == dsec_image::Limit::MetadataBytes.max()
);

/// Dropping it deletes it. One that a dead engine leaves is swept up with the volumes.
#[derive(Debug)]
pub struct Snapshot {
    run: PathBuf,
    name: String,
}

impl Snapshot {
    /// The container's commands stand still until its unwritten data has reached the scratch disk.
    /// Take one of a container at a time.
    pub fn take(containers: &Containers, id: &str) -> Result<Self> {
        static TAKEN: AtomicU64 = AtomicU64::new(0);
        let (run, name) = (containers.run(), format!("{id}.{}", TAKEN.fetch_add(1, Ordering::Relaxed)));
        let scratch = File::open(run.join(SCRATCH)).step("open the scratch disk")?;
        let volume = File::open(run.join(SCRATCH).join(id)).step("open a writable layer")?;
        let _frozen = containers.cgroups.freeze_sandbox(id, FREEZE_TIMEOUT)?;
        btrfs::snapshot_subvolume(&volume, scratch, &name, false)?;
        Ok(Self { run, name })
    }

    /// What the container changed, as a layer to go over its own. `None` if it changed nothing.
    ///
    /// Reading fails with [`io::ErrorKind::InvalidInput`] if the files are over a limit, such as `max_bytes`.
    pub fn changes(&self, max_bytes: u64) -> io::Result<Option<impl Read>> {
        let upper = File::open(self.run.join(self.upper()))?;
        changes::of_upper(upper.into(), max_bytes)
    }

    /// What the container saw at the selected paths, as a layer to go over any others.
    pub fn view(&self, layers: &[String], selection: Selection, max_bytes: u64) -> io::Result<impl Read> {
        let merged = rootfs::mount_view(&self.run, layers, Some(self.upper()))?;
        Ok(changes::of_paths(merged, selection, max_bytes))
    }

    fn upper(&self) -> PathBuf {
        Path::new(SCRATCH).join(&self.name).join("upper")
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        if let Err(error) = scratch::remove_volume(&self.run.join(SCRATCH), &self.name) {
            eprintln!("dsec: {error}");
        }
    }
}
