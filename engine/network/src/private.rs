//! A group's private networks. Each is a bridge in the namespace of its infra container, which has no way out. They go
//! with the namespaces, and need no process in between.
//!
//! Every neighbour is known ahead, so nothing is asked by ARP, and no scan can fill the table that the host shares.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd};

use dsec_linux::{Context, Result};
use ipnet::Ipv4Net;
use netlink_packet_route::link::{InfoBridge, InfoData, InfoKind, LinkAttribute, LinkFlags, LinkInfo};

use crate::control::within;
use crate::netlink::{Netlink, link, no_own_addresses, veth_end, veth_pair, with_flag};

/// Interfaces are numbered from these, clear of loopback and of the link to the router.
const BRIDGES: u32 = 100;
const INTERFACES: u32 = 200;
const PORTS: u32 = 1000;
const PORTS_PER_BRIDGE: u32 = 1000;

/// A service's place on one network.
#[derive(Clone, Debug)]
pub struct Interface {
    /// The numbers of the network and of the service in their group.
    pub network: u32,
    pub service: u32,
    pub address: Ipv4Net,
    pub neighbours: Vec<Ipv4Addr>,
}

/// `infra` is a pidfd.
pub fn make_bridges(infra: BorrowedFd, count: u32) -> Result<()> {
    let (mut netlink, _) = open(infra)?;
    let make = |number| {
        let options = InfoData::Bridge(vec![InfoBridge::MulticastSnooping(false)]);
        let kind = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Bridge), LinkInfo::Data(options)]);
        netlink.add_link(link(BRIDGES + number, [LinkAttribute::IfName(format!("bridge{number}")), kind]))?;
        netlink.change_link(link(BRIDGES + number, [no_own_addresses()]))?;
        netlink.raise(BRIDGES + number)
    };
    (0..count).try_for_each(make).step("make a group's network, which needs the module bridge")
}

/// Gives a container `eth0`, `eth1` and so on. Both descriptors are pidfds.
pub fn connect(infra: BorrowedFd, container: BorrowedFd, interfaces: &[Interface]) -> Result<()> {
    let ((mut outside, namespace), (mut inside, _)) = (open(infra)?, open(container)?);
    let connect = |&Interface { network, service, address, ref neighbours }| {
        let (index, port) = (INTERFACES + network, PORTS + network * PORTS_PER_BRIDGE + service);
        let own =
            with_flag(link(index, [LinkAttribute::Address(mac(address.addr()).into())]), LinkFlags::Noarp);
        let far = veth_end(link(port, []), format!("port{port}"));
        inside.add_link(veth_pair(veth_end(own, "eth%d"), far, namespace.as_fd()))?;
        outside
            .change_link(link(port, [LinkAttribute::Controller(BRIDGES + network), no_own_addresses()]))?;
        outside.raise(port)?;
        inside.change_link(link(index, [no_own_addresses()]))?;
        inside.raise(index)?;
        inside.add_address(index, address.into())?;
        inside.make_unreachable(address.trunc().into())?;
        for everyone in [address.broadcast(), Ipv4Addr::BROADCAST] {
            inside.add_neighbour(index, everyone.into(), [0xff; 6])?;
        }
        for &neighbour in neighbours {
            inside.add_neighbour(index, neighbour.into(), mac(neighbour))?;
            inside.add_direct_route(neighbour.into(), index)?;
        }
        outside.settle(port).and_then(|()| inside.settle(index))
    };
    interfaces.iter().try_for_each(connect).step("connect a service to its group's network")
}

/// A socket in the network namespace of a process, and that namespace.
fn open(process: BorrowedFd) -> Result<(Netlink, File)> {
    let open = || std::io::Result::Ok((Netlink::open()?, File::open("/proc/thread-self/ns/net")?));
    within(process, || open().step("open a container's network"))
}

/// As Docker has long made them.
fn mac(address: Ipv4Addr) -> [u8; 6] {
    let [a, b, c, d] = address.octets();
    [0x02, 0x42, a, b, c, d]
}
