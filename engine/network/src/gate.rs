//! Holding up a container's packets, so that its TCP connections stand still while they are saved or restored.
//! Whoever sent one that is dropped sends it again.

use std::fs;
use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use dsec_linux::{Context, Result};

use crate::control::within;
use crate::netlink::Netlink;

/// Those of a socket that has no peer any more, or never had, as `/proc/net/tcp` has them.
const UNCONNECTED: [&str; 3] = ["06", "07", "0A"];

/// The own end's of each connection in the network that `process` is in.
pub fn connected_addresses(process: BorrowedFd) -> Result<Vec<IpAddr>> {
    let own_address = |row: &str| {
        let [_, own, _, state, ..] = row.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        parse_address(own.split(':').next()?).filter(|_| !UNCONNECTED.contains(&state))
    };
    let read = |table| fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap_or_default();
    within(process, || Ok(["tcp", "tcp6"].map(read).concat().lines().filter_map(own_address).collect()))
}

/// It is in words of four bytes, each as a number in hex.
fn parse_address(text: &str) -> Option<IpAddr> {
    let word = |start| Some(u32::from_str_radix(text.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..text.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let v6 = || <[u8; 16]>::try_from(&bytes[..]).ok().map(|bytes| IpAddr::from(bytes).to_canonical());
    <[u8; 4]>::try_from(&bytes[..]).ok().map(IpAddr::from).or_else(v6)
}

/// It may be repeated, as for containers that share a network.
pub fn set_closed(process: BorrowedFd, is_closed: bool) -> Result<()> {
    let set = || {
        let mut netlink = Netlink::open()?;
        for index in interfaces()? {
            match if is_closed { netlink.drop_arrivals(index) } else { netlink.stop_dropping(index) } {
                Err(error) if is_closed && error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
        Ok(())
    };
    within(process, || set().step("hold up a container's packets"))
}

fn interfaces() -> io::Result<Vec<u32>> {
    let socket = std::net::UdpSocket::bind("127.0.0.1:0")?;
    let table = fs::read_to_string("/proc/thread-self/net/dev")?;
    let names = table.lines().filter_map(|row| Some(row.split_once(':')?.0.trim()));
    names.map(|name| Ok(rustix::net::netdevice::name_to_index(&socket, name)?)).collect()
}
