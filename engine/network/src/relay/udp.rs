//! Each pair of a sandbox's port and a host's gets a connected socket, so only that host can answer.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dsec_proto::message::RefusalKind;
use rustix::net::{RecvFlags, SendFlags};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use super::{BUFFER, check_rules, fail, reject};
use crate::link::{Exchange, Flow, Link, State, Task};
use crate::router::Router;
use crate::rules::{Claim, Protocol, Verdict, WEB_PORTS};
use crate::wire::{Ends, Packet, opens_quic};

/// For one sandbox. Past this, the one that was used longest ago goes.
const MAX_EXCHANGES: usize = 128;

/// After the sandbox's last datagram.
const LIFETIME: Duration = Duration::from_secs(60);

const QUIC: Claim = Claim::Unreadable("QUIC");

pub fn send(router: &Arc<Router>, link: &Arc<Link>, packet: &Packet, payload: &[u8]) {
    let mut state = link.state();
    if !state.exchanges.contains_key(&packet.ends) {
        let Some(is_to_node) = check_rules(router, &mut state, Protocol::Udp, packet) else { return };
        match begin(router, link, &mut state, packet) {
            Ok((task, part)) => state.exchanges.insert(packet.ends, Flow::new(task, is_to_node, part)),
            Err(error) => return fail(router, &mut state, packet, &error),
        };
    }
    let (State { table, exchanges, .. }, to) = (&mut *state, packet.ends.to);
    let Some(flow) = exchanges.get_mut(&packet.ends) else { return };
    if WEB_PORTS.contains(&to.port()) || opens_quic(payload) {
        if table.judge(&QUIC, Protocol::Udp, to, flow.is_to_node) == Verdict::Deny {
            exchanges.remove(&packet.ends);
            state.refuse(RefusalKind::Connection, &QUIC.attempt(Protocol::Udp, to));
            return reject(router, packet);
        }
        flow.note(QUIC);
    }
    flow.part.last_used = Instant::now();
    let _ = rustix::net::send(&flow.part.socket, payload, SendFlags::empty());
}

fn begin(
    router: &Arc<Router>,
    link: &Arc<Link>,
    state: &mut State,
    packet: &Packet,
) -> io::Result<(Task, Exchange)> {
    if state.exchanges.len() >= MAX_EXCHANGES {
        let stalest =
            state.exchanges.iter().min_by_key(|(_, flow)| flow.part.last_used).map(|(ends, _)| *ends);
        stalest.and_then(|ends| state.exchanges.remove(&ends));
    }
    let descriptor = router.budget.take(state, 1)?;
    let any: IpAddr =
        if packet.ends.to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = std::net::UdpSocket::bind((any, 0))?;
    socket.connect(packet.ends.to)?;
    socket.set_nonblocking(true)?;
    let socket = Arc::new(UdpSocket::from_std(socket)?);

    let (router, link, receiver, ends) = (router.clone(), link.clone(), socket.clone(), packet.ends);
    // An empty datagram between the same ends, for a rejection to quote.
    let sample = Ends { from: ends.to, to: ends.from }.answer(&[]).unwrap_or_default();
    let task = tokio::spawn(async move {
        let _descriptor = descriptor;
        let expiry = async {
            while let Some(left) = time_left(&link, ends) {
                tokio::time::sleep(left).await;
            }
        };
        tokio::select! {
            () = expiry => {}
            _ = pass_answers(&router, &receiver, &sample) => {}
        }
    });
    Ok((Task(task), Exchange { socket, last_used: Instant::now() }))
}

/// Forgets the exchange if it has none.
fn time_left(link: &Link, ends: Ends) -> Option<Duration> {
    let mut state = link.state();
    let left = LIFETIME.checked_sub(state.exchanges.get(&ends)?.part.last_used.elapsed());
    if left.is_none() {
        state.exchanges.remove(&ends);
    }
    left
}

async fn pass_answers(router: &Router, socket: &UdpSocket, sample: &[u8]) -> Option<()> {
    let sample = Packet::parse(sample)?;
    let receive = || {
        BUFFER.with_borrow_mut(|buffer| {
            let (length, _) = rustix::net::recv(socket, &mut buffer[..], RecvFlags::empty())?;
            Ok(sample.ends.answer(&buffer[..length]))
        })
    };
    loop {
        match socket.async_io(Interest::READABLE | Interest::ERROR, receive).await {
            Ok(frame) => frame.iter().for_each(|frame| router.hub.allowed.send(frame)),
            // The host has said that the port is closed.
            Err(_) => reject(router, &sample),
        }
    }
}
