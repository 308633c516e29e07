//! Network interfaces.

use linux_raw_sys::ioctl::SIOCSIFFLAGS;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::ioctl::{ioctl, set_text};
use crate::{Context, Result};

/// Brings up `lo` in the caller's network namespace, which gives it 127.0.0.1 and ::1.
pub fn raise_loopback() -> Result<()> {
    const UP: libc::c_short = 1;
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        .step("open a socket")?;
    let fill = |request: &mut libc::ifreq| {
        set_text(&mut request.ifr_name, "lo");
        request.ifr_ifru.ifru_flags = UP;
    };
    // SAFETY: the request takes an `ifreq`, and reads only its name and flags.
    unsafe { ioctl(socket, SIOCSIFFLAGS, fill) }.map(drop).step("bring up the loopback interface")
}
