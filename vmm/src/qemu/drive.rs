//! A layered disk as QEMU's threads use it, whether through FUSE or ublk.
//!
//! A write is answered once it is in the top's file, so a flush has nothing left to do: the scratch disk
//! outlives every process, and no sandbox outlives the host.

use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};

use dsec_image::disk::{Disk, Error};
use rustix::io::{Errno, Result};

use crate::console;

/// A failure of the host's ends the VM, so that the guest cannot take it for a result of its own.
#[derive(Clone, Debug)]
pub struct Drive {
    disk: Arc<RwLock<Disk>>,
    pub size_bytes: u64,
}

impl Drive {
    pub fn new(disk: Disk) -> Self {
        Self { size_bytes: disk.size_bytes(), disk: Arc::new(disk.into()) }
    }

    pub fn view(&self) -> RwLockReadGuard<'_, Disk> {
        self.disk.read().expect("a panic ends the monitor")
    }

    pub fn change(&self) -> RwLockWriteGuard<'_, Disk> {
        self.disk.write().expect("a panic ends the monitor")
    }

    pub fn read(&self, buffer: &mut [u8], offset: u64) {
        self.view().read_at(buffer, offset).unwrap_or_else(|error| console::end(error));
    }

    pub fn write(&self, data: &[u8], offset: u64) -> Result<()> {
        self.change().write_at(data, offset).map_err(for_guest)
    }

    pub fn discard(&self, offset: u64, bytes: u64) -> Result<()> {
        self.change().discard(offset, bytes).map_err(for_guest)
    }
}

fn for_guest(error: Error) -> Errno {
    match error {
        Error::OverLimit => Errno::NOSPC,
        Error::OutOfRange => Errno::IO,
        error => console::end(error),
    }
}
