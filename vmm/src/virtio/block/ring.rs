//! An io_uring that owns each request while the kernel may touch its buffers.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::{fmt, io};

use io_uring::opcode::{Fallocate, Fsync, Readv, Writev};
use io_uring::register::Restriction;
use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, squeue};

use super::QUEUE_SIZE;
use super::request::{Operation, Request};
use crate::virtio::Fault;

/// The most kernel threads that wait on files for one device.
const MAX_WORKERS: u32 = 4;

pub(super) struct Ring {
    uring: IoUring,
    /// Indexed by an operation's user data.
    slots: Vec<Option<(Request, Operation)>>,
    free: Vec<usize>,
}

impl Ring {
    pub fn new() -> io::Result<Self> {
        let uring = IoUring::builder().setup_r_disabled().setup_submit_all().build(QUEUE_SIZE.into())?;
        let submitter = uring.submitter();
        submitter.register_iowq_max_workers(&mut [MAX_WORKERS; 2])?;
        // Seccomp does not see what a ring does, so the ring gets an allow-list of its own.
        let allowed = [Readv::CODE, Writev::CODE, Fallocate::CODE, Fsync::CODE];
        submitter.register_restrictions(&mut allowed.map(Restriction::sqe_op))?;
        submitter.register_enable_rings()?;
        Ok(Self { uring, slots: Vec::new(), free: Vec::new() })
    }

    pub fn is_idle(&self) -> bool {
        self.free.len() == self.slots.len()
    }

    pub fn has_room(&self) -> bool {
        self.slots.len() - self.free.len() < QUEUE_SIZE.into()
    }

    /// Queues an operation for the next [`Self::submit`]. There must be room.
    pub fn start(&mut self, request: Request, operation: Operation) {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        let entry = entry(&operation).user_data(slot as u64);
        self.slots[slot] = Some((request, operation));
        // SAFETY: until the completion, the slot keeps the vectors, and the request keeps guest memory mapped.
        unsafe { self.uring.submission().push(&entry) }.expect("the ring has an entry for each slot");
    }

    /// Submits what is queued, and waits until `completions` are there.
    pub fn submit(&mut self, completions: usize) -> Result<(), Fault> {
        while !self.uring.submission().is_empty() || self.uring.completion().len() < completions {
            match self.uring.submit_and_wait(completions) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    return Err(Fault::during("submit disk I/O")(error));
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub fn finished(&mut self) -> Option<(Request, io::Result<usize>)> {
        let completion = self.uring.completion().next()?;
        let slot = usize::try_from(completion.user_data()).expect("it is a slot's index");
        let (request, _) = self.slots[slot].take().expect("an operation completes once");
        self.free.push(slot);
        let result = completion.result();
        Some((request, usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))))
    }

    /// Waits for the operations under way, and answers none of their requests.
    pub fn abandon(&mut self) {
        while !self.is_idle() {
            if self.submit(1).is_err() {
                // Only a lack of kernel memory does this. Returning would let the I/O land in reused buffers.
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
            while self.finished().is_some() {}
        }
    }
}

fn entry(operation: &Operation) -> squeue::Entry {
    let count = |vectors: &[_]| u32::try_from(vectors.len()).expect("a chain is no longer than its queue");
    match *operation {
        Operation::Read { file, at, ref vectors } => {
            Readv::new(Fd(file), vectors.as_ptr(), count(vectors)).offset(at).build()
        }
        Operation::Write { file, at, ref vectors } => {
            Writev::new(Fd(file), vectors.as_ptr(), count(vectors)).offset(at).build()
        }
        Operation::Punch { file, at, bytes } => {
            let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
            Fallocate::new(Fd(file), bytes).offset(at).mode(mode).build()
        }
        Operation::Sync { file } => Fsync::new(Fd(file)).flags(FsyncFlags::DATASYNC).build(),
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.abandon();
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring owns the descriptor, and outlives the borrow.
        unsafe { BorrowedFd::borrow_raw(self.uring.as_raw_fd()) }
    }
}

impl fmt::Debug for Ring {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.slots.iter().flatten()).finish()
    }
}
