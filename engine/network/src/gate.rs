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
    let read = |table: &str| fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap_or_default();
    // Each table costs a walk over all the host's buckets, so the network's own counters are asked first.
    let may_have_any =
        || count(&read("snmp"), "Tcp:", ["ActiveOpens", "PassiveOpens", "CurrEstab"]) != Some(0);
    let has_sockets = |(_, counters, none): &(&str, &str, &str)| !read(counters).contains(none);
    within(process, || {
        let tables = [("tcp", "sockstat", "TCP: inuse 0 "), ("tcp6", "sockstat6", "TCP6: inuse 0\n")];
        let tables =
            tables.into_iter().filter(|_| may_have_any()).filter(has_sockets).map(|(table, ..)| table);
        Ok(tables.map(read).collect::<String>().lines().filter_map(own_address).collect())
    })
}

/// The sum of some counters in `snmp`, where a line of names comes before each line of values.
fn count(snmp: &str, group: &str, wanted: [&str; 3]) -> Option<u64> {
    let mut lines = snmp.lines().filter(|line| line.starts_with(group)).map(str::split_whitespace);
    let counters = lines.next()?.zip(lines.next()?);
    counters.filter(|(name, _)| wanted.contains(name)).map(|(_, value)| value.parse::<u64>().ok()).sum()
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
