//! The guest's one interface. It stays out of the sandbox's network namespace for as long as it has no address.

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};

use dsec_linux::Context;
use dsec_linux::net::LINK_MTU;
use dsec_proto::{Fault, Result};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::init::unavailable;

const INTERFACE: &str = "eth0";

pub struct Network {
    agent: Pid,
    is_inside: bool,
    applied: Vec<IpAddr>,
}

impl Network {
    pub fn new(agent: Pid) -> Self {
        Self { agent, is_inside: false, applied: Vec::new() }
    }

    pub fn configure(&mut self, addresses: &[String]) -> Result<()> {
        let wanted = addresses.iter().map(|text| text.parse()).collect::<Result<Vec<_>, _>>();
        self.apply(wanted.map_err(|_| Fault::invalid("an address is malformed"))?).map_err(unavailable)
    }

    fn apply(&mut self, wanted: Vec<IpAddr>) -> dsec_linux::Result<()> {
        if wanted == self.applied {
            return Ok(());
        }
        let (inside, outside) = (Netlink::of(self.agent)?, Netlink::of(Pid::INIT)?);
        // An interface leaves all its addresses and routes behind when it moves.
        self.applied.clear();
        if self.is_inside {
            inside.move_to(Pid::INIT)?;
            self.is_inside = false;
        }
        if !wanted.is_empty() {
            outside.move_to(self.agent)?;
            self.is_inside = true;
            inside.raise()?;
            wanted.iter().try_for_each(|address| inside.add_address(*address))?;
        }
        self.applied = wanted;
        Ok(())
    }
}

/// A routing socket, for requests about the interface in one network namespace.
struct Netlink(OwnedFd);

impl Netlink {
    fn of(process: Pid) -> dsec_linux::Result<Self> {
        let namespace = File::open(format!("/proc/{process}/ns/net")).step("open a network namespace")?;
        let home = File::open("/proc/self/ns/net").step("open a network namespace")?;
        let enter =
            |namespace: &File| move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network));
        enter(&namespace).step("enter a network namespace")?;
        let socket =
            rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None);
        enter(&home).and(socket).map(Self).step("open a routing socket")
    }

    fn index(&self) -> dsec_linux::Result<[u8; 4]> {
        let index = rustix::net::netdevice::name_to_index(&self.0, INTERFACE);
        index.map(u32::to_ne_bytes).step(format_args!("find {INTERFACE}"))
    }

    fn raise(&self) -> dsec_linux::Result<()> {
        let flags = (libc::IFF_UP | libc::IFF_NOARP).to_ne_bytes();
        let link = [[0; 4], self.index()?, flags, flags].concat();
        self.ask(libc::RTM_SETLINK, &link, &[(libc::IFLA_MTU, &LINK_MTU.to_ne_bytes())])
            .step(format_args!("bring up {INTERFACE}"))
    }

    fn move_to(&self, process: Pid) -> dsec_linux::Result<()> {
        let link = [[0; 4], self.index()?, [0; 4], [0; 4]].concat();
        self.ask(libc::RTM_SETLINK, &link, &[(libc::IFLA_NET_NS_PID, &process.as_raw_pid().to_ne_bytes())])
            .step(format_args!("move {INTERFACE}"))
    }

    /// Also routes all of its family to the interface.
    fn add_address(&self, address: IpAddr) -> dsec_linux::Result<()> {
        /// Nobody else is on the link, and the search for a duplicate would take a second.
        const NO_DUPLICATE_DETECTION: u8 = 0x02;
        let ((family, prefix, octets), index) = (encode(address), self.index()?);
        let header = [[family, prefix, NO_DUPLICATE_DETECTION, 0], index].concat();
        let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_LINK, libc::RTN_UNICAST];
        let route = [[family, 0, 0, 0], kind, [0; 4]].concat();
        self.ask(libc::RTM_NEWADDR, &header, &[(libc::IFA_LOCAL, &octets)])
            .and_then(|()| self.ask(libc::RTM_NEWROUTE, &route, &[(libc::RTA_OIF, &index)]))
            .step(format_args!("take {address}"))
    }

    /// Every attribute's length must be a multiple of four.
    fn ask(&self, kind: u16, header: &[u8], attributes: &[(u16, &[u8])]) -> io::Result<()> {
        const HEADER_BYTES: usize = 16;
        let flags = libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE;
        let short = |number: usize| u16::try_from(number).map(u16::to_ne_bytes).map_err(io::Error::other);
        let mut message = [&[0; HEADER_BYTES], header].concat();
        for (kind, value) in attributes {
            message.extend([&short(4 + value.len())?, &kind.to_ne_bytes(), *value].concat());
        }
        // Both are little-endian, and short enough for their low halves.
        let start =
            [short(message.len())?, [0; 2], kind.to_ne_bytes(), short(flags.cast_unsigned() as usize)?];
        message[..8].copy_from_slice(start.as_flattened());
        rustix::io::write(&self.0, &message)?;

        let mut answer = [0; HEADER_BYTES + 4];
        rustix::net::recv(&self.0, &mut answer, RecvFlags::empty())?;
        let [.., a, b, c, d] = answer;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => Ok(()),
            error => Err(io::Error::from_raw_os_error(-error)),
        }
    }
}

/// Its family, its length in bits, and itself.
fn encode(address: IpAddr) -> (u8, u8, Vec<u8>) {
    const INET: u8 = 2;
    const INET6: u8 = 10;
    match address {
        IpAddr::V4(address) => (INET, 32, address.octets().into()),
        IpAddr::V6(address) => (INET6, 128, address.octets().into()),
    }
}
