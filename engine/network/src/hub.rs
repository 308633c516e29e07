//! The network namespace in which all links end. It has no way out, so with no router nothing passes.

use std::fs::File;
use std::io;
use std::net::{Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::time::Duration;

use dsec_linux::namespace::{self, Kinds};
use dsec_linux::net::{Tap, make_tap};
use dsec_linux::{Context, Result};
use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use netlink_packet_route::link::{LinkAttribute, LinkMessage};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::addresses::{LINKS, Slot};
use crate::filter::{Filter, Taps};
use crate::lock;
use crate::netlink::{Direction, LOOPBACK, Netlink, ethernet, link, no_own_addresses, veth_end, veth_pair};

/// The lists of filters. One attachment of a program serves every link, and a new link waits for no other core.
const FROM_SANDBOXES: u32 = 1;
const TO_SANDBOXES: u32 = 2;

/// The number of `eth0` in a container. The kernel is slow to see a carrier if a veth's ends have the same.
const ETH0: u32 = 15;

/// Packets that a tap holds for the router.
pub const QUEUE: u32 = 8192;

/// For each direction of a connection, on the router's account. A link has no delay that more would hide.
const SOCKET_BUFFER_BYTES: usize = 256 << 10;

/// A socket that a sandbox has closed is forgotten there without a word.
const PROBE_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Hub {
    pub namespace: File,
    netlink: Mutex<Netlink>,
    /// What is written here comes to the hub's own TCP.
    pub stack: Tap,
    /// What is written here goes to the sandbox that it is addressed to.
    pub allowed: Tap,
    pub refused: Tap,
}

impl Hub {
    /// Also gives the filter that is attached to it, and the listener that takes all its connections.
    pub fn new() -> Result<(Self, Filter, TcpListener)> {
        std::thread::spawn(Self::in_new_namespace).join().expect("it does not panic")
    }

    fn in_new_namespace() -> Result<(Self, Filter, TcpListener)> {
        namespace::unshare(Kinds::NEWNET)?;
        let stack = Tap::new("stack")?;
        // The interfaces that come after this need no state for it.
        std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1")
            .step("configure IPv6, which the kernel must have")?;
        let hub = Self {
            namespace: File::open("/proc/thread-self/ns/net").step("open a network namespace")?,
            netlink: Netlink::open().step("open a netlink socket")?.into(),
            stack,
            allowed: Tap::new("allowed")?,
            refused: Tap::new("refused")?,
        };
        let taps =
            Taps { stack: hub.stack.index(), allowed: hub.allowed.index(), refused: hub.refused.index() };
        let (mut filter, listener) = (Filter::load(taps)?, listen().step("listen in the hub")?);
        filter.intercept(hub.namespace.as_fd(), &listener)?;
        hub.wire(taps, &filter).step("attach the egress filter, which needs sch_ingress and cls_bpf")?;
        hub.route().step("add the hub's routes")?;
        Ok((hub, filter, listener))
    }

    fn wire(&self, taps: Taps, filter: &Filter) -> io::Result<()> {
        let mut netlink = lock(&self.netlink);
        // A list lasts only while an interface has it, and nothing else ever comes in by this one.
        netlink.share_filters(taps.refused, Direction::Ingress, FROM_SANDBOXES)?;
        netlink.share_filters(taps.allowed, Direction::Ingress, TO_SANDBOXES)?;
        netlink.share_filters(taps.stack, Direction::Egress, TO_SANDBOXES)?;
        netlink.add_filter(FROM_SANDBOXES, filter.program("filter"))?;
        netlink.add_filter(TO_SANDBOXES, filter.program("deliver"))?;
        [taps.stack, taps.allowed, taps.refused].into_iter().try_for_each(|tap| {
            netlink.change_link(ethernet(tap, [LinkAttribute::TxQueueLen(QUEUE), no_own_addresses()]))?;
            netlink.raise(tap)
        })
    }

    /// Every address but the sandboxes' is the hub's own.
    fn route(&self) -> io::Result<()> {
        let mut netlink = lock(&self.netlink);
        netlink.raise(LOOPBACK)?;
        LINKS
            .iter()
            .try_for_each(|range| netlink.add_route(libc::RT_TABLE_LOCAL, *range, self.stack.index()))?;
        everywhere().into_iter().try_for_each(|range| netlink.claim(range))
    }

    /// Joins a container's namespace to the hub by a veth pair, which goes when either namespace does.
    pub fn plug_in(&self, slot: Slot, mut container: Netlink) -> Result<()> {
        let index = slot.0.into();
        let made = container.add_link(self.pair(slot)).or_else(|_| {
            // An earlier router's `eth0`, or the link of a sandbox that has just ended, may not have gone yet.
            let _ = (container.remove_link(ETH0), lock(&self.netlink).remove_link(index));
            container.add_link(self.pair(slot))
        });
        made.step("make a veth pair")?;
        let mut configure = || {
            let mut hub = lock(&self.netlink);
            hub.share_filters(index, Direction::Ingress, FROM_SANDBOXES)?;
            hub.raise(index)?;
            container.change_link(link(ETH0, [no_own_addresses()]))?;
            container.raise(ETH0)?;
            for range in everywhere() {
                container.add_address(ETH0, slot.like(range.addr()).into())?;
                container.add_route(libc::RT_TABLE_MAIN, range, ETH0)?;
            }
            hub.settle(index).and_then(|()| container.settle(ETH0))
        };
        configure().step("configure a link")
    }

    /// The same for a VM, by a tap that goes when its monitor does. It takes the place of any earlier one.
    pub fn plug_in_tap(&self, slot: Slot, maker: BorrowedFd) -> Result<()> {
        let (index, mut hub) = (slot.0.into(), lock(&self.netlink));
        let _ = hub.remove_link(index);
        make_tap(maker, &format!("link{index}"), index)?;
        hub.share_filters(index, Direction::Ingress, FROM_SANDBOXES)
            .and_then(|()| hub.change_link(ethernet(index, [])))
            .and_then(|()| hub.raise(index))
            .and_then(|()| hub.settle(index))
            .step("configure a link")
    }

    fn pair(&self, slot: Slot) -> LinkMessage {
        let ours = veth_end(ethernet(slot.0.into(), []), format!("link{}", slot.0));
        // A group's own networks have the first names.
        veth_pair(veth_end(ethernet(ETH0, []), "eth%d"), ours, self.namespace.as_fd())
    }
}

fn listen() -> io::Result<TcpListener> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::INET6, SocketType::STREAM, flags, None)?;
    sockopt::set_ipv6_v6only(&socket, false)?;
    // Its connections inherit these.
    sockopt::set_socket_recv_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
    sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, PROBE_AFTER)?;
    net::bind(&socket, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)))?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket.into())
}

fn everywhere() -> [IpNet; 2] {
    [Ipv4Net::default().into(), Ipv6Net::default().into()]
}
