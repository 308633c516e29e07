//! The disk as a block device of the host, served from here.
//!
//! ```text
//! QEMU ─▶ /dev/ublkbN ─▶ the queue's thread ─▶ a worker ─▶ the disk
//!                              ▲──── eventfd ─────┘
//! ```
//!
//! A read may wait for the store, so the queue's own thread does none.

mod control;
mod queue;

use std::fs::File;
use std::{io, thread};

use rustix::io::Errno;

use self::control::Control;
use self::queue::{DISCARD, READ, Request, WRITE, WRITE_ZEROES};
use crate::qemu::drive::Drive;
use crate::spec::Confinement;
use crate::{console, jail};

/// The guest's disk lies between two of these, which are zeros. So the host's udev finds no partition table,
/// volume or array of the guest's to act on.
pub(super) const MARGIN_BYTES: u64 = 8 << 20;

/// Gives the device's path. Its threads have no privileges by then.
pub(super) fn serve(drive: &Drive, tag: u64, confinement: &Confinement) -> io::Result<String> {
    let mut control = Control::open()?;
    let id = control.add(tag)?;
    let device = control
        .set_size(id, drive.size_bytes + 2 * MARGIN_BYTES)
        .and_then(|()| File::options().read(true).write(true).open(format!("/dev/ublkc{id}")))
        .inspect_err(|_| _ = control.delete(id))?;
    let (drive, confinement) = (drive.clone(), confinement.clone());
    thread::spawn(move || {
        jail::drop_privileges(&confinement)
            .map_err(io::Error::other)
            .and_then(|()| queue::serve(device, |request, buffer| carry_out(&drive, request, buffer)))
            .unwrap_or_else(|error| console::end(format_args!("cannot serve the disk: {error}")));
    });
    control.start(id)?;
    Ok(format!("/dev/ublkb{id}"))
}

/// Removes the devices whose tags are chosen. Their monitors must have ended.
pub fn remove(is_chosen: impl Fn(u64) -> bool) {
    let Ok(mut control) = Control::open() else { return };
    let names = std::fs::read_dir("/sys/class/ublk-char").into_iter().flatten().flatten();
    for id in names.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok()) {
        if control.tag(id).is_ok_and(&is_chosen) {
            let _ = control.delete(id);
        }
    }
}

/// Gives the bytes that were moved.
fn carry_out(drive: &Drive, request: Request, buffer: &mut [u8]) -> Result<i32, Errno> {
    let (start, bytes) = (request.offset(), request.bytes());
    let offset = || start.checked_sub(MARGIN_BYTES).ok_or(Errno::IO);
    let data = usize::try_from(bytes).ok().and_then(|bytes| buffer.get_mut(..bytes));
    match (request.operation(), data) {
        (READ, Some(data)) => {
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
        (WRITE, Some(data)) => drive.write(data, offset()?)?,
        (DISCARD | WRITE_ZEROES, _) => {
            return drive.discard(offset()?, bytes).map(|()| 0);
        }
        _ => return Err(Errno::OPNOTSUPP),
    }
    bytes.try_into().map_err(|_| Errno::INVAL)
}
