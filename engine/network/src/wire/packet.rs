//! The Ethernet frames that the filter hands to the router.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    Icmpv4Type, Icmpv6Type, IpHeaders, NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket,
    TransportSlice, icmpv4, icmpv6,
};

use crate::addresses::{GATEWAY, MAC};
use crate::rules::Protocol;

const ETHERNET_BYTES: usize = 14;
const HOPS: u8 = 64;

/// Enough of a refused packet for its sender's kernel to find the socket.
const QUOTED_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ends {
    pub from: SocketAddr,
    pub to: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content<'a> {
    /// The first segment of a TCP connection.
    Opening {
        sequence: u32,
    },
    /// A later one, other than a reset.
    Segment {
        acknowledged: u32,
    },
    Datagram(&'a [u8]),
    Ping,
}

#[derive(Debug)]
pub struct Packet<'a> {
    pub ends: Ends,
    pub content: Content<'a>,
    pub frame: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Gives nothing for what needs no answer, such as the reports that a sandbox's kernel sends by itself.
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let sliced = SlicedPacket::from_ethernet(frame).ok()?;
        let (from, to): (IpAddr, IpAddr) = match sliced.net? {
            NetSlice::Ipv4(ip) => (ip.header().source_addr().into(), ip.header().destination_addr().into()),
            NetSlice::Ipv6(ip) => (ip.header().source_addr().into(), ip.header().destination_addr().into()),
            NetSlice::Arp(_) => return None,
        };
        let (from_port, to_port, content) = match sliced.transport? {
            TransportSlice::Tcp(tcp) if !tcp.rst() => {
                let content = if tcp.syn() && !tcp.ack() {
                    Content::Opening { sequence: tcp.sequence_number() }
                } else {
                    Content::Segment { acknowledged: tcp.acknowledgment_number() }
                };
                (tcp.source_port(), tcp.destination_port(), content)
            }
            TransportSlice::Udp(udp) => {
                (udp.source_port(), udp.destination_port(), Content::Datagram(udp.payload()))
            }
            TransportSlice::Icmpv4(icmp) if icmp.type_u8() == icmpv4::TYPE_ECHO_REQUEST => {
                (0, 0, Content::Ping)
            }
            TransportSlice::Icmpv6(icmp) if icmp.type_u8() == icmpv6::TYPE_ECHO_REQUEST => {
                (0, 0, Content::Ping)
            }
            _ => return None,
        };
        Some(Self { ends: Ends { from: (from, from_port).into(), to: (to, to_port).into() }, content, frame })
    }

    /// How it is shown among refusals. The rest of a connection that was cut is no new attempt.
    pub fn attempt(&self) -> Option<String> {
        match self.content {
            Content::Opening { .. } => Some(format!("{} {}", Protocol::Tcp, self.ends.to)),
            Content::Datagram(_) => Some(format!("{} {}", Protocol::Udp, self.ends.to)),
            Content::Ping => Some(format!("icmp {}", self.ends.to.ip())),
            Content::Segment { .. } => None,
        }
    }

    /// The frame that makes its sender fail at once, as at a closed port.
    pub fn rejection(&self) -> Option<Vec<u8>> {
        let Ends { from, to } = self.ends;
        let reset =
            |sequence| Some(between(to.ip(), from.ip())?.tcp(to.port(), from.port(), sequence, 0).rst());
        let quoted = &self.frame[ETHERNET_BYTES..self.frame.len().min(ETHERNET_BYTES + QUOTED_BYTES)];
        let report = between(GATEWAY.like(from.ip()), from.ip())?;
        let mut frame = Vec::new();
        let written = match self.content {
            Content::Opening { sequence } => reset(0)?.ack(sequence.wrapping_add(1)).write(&mut frame, &[]),
            Content::Segment { acknowledged } => reset(acknowledged)?.write(&mut frame, &[]),
            _ if from.is_ipv4() => {
                let closed = Icmpv4Type::DestinationUnreachable(icmpv4::DestUnreachableHeader::Port);
                report.icmpv4(closed).write(&mut frame, quoted)
            }
            _ => {
                let closed = Icmpv6Type::DestinationUnreachable(icmpv6::DestUnreachableCode::Port);
                report.icmpv6(closed).write(&mut frame, quoted)
            }
        };
        written.ok().map(|()| frame)
    }
}

impl Ends {
    /// The frame of a datagram that goes the other way.
    pub fn answer(self, payload: &[u8]) -> Option<Vec<u8>> {
        let mut frame = Vec::new();
        let headers = between(self.to.ip(), self.from.ip())?.udp(self.to.port(), self.from.port());
        headers.write(&mut frame, payload).ok().map(|()| frame)
    }
}

fn between(from: IpAddr, to: IpAddr) -> Option<PacketBuilderStep<IpHeaders>> {
    let ethernet = PacketBuilder::ethernet2(MAC, MAC);
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => Some(ethernet.ipv4(from.octets(), to.octets(), HOPS)),
        (IpAddr::V6(from), IpAddr::V6(to)) => Some(ethernet.ipv6(from.octets(), to.octets(), HOPS)),
        _ => None,
    }
}
