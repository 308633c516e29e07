//! What becomes of the packets that the filter hands over.

mod names;
mod sites;
mod tcp;
mod udp;

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use dsec_linux::net::Tap;
use dsec_proto::message::RefusalKind;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::addresses::{GATEWAY, Slot};
use crate::control::Report;
use crate::hub::QUEUE;
use crate::link::{Link, State};
use crate::router::Router;
use crate::rules::Protocol;
use crate::wire::{Content, Packet};
use crate::{is_shortage, lock};

/// More than the largest frame.
const BUFFER_BYTES: usize = 128 << 10;

/// Packets that are relayed before other tasks get a turn.
const BATCH: u32 = 64;

thread_local! {
    /// Bytes wait only in the kernel, so a download needs no buffer of its own.
    static BUFFER: RefCell<Box<[u8]>> = RefCell::new(vec![0; BUFFER_BYTES].into());
}

pub fn start(router: &Arc<Router>, listener: std::net::TcpListener) -> io::Result<()> {
    tokio::spawn(tcp::accept(router.clone(), listener.try_into()?));
    watch(router, &router.hub.refused, |router| count_refused(router))?;
    watch(router, &router.hub.allowed, |router| {
        drain(router, &router.hub.allowed, BATCH, |link, packet| match packet.content {
            Content::Datagram(query) if Slot::of(packet.ends.to.ip()) == Some(GATEWAY) => {
                names::ask(router, link, packet.ends, query);
            }
            Content::Datagram(payload) => udp::send(router, link, packet, payload),
            Content::Opening { sequence } => tcp::open(router, link, packet, sequence),
            Content::Segment { .. } | Content::Ping => {}
        })
    })
}

/// What the link has been refused, up to this moment.
pub fn report(router: &Router, link: &Link) -> Report {
    count_refused(router);
    let mut state = link.state();
    let dropped = lock(&router.filter).dropped(link.slot);
    state.report(dropped)
}

/// Deals with all that the filter had refused when this was called. Says whether the tap is empty.
fn count_refused(router: &Router) -> bool {
    let _counting = lock(&router.counting);
    drain(router, &router.hub.refused, QUEUE, |link, packet| refuse(router, &mut link.state(), packet))
}

/// Calls `empty` for as long as the tap has packets.
fn watch(router: &Arc<Router>, tap: &Tap, empty: fn(&Arc<Router>) -> bool) -> io::Result<()> {
    // SAFETY: the task has the router, and so the tap stays open.
    let tap: AsyncFd<RawFd> =
        unsafe { AsyncFd::register_with_interest(tap.as_raw_fd(), Interest::READABLE) }?;
    let router = router.clone();
    tokio::spawn(async move {
        while let Ok(mut ready) = tap.readable().await {
            if empty(&router) {
                ready.clear_ready();
            } else {
                tokio::task::yield_now().await;
            }
        }
    });
    Ok(())
}

/// Says whether the tap had fewer than `most`.
fn drain(router: &Router, tap: &Tap, most: u32, take: impl Fn(&Arc<Link>, &Packet)) -> bool {
    BUFFER.with_borrow_mut(|buffer| {
        for _ in 0..most {
            let Ok(frame) = tap.receive(buffer) else { return true };
            if let Some(packet) = Packet::parse(frame)
                && let Some(link) = router.sender(packet.ends.from.ip())
            {
                take(&link, &packet);
            }
        }
        false
    })
}

/// Decides again, under the link's lock, since the rules may have changed and the filter does not know the
/// node's addresses. If the packet may go on, says whether that is to the node.
fn check_rules(router: &Router, state: &mut State, protocol: Protocol, packet: &Packet) -> Option<bool> {
    match router.is_nodes_own(packet.ends.to.ip()) {
        Ok(is_to_node) if state.table.allows(protocol, packet.ends.to, is_to_node) => {
            return Some(is_to_node);
        }
        Ok(_) => refuse(router, state, packet),
        Err(error) => fail(router, state, packet, &error),
    }
    None
}

/// It is counted first, so that a command which fails of it cannot end before that.
fn refuse(router: &Router, state: &mut State, packet: &Packet) {
    if let Some(attempt) = packet.attempt() {
        state.refuse(RefusalKind::Connection, &attempt);
    }
    reject(router, packet);
}

/// For a packet that was allowed. Only a shortage is the node's fault: a host that is down is the world's.
fn fail(router: &Router, state: &mut State, packet: &Packet, error: &io::Error) {
    // For IPv6 that error means a node without an address, and for IPv4 one without a free port.
    let lacks_port = error.kind() == io::ErrorKind::AddrNotAvailable && packet.ends.to.is_ipv4();
    if is_shortage(error) || lacks_port {
        state.fail(format_args!("the router could not reach {}: {error}", packet.ends.to));
    }
    reject(router, packet);
}

fn reject(router: &Router, packet: &Packet) {
    if let Some(frame) = packet.rejection() {
        router.hub.allowed.send(&frame);
    }
}
