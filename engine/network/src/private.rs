//! Private networks. Each is a bridge in the namespace of a container that has no way out: a group's infra container, or a
//! switch. They go with the namespaces, and need no process in between.
//!
//! Every neighbour is known ahead, so nothing is asked by ARP, and no scan can fill the table that the host shares.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, BorrowedFd};

use dsec_linux::{Context, Result};
use ipnet::{IpNet, Ipv4Net};
use netlink_packet_route::link::{InfoBridge, InfoData, InfoKind, LinkAttribute, LinkFlags, LinkInfo};

use crate::control::within;
use crate::netlink::{Netlink, link, no_own_addresses, veth_end, veth_pair, with_flag};

/// Interfaces are numbered from these, clear of loopback and of the link to the router.
const BRIDGES: u32 = 100;
const INTERFACES: u32 = 200;
const PORTS: u32 = 1000;
const PORTS_PER_BRIDGE: u32 = 1000;
const SWITCH_BRIDGE: u32 = 99;
const CABLES: u32 = 1 << 30;

const MAKE_BRIDGE: &str = "make a private network, which needs the module bridge";

/// A service's place on one network.
#[derive(Clone, Debug)]
pub struct Interface {
    /// The numbers of the network and of the service in their group.
    pub network: u32,
    pub service: u32,
    pub address: Ipv4Net,
    pub neighbours: Vec<Ipv4Addr>,
}

/// One end of a cable, as the others on its network know it.
#[derive(Clone, Debug)]
pub struct Station<A> {
    pub addresses: Vec<A>,
    pub mac: [u8; 6],
}

/// A container's place on a switch.
#[derive(Clone, Debug)]
pub struct Cable {
    /// Any numbers that tell the switch among the container's, and the container among the switch's.
    pub switch: u32,
    pub container: u32,
    pub own: Station<IpNet>,
    pub joined: Vec<Station<IpAddr>>,
    pub left: Vec<Station<IpAddr>>,
}

/// `infra` is a pidfd.
pub fn make_bridges(infra: BorrowedFd, count: u32) -> Result<()> {
    let (mut netlink, _) = open(infra)?;
    (0..count).try_for_each(|number| make_bridge(&mut netlink, BRIDGES + number)).step(MAKE_BRIDGE)
}

/// Gives a container `eth0`, `eth1` and so on. Both descriptors are pidfds.
pub fn connect(infra: BorrowedFd, container: BorrowedFd, interfaces: &[Interface]) -> Result<()> {
    let mut ends = Ends::open(infra, container)?;
    let connect = |&Interface { network, service, address, ref neighbours }| {
        let (index, port) = (INTERFACES + network, PORTS + network * PORTS_PER_BRIDGE + service);
        let own = Station { addresses: vec![address.into()], mac: mac(address.addr()) };
        ends.lay(BRIDGES + network, port, index, &own)?;
        neighbours.iter().try_for_each(|&other| ends.introduce(index, other.into(), mac(other)))
    };
    interfaces.iter().try_for_each(connect).step("connect a service to its group's network")
}

/// Makes what is missing of it. Both descriptors are pidfds.
pub fn plug(switch: BorrowedFd, container: BorrowedFd, cable: &Cable) -> Result<()> {
    let (mut ends, index) = (Ends::open(switch, container)?, cable_index(cable.switch));
    if ends.inside.raise(index).is_err() {
        match make_bridge(&mut ends.outside, SWITCH_BRIDGE) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => ends.outside.raise(SWITCH_BRIDGE),
            made => made,
        }
        .step(MAKE_BRIDGE)?;
        let laid = ends.lay(SWITCH_BRIDGE, cable_index(cable.container), index, &cable.own);
        laid.inspect_err(|_| _ = ends.inside.remove_link(index)).step("plug a container into a switch")?;
    }
    let known = cable.left.iter().chain(&cable.joined).flat_map(|other| &other.addresses);
    known.for_each(|address| ends.inside.forget_neighbour(*address, index));
    for Station { addresses, mac } in &cable.joined {
        addresses
            .iter()
            .try_for_each(|address| ends.introduce(index, *address, *mac))
            .step("add a neighbour")?;
    }
    Ok(())
}

/// That it is not plugged in is no error.
pub fn unplug(container: BorrowedFd, switch: u32) -> Result<()> {
    match open(container)?.0.remove_link(cable_index(switch)) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
        removed => removed.step("unplug a container"),
    }
}

fn cable_index(number: u32) -> u32 {
    CABLES + number % CABLES
}

fn make_bridge(netlink: &mut Netlink, index: u32) -> io::Result<()> {
    let options = InfoData::Bridge(vec![InfoBridge::MulticastSnooping(false)]);
    let kind = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Bridge), LinkInfo::Data(options)]);
    netlink.add_link(link(index, [LinkAttribute::IfName(format!("bridge{index}")), kind]))?;
    netlink.change_link(link(index, [no_own_addresses()]))?;
    netlink.raise(index)
}

/// The namespace of a bridge, and that of a container.
struct Ends {
    outside: Netlink,
    namespace: File,
    inside: Netlink,
}

impl Ends {
    fn open(holder: BorrowedFd, container: BorrowedFd) -> Result<Self> {
        let ((outside, namespace), (inside, _)) = (open(holder)?, open(container)?);
        Ok(Self { outside, namespace, inside })
    }

    /// Makes the interface `index` inside, whose far end is `port` of `bridge`.
    fn lay(&mut self, bridge: u32, port: u32, index: u32, own: &Station<IpNet>) -> io::Result<()> {
        let Self { outside, namespace, inside } = self;
        let near = with_flag(link(index, [LinkAttribute::Address(own.mac.into())]), LinkFlags::Noarp);
        let far = veth_end(link(port, []), format!("port{port}"));
        inside.add_link(veth_pair(veth_end(near, "eth%d"), far, namespace.as_fd()))?;
        outside.change_link(link(port, [LinkAttribute::Controller(bridge), no_own_addresses()]))?;
        outside.raise(port)?;
        inside.change_link(link(index, [no_own_addresses()]))?;
        inside.raise(index)?;
        inside.add_neighbour(index, Ipv4Addr::BROADCAST.into(), [0xff; 6])?;
        for address in &own.addresses {
            inside.add_address(index, *address)?;
            // This route is on no interface, so it outlasts one that is unplugged.
            inside.make_unreachable(address.trunc()).or_else(unless_present)?;
            if address.addr().is_ipv4() {
                inside.add_neighbour(index, address.broadcast(), [0xff; 6]).or_else(unless_present)?;
            }
        }
        outside.settle(port).and_then(|()| inside.settle(index))
    }

    fn introduce(&mut self, index: u32, address: IpAddr, mac: [u8; 6]) -> io::Result<()> {
        self.inside.add_neighbour(index, address, mac)?;
        self.inside.add_direct_route(address, index)
    }
}

fn unless_present(error: io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) }
}

/// A socket in the network namespace of a process, and that namespace.
fn open(process: BorrowedFd) -> Result<(Netlink, File)> {
    let open = || io::Result::Ok((Netlink::open()?, File::open("/proc/thread-self/ns/net")?));
    within(process, || open().step("open a container's network"))
}

/// As Docker has long made them.
fn mac(address: Ipv4Addr) -> [u8; 6] {
    let [a, b, c, d] = address.octets();
    [0x02, 0x42, a, b, c, d]
}
