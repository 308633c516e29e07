use std::io;
use std::os::fd::{AsFd, AsRawFd};

use crate::error::checked;

/// Makes `request` with a zeroed argument that `fill` has completed.
///
/// # Safety
/// `T` must be the C structure that `request` takes. All zeros must be a valid `T`, and `fill` must
/// leave no pointer in it.
pub(crate) unsafe fn ioctl<T>(fd: impl AsFd, request: u32, fill: impl FnOnce(&mut T)) -> io::Result<i32> {
    // SAFETY: the caller promises that zeros are a valid `T`.
    let mut argument = unsafe { std::mem::zeroed() };
    fill(&mut argument);
    // SAFETY: the kernel touches only the `T`, which the caller promises is what the request takes.
    checked(unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request.into(), &raw mut argument) })
}

/// The same, and gives what the kernel has written there.
///
/// # Safety
/// As for [`ioctl`], and any bytes must be a valid `T`.
pub(crate) unsafe fn query<T>(fd: impl AsFd, request: u32, fill: impl FnOnce(&mut T)) -> io::Result<T> {
    // SAFETY: the caller promises that zeros are a valid `T`.
    let mut answer = unsafe { std::mem::zeroed() };
    fill(&mut answer);
    // SAFETY: the kernel touches only the `T`, which the caller promises is what the request takes.
    checked(unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request.into(), &raw mut answer) }).map(|_| answer)
}

/// Copies `text` into a zeroed C string field, cutting it so that a terminator remains.
pub(crate) fn set_text(field: &mut [libc::c_char], text: &str) {
    let room = field.len() - 1;
    for (slot, byte) in field[..room].iter_mut().zip(text.bytes()) {
        *slot = libc::c_char::from_ne_bytes([byte]);
    }
}
