//! Network interfaces.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use linux_raw_sys::ioctl::{SIOCSIFADDR, SIOCSIFFLAGS, TUNSETIFF, TUNSETIFINDEX};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::ioctl::{ioctl, set_text};
use crate::{Context, Result};

/// With no address but 127.0.0.1, glibc takes IPv4 as absent, and some lookups of `localhost` find nothing.
pub const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);

/// Both ends of every sandbox's link have it, so nothing is ever asked by ARP or neighbour discovery.
pub const LINK_MAC: [u8; 6] = [0x02, 0xd5, 0xec, 0, 0, 1];

/// So large that no datagram needs fragments, which the egress filter drops.
pub const LINK_MTU: u32 = 65_520;

/// The far end of every link.
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);

/// Where a group's services find their name server, as under Docker.
pub const GROUP_NAME_SERVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);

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

/// It belongs to the calling thread's network namespace, whoever later gives it to [`make_tap`].
pub fn open_tap_maker() -> Result<File> {
    File::options().read(true).write(true).open("/dev/net/tun").step("open /dev/net/tun")
}

/// Makes `maker` the far end of a new interface. With an `index` of 0 the kernel chooses one.
pub fn make_tap(maker: impl AsFd + Copy, name: &str, index: u32) -> Result<()> {
    const TAP_WITHOUT_PREFIX: libc::c_short = 0x0002 | 0x1000;
    let create = |request: &mut libc::ifreq| {
        set_text(&mut request.ifr_name, name);
        request.ifr_ifru.ifru_flags = TAP_WITHOUT_PREFIX;
    };
    // SAFETY: the first request takes a number, and the second an `ifreq`, of which it reads the name and the flags.
    unsafe {
        ioctl(maker, TUNSETIFINDEX, |number| *number = index).and_then(|_| ioctl(maker, TUNSETIFF, create))
    }
    .map(drop)
    .step("make a tap")
}

/// An Ethernet interface whose far end is this process. It never waits, and it goes when this is dropped.
#[derive(Debug)]
pub struct Tap {
    file: File,
    index: u32,
}

impl Tap {
    /// In the calling thread's network namespace.
    pub fn new(name: &str) -> Result<Self> {
        let file = open_tap_maker()?;
        rustix::io::ioctl_fionbio(&file, true).step("make a tap")?;
        make_tap(&file, name, 0)?;
        let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let index = socket.and_then(|socket| rustix::net::netdevice::name_to_index(socket, name));
        Ok(Self { file, index: index.step("find a tap")? })
    }

    pub fn index(&self) -> u32 {
        self.index
    }

    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        (&self.file).read(buffer).map(|length| &buffer[..length])
    }

    /// As on any network, a frame may be lost.
    pub fn send(&self, frame: &[u8]) {
        let _ = (&self.file).write(frame);
    }
}

impl AsRawFd for Tap {
    fn as_raw_fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}
