//! A device's one queue. The layouts are those of `linux/ublk_cmd.h`.
//!
//! Each of its slots has a descriptor and a buffer, and is either the kernel's or ours:
//!
//! ```text
//! fetch ─▶ the kernel's ── a completion ──▶ a worker's ── commit and fetch ─┐
//!               ▲───────────────────────────────────────────────────────────┘
//! ```

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Mutex, mpsc};
use std::{ptr, slice, thread};

use io_uring::{IoUring, opcode, squeue, types};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::ioctl::opcode::read_write;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

pub const DEPTH: u16 = 16;
pub const BUFFER_BYTES: u32 = 256 << 10;
pub const SECTOR_SHIFT: u8 = 9;
const WORKERS: usize = 4;

pub const READ: u32 = 0;
pub const WRITE: u32 = 1;
pub const DISCARD: u32 = 3;
pub const WRITE_ZEROES: u32 = 5;

const FETCH: u32 = read_write::<Command>(b'u', 0x20);
const COMMIT_AND_FETCH: u32 = read_write::<Command>(b'u', 0x21);

/// Marks the completion that says that workers have results. Any other has its slot's number.
const RESULTS: u64 = u64::MAX;

/// `ublksrv_io_cmd`
#[repr(C)]
struct Command {
    queue: u16,
    slot: u16,
    result: i32,
    buffer: u64,
}

/// `ublksrv_io_desc`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Request {
    op_flags: u32,
    nr_sectors: u32,
    start_sector: u64,
    addr: u64,
}

impl Request {
    pub fn operation(&self) -> u32 {
        self.op_flags & 0xff
    }

    pub fn offset(&self) -> u64 {
        self.start_sector << SECTOR_SHIFT
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.nr_sectors) << SECTOR_SHIFT
    }
}

/// A slot while it is ours.
struct Job {
    slot: u16,
    request: Request,
    buffer: &'static mut [u8],
}

/// Its mappings last as long as the process, since the kernel may use the buffers even after the ring has closed.
struct Queue {
    device: File,
    ring: IoUring,
    requests: *const Request,
    buffers: *mut u8,
}

/// Serves `/dev/ublkcN` until the device is stopped. `handle` runs on workers, and gives the bytes that it moved.
pub fn serve(
    device: File,
    handle: impl Fn(Request, &mut [u8]) -> Result<i32, Errno> + Sync,
) -> io::Result<()> {
    let mut queue = Queue::new(device)?;
    let has_results = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    // Neither holds more than one item for each slot.
    let ((jobs, backlog), (finished, results)) = (mpsc::channel::<Job>(), mpsc::channel());
    let backlog = Mutex::new(backlog);
    let next_job = || backlog.lock().ok()?.recv().ok();
    thread::scope(|scope| {
        for _ in 0..WORKERS {
            scope.spawn(|| {
                while let Some(Job { slot, request, buffer }) = next_job() {
                    let result = handle(request, buffer).unwrap_or_else(|errno| -errno.raw_os_error());
                    let _ = finished.send((slot, result));
                    let _ = rustix::io::write(&has_results, &1_u64.to_ne_bytes());
                }
            });
        }
        queue.run(jobs, &results, &has_results)
    })
}

impl Queue {
    fn new(device: File) -> io::Result<Self> {
        let (slots, anywhere) = (usize::from(DEPTH), ptr::null_mut());
        let ring = IoUring::builder().setup_coop_taskrun().build(2 * u32::from(DEPTH))?;
        let shared = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: a new mapping, where the kernel chooses, overlaps nothing.
        let requests =
            unsafe { mmap(anywhere, slots * size_of::<Request>(), ProtFlags::READ, shared, &device, 0) }?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: likewise.
        let buffers =
            unsafe { mmap_anonymous(anywhere, slots * BUFFER_BYTES as usize, access, MapFlags::PRIVATE) }?;
        Ok(Self { device, ring, requests: requests.cast(), buffers: buffers.cast() })
    }

    /// The kernel takes a queue's commands from one thread only, so the workers' results come back here.
    fn run(
        &mut self,
        jobs: mpsc::Sender<Job>,
        results: &mpsc::Receiver<(u16, i32)>,
        has_results: &OwnedFd,
    ) -> io::Result<()> {
        let poll = opcode::PollAdd::new(types::Fd(has_results.as_raw_fd()), libc::POLLIN as u32);
        let poll = poll.build().user_data(RESULTS);
        self.push(&poll)?;
        (0..DEPTH).try_for_each(|slot| self.give_back(FETCH, slot, 0))?;
        loop {
            let completion = self.ring.completion().next();
            let Some(completion) = completion else {
                match self.ring.submit_and_wait(1) {
                    Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                    _ => continue,
                }
            };
            match (u16::try_from(completion.user_data()), -completion.result()) {
                (_, libc::ENODEV) => return Ok(()),
                (_, errno @ 1..) => return Err(io::Error::from_raw_os_error(errno)),
                // SAFETY: the completion has just made the slot ours.
                (Ok(slot), _) => _ = jobs.send(unsafe { self.take(slot) }),
                (Err(_), _) => {
                    let _ = rustix::io::read(has_results, &mut [0; 8]);
                    for (slot, result) in results.try_iter() {
                        self.give_back(COMMIT_AND_FETCH, slot, result)?;
                    }
                    self.push(&poll)?;
                }
            }
        }
    }

    /// # Safety
    ///
    /// The kernel must have completed a fetch for `slot`, and the job must be gone before the slot is given back.
    unsafe fn take(&self, slot: u16) -> Job {
        // SAFETY: both are inside their mappings, and the kernel leaves them alone while the slot is ours.
        unsafe {
            let buffer = slice::from_raw_parts_mut(self.buffer(slot), BUFFER_BYTES as usize);
            Job { slot, request: self.requests.add(slot.into()).read_volatile(), buffer }
        }
    }

    fn give_back(&mut self, operation: u32, slot: u16, result: i32) -> io::Result<()> {
        let command = Command { queue: 0, slot, result, buffer: self.buffer(slot) as u64 };
        // SAFETY: it is 16 bytes of integers, with no padding.
        let bytes = unsafe { std::mem::transmute::<Command, [u8; 16]>(command) };
        let entry = opcode::UringCmd16::new(types::Fd(self.device.as_raw_fd()), operation).cmd(bytes);
        self.push(&entry.build().user_data(slot.into()))
    }

    fn buffer(&self, slot: u16) -> *mut u8 {
        self.buffers.wrapping_add(usize::from(slot) * BUFFER_BYTES as usize)
    }

    fn push(&mut self, entry: &squeue::Entry) -> io::Result<()> {
        // SAFETY: the only memory that entries name is the buffers, which are never unmapped.
        unsafe { self.ring.submission().push(entry) }.map_err(io::Error::other)
    }
}
