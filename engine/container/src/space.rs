//! How much the scratch disk can still take, and the host's blocks behind that.
//!
//! btrfs accepts a write long before it reaches the image, and loses it if the host has no block for it by then. So
//! the image is allocated from its start to well past the last chunk, and only the rest of it is a hole.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use dsec_linux::btrfs::{self, Figure};
use dsec_linux::mount::{Filesystem, INERT};
use dsec_linux::{Context, Result, unless_absent};
use rustix::fs::{FallocateFlags, StatVfsMountFlags};
use rustix::io::Errno;

use crate::containers::is_mount_point;
use crate::record::SCRATCH_IMAGE;
use crate::{Containers, MIN_SCRATCH_BYTES, scratch};

const SENTINEL: &str = "sentinel";
const LOST: &str = "lost";

/// What the image leaves of the host's disk, for the journal.
const HOST_FLOOR_BYTES: u64 = 128 << 20;

#[derive(Debug)]
pub struct Gauge {
    disk: File,
    image: File,
    promised_bytes: [Figure; 2],
    sentinel: Option<File>,
    had_failed: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// What the image has of the host's disk, and what it could still take.
    pub capacity_bytes: u64,
    pub used_bytes: u64,
    /// The part of that which is not yet written out.
    pub unwritten_bytes: u64,
    pub host_free_bytes: u64,
    /// It has lost a write, or has turned read-only. Neither can be undone.
    pub has_failed: bool,
}

impl Containers {
    /// Mounts the sentinel, unless an earlier engine has.
    ///
    /// The kernel records a failed write-out on its file system, but `syncfs` tells of it only after a flush of all
    /// that is dirty. A volatile overlay answers `fsync` from that record at once.
    pub fn watch_for_lost_writes(&self) -> Result<()> {
        let (sentinel, folder) = (self.run().join(SENTINEL), self.scratch().join(".sentinel"));
        if is_mount_point(&sentinel) {
            return Ok(());
        }
        let layers = ["lowerdir", "upperdir", "workdir"];
        unless_absent(fs::remove_dir_all(&folder))
            .and_then(|()| layers.iter().try_for_each(|layer| fs::create_dir_all(folder.join(layer))))
            .and_then(|()| fs::create_dir_all(&sentinel))
            .step("make the sentinel's folders")?;
        // By descriptor, since the root's path may be long, or have a colon in it.
        let folder = scratch::open(&folder)?;
        let short = format!("/proc/self/fd/{}", folder.as_raw_fd());
        let add = |overlay: Filesystem, layer: &&str| overlay.set(layer, format_args!("{short}/{layer}"));
        let overlay = layers.iter().try_fold(Filesystem::pseudo("overlay")?, add)?.flag("volatile")?;
        match overlay.mount(INERT) {
            // This is how the kernel tells of a loss from before the mount.
            Err(error) if error.errno() == Some(Errno::IO) => {
                fs::write(sentinel.join(LOST), []).step("note a lost write")
            }
            mounted => mounted?.attach(sentinel),
        }
    }

    pub fn gauge(&self) -> Result<Gauge> {
        let (disk, image) = (scratch::open(&self.scratch())?, self.root.join(SCRATCH_IMAGE));
        Ok(Gauge {
            image: File::options().write(true).open(&image).step(format_args!("open {image:?}"))?,
            promised_bytes: Figure::promised_bytes(&disk).step("find the scratch disk's figures")?,
            sentinel: File::open(self.run().join(SENTINEL)).ok(),
            had_failed: self.run().join(SENTINEL).join(LOST).exists(),
            disk,
        })
    }

    /// Waits until no other process watches the scratch disk's space. The turn ends with the file, or with the process.
    pub fn take_turn_watching(&self) -> Result<File> {
        let image = File::open(self.root.join(SCRATCH_IMAGE));
        image.and_then(|image| image.lock().map(|()| image)).step("lock the scratch disk")
    }

    /// Whether the scratch disk has failed for good, and there is room for a node to start over with a new one.
    pub fn needs_new_scratch(&self) -> bool {
        let reading = self.gauge().and_then(|gauge| gauge.read());
        reading
            .is_ok_and(|it| it.has_failed && it.capacity_bytes.max(it.host_free_bytes) >= MIN_SCRATCH_BYTES)
    }
}

impl Gauge {
    /// It takes a few microseconds, and does not block.
    pub fn read(&self) -> Result<Reading> {
        let read = || -> io::Result<_> {
            let (disk, host) = (rustix::fs::fstatvfs(&self.disk)?, rustix::fs::fstatvfs(&self.image)?);
            let (image, host_free_bytes) = (self.image.metadata()?, host.f_bavail * host.f_frsize);
            let backable_bytes = 512 * image.blocks() + host_free_bytes.saturating_sub(HOST_FLOOR_BYTES);
            let promised_bytes = self.promised_bytes.iter().map(Figure::read).sum::<io::Result<u64>>()?;
            Ok(Reading {
                capacity_bytes: backable_bytes.min(image.len()),
                used_bytes: image.len().saturating_sub(disk.f_bavail * disk.f_frsize) + promised_bytes,
                unwritten_bytes: promised_bytes,
                host_free_bytes,
                has_failed: self.had_failed
                    || disk.f_flag.contains(StatVfsMountFlags::RDONLY)
                    || self.sentinel.as_ref().is_some_and(|sentinel| sentinel.sync_all().is_err()),
            })
        };
        read().step("measure the scratch disk")
    }
}

/// Keeps the image allocated up to some headroom past the last chunk.
#[derive(Debug)]
pub struct Backing {
    gauge: Gauge,
    headroom_bytes: u64,
    backed_bytes: u64,
}

impl Backing {
    pub fn new(gauge: Gauge, headroom_bytes: u64) -> Self {
        Self { gauge, headroom_bytes, backed_bytes: 0 }
    }

    /// Takes what is missing, as far as the host has it, and gives back what stopped sandboxes have left. It blocks.
    pub fn adjust(&mut self) -> Result<()> {
        let Gauge { disk, image, .. } = &self.gauge;
        let wanted_bytes = btrfs::end_of_chunks(disk)? + self.headroom_bytes;
        if wanted_bytes + self.headroom_bytes / 2 < self.backed_bytes {
            self.backed_bytes = 0;
            btrfs::discard_outside_chunks(disk)?;
        }
        let target_bytes = wanted_bytes.min(self.gauge.read()?.capacity_bytes);
        if let Some(missing_bytes @ 1..) = target_bytes.checked_sub(self.backed_bytes) {
            match rustix::fs::fallocate(image, FallocateFlags::KEEP_SIZE, self.backed_bytes, missing_bytes) {
                // Some file systems cannot promise blocks. A write that they lose still shows in the gauge.
                Ok(()) | Err(Errno::OPNOTSUPP) => self.backed_bytes = target_bytes,
                // Another program was quicker, which the gauge shows too.
                Err(Errno::NOSPC | Errno::DQUOT) => {}
                Err(errno) => return Err(errno).step("allocate the scratch disk"),
            }
        }
        Ok(())
    }
}

/// What the files beneath `folder` take. The blocks of a file with several names are divided among those.
pub fn own_bytes(folder: &Path) -> u64 {
    let bytes = |entry: fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => own_bytes(&entry.path()),
        Ok(found) => 512 * found.blocks() / found.nlink().max(1),
        Err(_) => 0,
    };
    folder.read_dir().into_iter().flatten().flatten().map(bytes).sum()
}
