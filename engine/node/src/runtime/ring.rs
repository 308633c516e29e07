//! A shard's io_uring, with its operations as futures.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::task::{Poll, Waker};

use futures_lite::future;
use io_uring::squeue::Entry;
use io_uring::types::Fd;
use io_uring::{EnterFlags, IoUring, cqueue, opcode};
use rustc_hash::FxHashMap;
use rustix::event::PollFlags;
use rustix::io::Errno;

/// More are submitted in several calls, and the kernel keeps the completions that do not fit.
const ENTRIES: u32 = 128;

/// The numbers of operations that no future waits for.
const UNHEEDED: u64 = 0;
const BELL: u64 = u64::MAX;

pub struct Ring {
    uring: RefCell<IoUring>,
    operations: RefCell<FxHashMap<u64, Progress>>,
    issued: Cell<u64>,
    hears_bell: Cell<bool>,
}

enum Progress {
    Awaited(Waker),
    Done(i32),
}

impl Ring {
    /// For the calling thread alone. The kernel finishes operations only within [`Self::turn`], so it never
    /// interrupts a task for one.
    pub fn new() -> io::Result<Self> {
        let uring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_submit_all()
            .build(ENTRIES)?;
        Ok(Self {
            uring: uring.into(),
            operations: RefCell::default(),
            issued: UNHEEDED.into(),
            hears_bell: false.into(),
        })
    }

    /// Resolves once the descriptor is ready, has failed, or its peer has hung up.
    pub async fn poll(&self, descriptor: RawFd, events: PollFlags) -> io::Result<()> {
        let entry = opcode::PollAdd::new(Fd(descriptor), events.bits().into()).build();
        // SAFETY: a poll names no memory.
        unsafe { self.perform(entry) }.await.map(drop)
    }

    /// Fills some of the spare capacity of `buffer`, and gives how much.
    ///
    /// # Safety
    /// The future must not be dropped before it resolves, since the kernel would go on writing.
    pub async unsafe fn read(
        &self,
        file: BorrowedFd<'_>,
        offset: u64,
        buffer: &mut Vec<u8>,
    ) -> io::Result<usize> {
        let spare = buffer.spare_capacity_mut();
        let room = spare.len().try_into().unwrap_or(u32::MAX);
        let entry =
            opcode::Read::new(Fd(file.as_raw_fd()), spare.as_mut_ptr().cast(), room).offset(offset).build();
        // SAFETY: the buffer is borrowed until the read has ended.
        let length = unsafe { self.perform(entry) }.await?;
        // SAFETY: the kernel has written that many bytes, within the capacity.
        unsafe { buffer.set_len(buffer.len() + length) };
        Ok(length)
    }

    pub fn close(&self, file: OwnedFd) {
        // SAFETY: a close names no memory, and the descriptor has no other owner.
        unsafe { self.push(&opcode::Close::new(Fd(file.into_raw_fd())).build().user_data(UNHEEDED)) }
    }

    /// Submits what is new and wakes the tasks of what has ended. With `may_sleep` it waits until something has, or
    /// until the eventfd `bell` is written to.
    pub fn turn(&self, bell: BorrowedFd<'_>, may_sleep: bool) {
        if !self.hears_bell.replace(true) {
            // It reports each write, so the bell is never read.
            let listen = opcode::PollAdd::new(Fd(bell.as_raw_fd()), PollFlags::IN.bits().into()).multi(true);
            // SAFETY: a poll names no memory.
            unsafe { self.push(&listen.build().user_data(BELL)) };
        }
        let (mut uring, mut operations) = (self.uring.borrow_mut(), self.operations.borrow_mut());
        enter(&mut uring, may_sleep);
        for ended in uring.completion() {
            if ended.user_data() == BELL {
                self.hears_bell.set(cqueue::more(ended.flags()));
            } else if let Some(progress) = operations.get_mut(&ended.user_data())
                && let Progress::Awaited(waker) = std::mem::replace(progress, Progress::Done(ended.result()))
            {
                waker.wake();
            }
        }
    }

    /// Dropping the future cancels the operation.
    ///
    /// # Safety
    /// The memory that `entry` names must be valid until the operation has ended.
    async unsafe fn perform(&self, entry: Entry) -> io::Result<usize> {
        self.issued.update(|count| count + 1);
        let operation = Operation { ring: self, number: self.issued.get() };
        // SAFETY: the caller's promise.
        unsafe { self.push(&entry.user_data(operation.number)) };
        let result = future::poll_fn(|context| {
            let mut operations = self.operations.borrow_mut();
            match operations
                .entry(operation.number)
                .or_insert_with(|| Progress::Awaited(context.waker().clone()))
            {
                Progress::Done(result) => Poll::Ready(*result),
                Progress::Awaited(waker) => {
                    waker.clone_from(context.waker());
                    Poll::Pending
                }
            }
        })
        .await;
        result.try_into().map_err(|_| io::Error::from_raw_os_error(-result))
    }

    /// # Safety
    /// As for [`Self::perform`].
    unsafe fn push(&self, entry: &Entry) {
        let mut uring = self.uring.borrow_mut();
        // SAFETY: the caller's promise.
        while unsafe { uring.submission().push(entry) }.is_err() {
            enter(&mut uring, false);
        }
    }
}

fn enter(uring: &mut IoUring, may_sleep: bool) {
    let new = uring.submission().len().try_into().unwrap_or(ENTRIES);
    // SAFETY: no argument is passed, and whoever pushed an entry has vouched for it.
    let entered =
        unsafe { uring.submitter().enter::<()>(new, may_sleep.into(), EnterFlags::GETEVENTS.bits(), None) };
    if let Err(error) = entered {
        // What was not submitted stays for the next turn.
        let is_passing = matches!(
            Errno::from_io_error(&error),
            Some(Errno::INTR | Errno::AGAIN | Errno::BUSY | Errno::NOMEM)
        );
        assert!(is_passing, "a shard's ring has failed: {error}");
    }
}

struct Operation<'a> {
    ring: &'a Ring,
    number: u64,
}

impl Drop for Operation<'_> {
    /// A poll holds its file open, so it must not outlive its future.
    fn drop(&mut self) {
        let progress = self.ring.operations.borrow_mut().remove(&self.number);
        if let Some(Progress::Awaited(_)) = progress {
            // SAFETY: a cancellation names no memory.
            unsafe { self.ring.push(&opcode::AsyncCancel::new(self.number).build().user_data(UNHEEDED)) };
        }
    }
}
