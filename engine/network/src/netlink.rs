//! Requests to the kernel about the interfaces and routes of one network namespace.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use ipnet::IpNet;
use netlink_packet_core::{
    DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressMessage};
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags,
    LinkInfo, LinkMessage,
};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::route::{
    RouteAttribute, RouteFlags, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::tc::{
    TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcHeader, TcMessage, TcOption,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::addresses::{GATEWAY, MAC, MTU};

pub const LOOPBACK: u32 = 1;

const CREATE: u16 = NLM_F_CREATE | NLM_F_EXCL;

/// The attributes that give an interface a list of filters that it shares with others.
#[derive(Clone, Copy, Debug)]
pub enum Direction {
    Ingress = 13,
    Egress = 14,
}

/// It acts on the namespace that it was opened in.
#[derive(Debug)]
pub struct Netlink(OwnedFd);

impl From<OwnedFd> for Netlink {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl From<Netlink> for OwnedFd {
    fn from(netlink: Netlink) -> Self {
        netlink.0
    }
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Ok(Self(net::socket_with(net::AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?))
    }

    pub fn add_link(&mut self, link: LinkMessage) -> io::Result<()> {
        self.ask(Message::NewLink(link), CREATE).map(drop)
    }

    pub fn change_link(&mut self, link: LinkMessage) -> io::Result<()> {
        self.ask(Message::SetLink(link), 0).map(drop)
    }

    pub fn remove_link(&mut self, index: u32) -> io::Result<()> {
        self.ask(Message::DelLink(link(index, [])), 0).map(drop)
    }

    pub fn raise(&mut self, index: u32) -> io::Result<()> {
        self.change_link(with_flag(link(index, []), LinkFlags::Up))
    }

    /// An interface drops packets until the kernel has got round to its carrier, which asking after it forces.
    pub fn settle(&mut self, index: u32) -> io::Result<()> {
        self.send(Message::GetLink(link(index, [])), 0)?;
        Ok(net::recv(&self.0, &mut [0; 1], RecvFlags::empty()).map(drop)?)
    }

    /// The rest of its range gets no route.
    pub fn add_address(&mut self, index: u32, address: IpNet) -> io::Result<()> {
        let mut message = AddressMessage::default();
        message.header.family = family(address.addr());
        message.header.prefix_len = address.prefix_len();
        message.header.index = index;
        let flags = AddressFlags::Nodad | AddressFlags::Noprefixroute;
        message.attributes = vec![AddressAttribute::Local(address.addr()), AddressAttribute::Flags(flags)];
        self.ask(Message::NewAddress(message), CREATE).map(drop)
    }

    /// It is permanent, since the kernel has room for only 1,024 others in all namespaces together.
    pub fn add_neighbour(&mut self, index: u32, address: IpAddr, mac: [u8; 6]) -> io::Result<()> {
        let mut neighbour = NeighbourMessage::default();
        neighbour.header.family = family(address);
        neighbour.header.ifindex = index;
        neighbour.header.state = NeighbourState::Permanent;
        neighbour.attributes = vec![
            NeighbourAttribute::Destination(address.into()),
            NeighbourAttribute::LinkLayerAddress(mac.into()),
        ];
        self.ask(Message::NewNeighbour(neighbour), CREATE).map(drop)
    }

    /// Sends `range` to the far end of an interface.
    pub fn add_route(&mut self, table: u8, range: IpNet, index: u32) -> io::Result<()> {
        let gateway = GATEWAY.like(range.addr());
        self.add_neighbour(index, gateway, MAC)?;
        let mut route = route(table, range, RouteType::Unicast);
        route.header.flags = RouteFlags::Onlink;
        route.attributes.extend([RouteAttribute::Oif(index), RouteAttribute::Gateway(gateway.into())]);
        self.ask(Message::NewRoute(route), CREATE).map(drop)
    }

    /// To a neighbour itself.
    pub fn add_direct_route(&mut self, address: IpAddr, index: u32) -> io::Result<()> {
        let mut route = route(libc::RT_TABLE_MAIN, address.into(), RouteType::Unicast);
        route.header.scope = RouteScope::Link;
        route.attributes.push(RouteAttribute::Oif(index));
        self.ask(Message::NewRoute(route), CREATE).map(drop)
    }

    /// Undoes both that and [`Self::add_neighbour`], as far as they were done.
    pub fn forget_neighbour(&mut self, address: IpAddr, index: u32) {
        let mut route = route(libc::RT_TABLE_MAIN, address.into(), RouteType::Unicast);
        route.header.scope = RouteScope::NoWhere;
        route.attributes.push(RouteAttribute::Oif(index));
        let _ = self.ask(Message::DelRoute(route), 0);
        let mut neighbour = NeighbourMessage::default();
        (neighbour.header.family, neighbour.header.ifindex) = (family(address), index);
        neighbour.attributes = vec![NeighbourAttribute::Destination(address.into())];
        let _ = self.ask(Message::DelNeighbour(neighbour), 0);
    }

    /// What has no narrower route fails at once.
    pub fn make_unreachable(&mut self, range: IpNet) -> io::Result<()> {
        self.ask(Message::NewRoute(route(libc::RT_TABLE_MAIN, range, RouteType::Unreachable)), CREATE)
            .map(drop)
    }

    /// Has the namespace take every address in `range` for its own.
    pub fn claim(&mut self, range: IpNet) -> io::Result<()> {
        let mut route = route(libc::RT_TABLE_LOCAL, range, RouteType::Local);
        route.header.scope = RouteScope::Host;
        route.attributes.push(RouteAttribute::Oif(LOOPBACK));
        self.ask(Message::NewRoute(route), CREATE).map(drop)
    }

    /// Whether a packet for `address` would come to the namespace itself.
    pub fn is_own(&mut self, address: IpAddr) -> io::Result<bool> {
        match self.ask(Message::GetRoute(route(0, address.into(), RouteType::Unspec)), 0) {
            Ok(Some(Message::NewRoute(route))) => Ok(route.header.kind != RouteType::Unicast),
            Ok(_) => Err(io::ErrorKind::InvalidData.into()),
            Err(error) if crate::is_shortage(&error) => Err(error),
            // It has no route, or one that forbids it.
            Err(_) => Ok(false),
        }
    }

    /// Do it before the interface is up, or the kernel waits for every core.
    pub fn share_filters(&mut self, index: u32, direction: Direction, block: u32) -> io::Result<()> {
        let mut message = TcMessage::with_index(index.cast_signed());
        message.header.handle = TcHandle { major: u16::MAX, minor: 0 };
        message.header.parent = TcHandle::CLSACT;
        let block = DefaultNla::new(direction as u16, block.to_ne_bytes().into());
        message.attributes = vec![TcAttribute::Kind("clsact".into()), TcAttribute::Other(block)];
        self.ask(Message::NewQueueDiscipline(message), CREATE).map(drop)
    }

    /// Drops all that arrives on an interface, until [`Self::stop_dropping`].
    pub fn drop_arrivals(&mut self, index: u32) -> io::Result<()> {
        const OPS_LEN: u16 = 4;
        const OPS: u16 = 5;
        // The classic program `ret #2`, which is `TC_ACT_SHOT`.
        const SHOOT: [u8; 8] = [6, 0, 0, 0, 2, 0, 0, 0];
        self.ask(Message::NewQueueDiscipline(ingress(index)), CREATE)?;
        let mut message = TcMessage::with_index(index.cast_signed());
        message.header.parent = TcHandle { major: u16::MAX, minor: 0 };
        message.header.info = 1 << 16 | libc::ETH_P_ALL.cast_unsigned() << 8;
        let raw = |kind, value: &[u8]| TcFilterBpfOption::Other(DefaultNla::new(kind, value.into()));
        let options = [
            raw(OPS_LEN, &1_u16.to_ne_bytes()),
            raw(OPS, &SHOOT),
            TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        ];
        message.attributes =
            vec![TcAttribute::Kind("bpf".into()), TcAttribute::Options(options.map(TcOption::Bpf).into())];
        self.ask(Message::NewTrafficFilter(message), CREATE).map(drop)
    }

    pub fn stop_dropping(&mut self, index: u32) -> io::Result<()> {
        self.ask(Message::DelQueueDiscipline(ingress(index)), 0).map(drop)
    }

    pub fn add_filter(&mut self, block: u32, program: BorrowedFd) -> io::Result<()> {
        let mut message = TcMessage::with_index(TcHeader::TCM_IFINDEX_MAGIC_BLOCK.cast_signed());
        message.header.parent = block.into();
        // The first priority, and every protocol.
        message.header.info = 1 << 16 | libc::ETH_P_ALL.cast_unsigned() << 8;
        let options = [
            TcFilterBpfOption::ProgFd(program.as_raw_fd().cast_unsigned()),
            TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        ];
        message.attributes =
            vec![TcAttribute::Kind("bpf".into()), TcAttribute::Options(options.map(TcOption::Bpf).into())];
        self.ask(Message::NewTrafficFilter(message), CREATE).map(drop)
    }

    /// The kernel has answered by the time that the request is sent.
    fn ask(&mut self, request: Message, flags: u16) -> io::Result<Option<Message>> {
        let has_answer = matches!(request, Message::GetRoute(_));
        self.send(request, if has_answer { flags } else { flags | NLM_F_ACK })?;
        let mut buffer = [0; 1024];
        let (length, _) = net::recv(&self.0, &mut buffer, RecvFlags::empty())?;
        match NetlinkMessage::deserialize(&buffer[..length]).map_err(io::Error::other)?.payload {
            NetlinkPayload::Error(error) if error.code.is_some() => Err(error.to_io()),
            NetlinkPayload::InnerMessage(answer) => Ok(Some(answer)),
            _ => Ok(None),
        }
    }

    fn send(&self, request: Message, flags: u16) -> io::Result<()> {
        let mut message = NetlinkMessage::from(request);
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        Ok(net::send(&self.0, &bytes, SendFlags::empty()).map(drop)?)
    }
}

fn ingress(index: u32) -> TcMessage {
    let mut message = TcMessage::with_index(index.cast_signed());
    (message.header.handle, message.header.parent) =
        (TcHandle { major: u16::MAX, minor: 0 }, TcHandle::INGRESS);
    message.attributes = vec![TcAttribute::Kind("ingress".into())];
    message
}

pub fn link(index: u32, attributes: impl IntoIterator<Item = LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message.attributes.extend(attributes);
    message
}

/// An interface with the address and size that all of ours have.
pub fn ethernet(index: u32, attributes: impl IntoIterator<Item = LinkAttribute>) -> LinkMessage {
    let common = [LinkAttribute::Address(MAC.into()), LinkAttribute::Mtu(MTU)];
    with_flag(link(index, common.into_iter().chain(attributes)), LinkFlags::Noarp)
}

/// One end of a veth pair. By default each has a queue for every core, with its files in sysfs.
pub fn veth_end(mut end: LinkMessage, name: impl Into<String>) -> LinkMessage {
    end.attributes.extend([
        LinkAttribute::IfName(name.into()),
        LinkAttribute::NumTxQueues(1),
        LinkAttribute::NumRxQueues(1),
    ]);
    end
}

/// `far` is made in `namespace`.
pub fn veth_pair(mut near: LinkMessage, mut far: LinkMessage, namespace: BorrowedFd) -> LinkMessage {
    far.attributes.push(LinkAttribute::NetNsFd(namespace.as_raw_fd()));
    let kind = vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(far)))];
    near.attributes.push(LinkAttribute::LinkInfo(kind));
    near
}

/// Without a link-local address, the kernel sends nothing unasked.
pub fn no_own_addresses() -> LinkAttribute {
    LinkAttribute::AfSpecUnspec(vec![AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(
        In6AddrGenMode::None,
    )])])
}

pub fn with_flag(mut link: LinkMessage, flag: LinkFlags) -> LinkMessage {
    (link.header.flags, link.header.change_mask) = (flag, flag);
    link
}

fn route(table: u8, range: IpNet, kind: RouteType) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family(range.addr());
    message.header.destination_prefix_length = range.prefix_len();
    message.header.table = table;
    message.header.kind = kind;
    if kind != RouteType::Unspec {
        message.header.protocol = RouteProtocol::Static;
    }
    message.attributes.push(RouteAttribute::Destination(range.addr().into()));
    message
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}
