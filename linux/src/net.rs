//! Network interfaces.

use std::net::Ipv4Addr;

use linux_raw_sys::ioctl::{SIOCSIFADDR, SIOCSIFFLAGS};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::ioctl::{ioctl, set_text};
use crate::{Context, Result};

/// With no address but 127.0.0.1, glibc takes IPv4 as absent, and some lookups of `localhost` find nothing.
pub const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);

/// Brings up `lo` in the caller's network namespace, which gives it 127.0.0.1 and ::1, and adds [`HOST_ADDRESS`].
pub fn raise_loopback() -> Result<()> {
    const UP: libc::c_short = 1;
    const INET: libc::sa_family_t = 2;
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        .step("open a socket")?;
    let raise = |request: &mut libc::ifreq| {
        set_text(&mut request.ifr_name, "lo");
        request.ifr_ifru.ifru_flags = UP;
    };
    let add = |request: &mut libc::ifreq| {
        set_text(&mut request.ifr_name, "lo:host");
        let mut sa_data = [0; 14];
        // After two bytes of port.
        sa_data[2..6].copy_from_slice(&HOST_ADDRESS.octets().map(u8::cast_signed));
        request.ifr_ifru.ifru_addr = libc::sockaddr { sa_family: INET, sa_data };
    };
    // SAFETY: both requests take an `ifreq`, and read only its name and the member that is set.
    unsafe { ioctl(&socket, SIOCSIFFLAGS, raise).and_then(|_| ioctl(&socket, SIOCSIFADDR, add)) }
        .map(drop)
        .step("bring up the loopback interface")
}
