//! Adds, starts and deletes devices, through `/dev/ublk-control`. The layouts are those of `linux/ublk_cmd.h`.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use io_uring::{IoUring, opcode, squeue, types};
use rustix::ioctl::opcode::{read, read_write};

use super::queue::{BUFFER_BYTES, DEPTH, SECTOR_SHIFT};

const GET_DEV_INFO: u32 = read::<Command>(b'u', 0x02);
const ADD_DEV: u32 = read_write::<Command>(b'u', 0x04);
const DEL_DEV: u32 = read_write::<Command>(b'u', 0x05);
const START_DEV: u32 = read_write::<Command>(b'u', 0x06);
const SET_PARAMS: u32 = read_write::<Command>(b'u', 0x08);

const ANY_DEVICE: u32 = u32::MAX;
const NO_QUEUE: u16 = u16::MAX;
const PARAM_TYPE_BASIC: u32 = 1 << 0;
const PARAM_TYPE_DISCARD: u32 = 1 << 1;

const BLOCK_SHIFT: u8 = 12;
const MAX_DISCARD_SECTORS: u32 = 1 << 22;

/// `ublksrv_ctrl_cmd`, with the rest of the room that a submission has for it.
#[repr(C)]
struct Submission(Command, [u64; 6]);

#[repr(C)]
#[derive(Default)]
struct Command {
    dev_id: u32,
    queue_id: u16,
    len: u16,
    addr: u64,
    data: u64,
    reserved: u64,
}

/// `ublksrv_ctrl_dev_info`
#[repr(C)]
#[derive(Default)]
struct DeviceInfo {
    nr_hw_queues: u16,
    queue_depth: u16,
    state: u16,
    pad0: u16,
    max_io_buf_bytes: u32,
    dev_id: u32,
    ublksrv_pid: u32,
    pad1: u32,
    flags: u64,
    /// The kernel only keeps it.
    ublksrv_flags: u64,
    owner: [u32; 2],
    reserved: [u64; 2],
}

/// `ublk_params`, up to the end of its `discard`.
#[repr(C)]
#[derive(Default)]
struct Parameters {
    len: u32,
    types: u32,
    attrs: u32,
    logical_bs_shift: u8,
    physical_bs_shift: u8,
    io_opt_shift: u8,
    io_min_shift: u8,
    max_sectors: u32,
    chunk_sectors: u32,
    dev_sectors: u64,
    virt_boundary_mask: u64,
    discard_alignment: u32,
    discard_granularity: u32,
    max_discard_sectors: u32,
    max_write_zeroes_sectors: u32,
    max_discard_segments: u16,
    reserved: [u16; 3],
}

const PARAMETERS_BYTES: u32 = 64;
const _: () = assert!(size_of::<Parameters>() == PARAMETERS_BYTES as usize);
const _: () = assert!(size_of::<Command>() == 32 && size_of::<DeviceInfo>() == 64);

pub struct Control {
    file: File,
    ring: IoUring<squeue::Entry128>,
}

impl Control {
    pub fn open() -> io::Result<Self> {
        let file = File::options().read(true).write(true).open("/dev/ublk-control")?;
        Ok(Self { file, ring: IoUring::builder().build(1)? })
    }

    /// Gives the id of a new device with one queue.
    pub fn add(&mut self, tag: u64) -> io::Result<u32> {
        let mut info = DeviceInfo {
            nr_hw_queues: 1,
            queue_depth: DEPTH,
            max_io_buf_bytes: BUFFER_BYTES,
            dev_id: ANY_DEVICE,
            ublksrv_pid: std::process::id(),
            ublksrv_flags: tag,
            ..DeviceInfo::default()
        };
        self.run(ADD_DEV, ANY_DEVICE, 0, &mut info)?;
        Ok(info.dev_id)
    }

    pub fn tag(&mut self, id: u32) -> io::Result<u64> {
        let mut info = DeviceInfo::default();
        self.run(GET_DEV_INFO, id, 0, &mut info)?;
        Ok(info.ublksrv_flags)
    }

    /// It has no volatile cache, so the kernel sends no flushes.
    pub fn set_size(&mut self, id: u32, size_bytes: u64) -> io::Result<()> {
        let mut parameters = Parameters {
            len: PARAMETERS_BYTES,
            types: PARAM_TYPE_BASIC | PARAM_TYPE_DISCARD,
            logical_bs_shift: SECTOR_SHIFT,
            physical_bs_shift: BLOCK_SHIFT,
            io_opt_shift: BLOCK_SHIFT,
            io_min_shift: BLOCK_SHIFT,
            max_sectors: BUFFER_BYTES >> SECTOR_SHIFT,
            dev_sectors: size_bytes >> SECTOR_SHIFT,
            discard_granularity: 1 << BLOCK_SHIFT,
            max_discard_sectors: MAX_DISCARD_SECTORS,
            max_write_zeroes_sectors: MAX_DISCARD_SECTORS,
            max_discard_segments: 1,
            ..Parameters::default()
        };
        self.run(SET_PARAMS, id, 0, &mut parameters)
    }

    /// Waits until its queue is served, and then makes its block device.
    pub fn start(&mut self, id: u32) -> io::Result<()> {
        self.run(START_DEV, id, std::process::id().into(), &mut ())
    }

    /// Waits until nothing has it open.
    pub fn delete(&mut self, id: u32) -> io::Result<()> {
        self.run(DEL_DEV, id, 0, &mut ())
    }

    /// The kernel may write any bytes to `buffer`, which must be made of integers.
    fn run<T>(&mut self, operation: u32, id: u32, data: u64, buffer: &mut T) -> io::Result<()> {
        let len = size_of::<T>().try_into().map_err(io::Error::other)?;
        let addr = if len == 0 { 0 } else { std::ptr::from_mut(buffer) as u64 };
        let command = Command { dev_id: id, queue_id: NO_QUEUE, len, addr, data, ..Command::default() };
        // SAFETY: it is 80 bytes of integers, with no padding.
        let bytes = unsafe { std::mem::transmute::<Submission, [u8; 80]>(Submission(command, [0; 6])) };
        let entry = opcode::UringCmd80::new(types::Fd(self.file.as_raw_fd()), operation).cmd(bytes).build();
        // SAFETY: `buffer` stays borrowed until the command has completed, since nothing below returns before then.
        unsafe { self.ring.submission().push(&entry) }.map_err(io::Error::other)?;
        loop {
            if let Some(completion) = self.ring.completion().next() {
                return match completion.result() {
                    0.. => Ok(()),
                    errno => Err(io::Error::from_raw_os_error(-errno)),
                };
            }
            // It fails only for a signal, or while the kernel is short of memory.
            let _ = self.ring.submit_and_wait(1);
        }
    }
}
