//! The disk as a block device of the host, served from here.
//!
//! ```text
//! QEMU ─▶ /dev/ublkbN ─▶ the queue's thread ─▶ a worker ─▶ the disk
//!                              ▲──── eventfd ─────┘
//! ```
//!
//! A read may wait for the store, so the queue's own thread does none.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use io_uring::{opcode, types};
use libublk::ctrl::{UblkCtrl, UblkCtrlBuilder};
use libublk::helpers::IoBuf;
use libublk::io::{BufDesc, BufDescList, UblkDev, UblkIOCtx, UblkQueue};
use libublk::{UblkError, UblkFlags, UblkIORes, sys};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

use crate::qemu::drive::Drive;
use crate::spec::Confinement;
use crate::{console, jail};

/// The guest's disk lies between two of these, which are zeros. So the host's udev finds no partition table,
/// volume or array of the guest's to act on.
pub(super) const MARGIN_BYTES: u64 = 8 << 20;

const DEPTH: u16 = 16;
const BUFFER_BYTES: u32 = 256 << 10;
const WORKERS: usize = 4;
const MAX_DISCARD_SECTORS: u32 = 1 << 22;

/// One request's room. Its buffer is the kernel's, except from a fetch's end to its commit.
struct Slot {
    /// With the result for the kernel.
    buffer: Mutex<(IoBuf<u8>, i32)>,
    done: OwnedFd,
}

/// Gives the device's path. Its threads have no privileges by then.
pub(super) fn serve(drive: &Drive, tag: u64, confinement: &Confinement) -> Result<String, UblkError> {
    // The library would complain on standard error, which is for a monitor's last words.
    std::fs::metadata("/dev/ublk-control")?;
    let control = UblkCtrlBuilder::default().name("dsec").depth(DEPTH).io_buf_bytes(BUFFER_BYTES);
    let control = control.ctrl_target_flags(tag).dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV).build()?;
    let describe = |device: &mut UblkDev| {
        device.set_default_params(drive.size_bytes + 2 * MARGIN_BYTES);
        let parameters = &mut device.tgt.params;
        parameters.basic.attrs = 0;
        parameters.types |= sys::UBLK_PARAM_TYPE_DISCARD;
        parameters.discard = sys::ublk_param_discard {
            discard_granularity: 4096,
            max_discard_sectors: MAX_DISCARD_SECTORS,
            max_write_zeroes_sectors: MAX_DISCARD_SECTORS,
            max_discard_segments: 1,
            ..Default::default()
        };
        Ok(())
    };
    let device = Arc::new(UblkDev::new(control.get_name(), describe, &control)?);
    let (served, drive, confinement) = (device.clone(), drive.clone(), confinement.clone());
    thread::spawn(move || {
        run_queue(&served, &drive, &confinement).unwrap_or_else(|error| console::end(error))
    });
    control.start_dev(&device)?;
    let path = control.get_bdev_path();
    // To drop it would remove the device.
    std::mem::forget(control);
    Ok(path)
}

/// Removes the devices whose tags are chosen. Their monitors must have ended.
pub fn remove(is_chosen: impl Fn(u64) -> bool) {
    let names = std::fs::read_dir("/sys/class/ublk-char").into_iter().flatten().flatten();
    let ids = names.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok());
    for control in ids.filter_map(|id| UblkCtrl::new_simple(id).ok()) {
        if is_chosen(control.dev_info().ublksrv_flags) {
            let _ = control.del_dev();
        }
    }
}

fn run_queue(device: &UblkDev, drive: &Drive, confinement: &Confinement) -> io::Result<()> {
    jail::drop_privileges(confinement).map_err(io::Error::other)?;
    let buffers = device.alloc_queue_io_bufs();
    let addresses: Vec<_> = buffers.iter().map(IoBuf::as_ptr).collect();
    let queue = UblkQueue::new(0, device)
        .and_then(|queue| queue.submit_fetch_commands_unified(BufDescList::Slices(Some(&buffers))))
        .map_err(io::Error::other)?;
    let slot =
        |buffer| Ok(Slot { buffer: Mutex::new((buffer, 0)), done: eventfd(0, EventfdFlags::CLOEXEC)? });
    let slots = buffers.into_iter().map(slot).collect::<io::Result<Vec<_>>>()?;

    let (jobs, backlog) = mpsc::channel::<(&Slot, sys::ublksrv_io_desc)>();
    let backlog = Mutex::new(backlog);
    let next_job = || backlog.lock().ok()?.recv().ok();
    thread::scope(|scope| {
        for _ in 0..WORKERS {
            scope.spawn(|| {
                while let Some((slot, request)) = next_job() {
                    let (buffer, result) = &mut *slot.buffer.lock().expect("a panic ends the monitor");
                    *result = carry_out(drive, &request, buffer.as_mut_slice())
                        .unwrap_or_else(|errno| -errno.raw_os_error());
                    let _ = rustix::io::write(&slot.done, &1_u64.to_ne_bytes());
                }
            });
        }
        let slots = &slots;
        queue.wait_and_handle_io(move |queue, tag, event| {
            let slot = &slots[usize::from(tag)];
            let submitted = if event.is_tgt_io() {
                let _ = rustix::io::read(&slot.done, &mut [0; 8]);
                let result = UblkIORes::Result(slot.buffer.lock().expect("a panic ends the monitor").1);
                queue.complete_io_cmd_unified(
                    tag,
                    BufDesc::RawAddress(addresses[usize::from(tag)]),
                    Ok(result),
                )
            } else {
                let _ = jobs.send((slot, *queue.get_iod(tag)));
                let done =
                    opcode::PollAdd::new(types::Fd(slot.done.as_raw_fd()), libc::POLLIN as u32).build();
                queue.ublk_submit_sqe_sync(done.user_data(UblkIOCtx::build_user_data(tag, 0, 0, true)))
            };
            submitted.unwrap_or_else(|error| console::end(format_args!("cannot serve the disk: {error}")));
        });
    });
    Ok(())
}

/// Gives the bytes that were moved.
fn carry_out(drive: &Drive, request: &sys::ublksrv_io_desc, buffer: &mut [u8]) -> Result<i32, Errno> {
    let (start, bytes) = (request.start_sector << 9, u64::from(request.nr_sectors) << 9);
    let offset = || start.checked_sub(MARGIN_BYTES).ok_or(Errno::IO);
    let data = usize::try_from(bytes).ok().and_then(|bytes| buffer.get_mut(..bytes));
    match (request.op_flags & 0xff, data) {
        (sys::UBLK_IO_OP_READ, Some(data)) => {
            let [from, to] =
                [start, start + bytes].map(|at| at.clamp(MARGIN_BYTES, MARGIN_BYTES + drive.size_bytes));
            if to - from < bytes {
                data.fill(0);
            }
            if from < to {
                let within = |at: u64| usize::try_from(at - start).expect("it is inside the buffer");
                drive.read(&mut data[within(from)..within(to)], from - MARGIN_BYTES);
            }
        }
        (sys::UBLK_IO_OP_WRITE, Some(data)) => drive.write(data, offset()?)?,
        (sys::UBLK_IO_OP_DISCARD | sys::UBLK_IO_OP_WRITE_ZEROES, _) => {
            return drive.discard(offset()?, bytes).map(|()| 0);
        }
        _ => return Err(Errno::OPNOTSUPP),
    }
    bytes.try_into().map_err(|_| Errno::INVAL)
}
