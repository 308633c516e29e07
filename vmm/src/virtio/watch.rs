//! The descriptors that give a device a turn.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::{Errno, retry_on_intr};
use vmm_sys_util::eventfd::EventFd;

use super::Fault;

/// Readable when any of its descriptors has become ready. Only changes count, so a device that cannot use a
/// ready descriptor yet is left in peace, and must try it again in every turn.
#[derive(Debug)]
pub struct Watch(OwnedFd);

impl Watch {
    pub(super) fn new() -> Result<Self, Fault> {
        epoll::create(CreateFlags::CLOEXEC).map(Self).map_err(Fault::during("make an epoll instance"))
    }

    /// Watches for input until `fd` is closed.
    pub(super) fn input(&self, fd: impl AsFd) -> Result<(), Fault> {
        self.add(fd, EventFlags::IN)
    }

    pub(super) fn input_and_room(&self, fd: impl AsFd) -> Result<(), Fault> {
        self.add(fd, EventFlags::IN | EventFlags::OUT)
    }

    fn add(&self, fd: impl AsFd, flags: EventFlags) -> Result<(), Fault> {
        match epoll::add(&self.0, fd, EventData::new_u64(0), flags | EventFlags::ET) {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(errno) => Err(Fault::during("watch a descriptor")(errno)),
        }
    }

    pub(super) fn clear(&self) -> Result<(), Fault> {
        let mut events = [Event { flags: EventFlags::empty(), data: EventData::new_u64(0) }; 128];
        retry_on_intr(|| epoll::wait(&self.0, &mut events, Some(&Timespec::default())))
            .map(drop)
            .map_err(Fault::during("take a device's events"))
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// `EventFd` predates [`AsFd`].
pub(super) fn borrow(event: &EventFd) -> BorrowedFd<'_> {
    // SAFETY: `event` owns the descriptor, and outlives the borrow.
    unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) }
}
