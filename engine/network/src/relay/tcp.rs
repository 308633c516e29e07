//! A connection is two: the sandbox's with the hub, and the router's with the host.
//!
//! The sandbox's SYN is held back until the host has answered. So `connect` succeeds or fails as it would if there
//! were no router, and a program that tries one address after another finds the right one.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use dsec_proto::message::RefusalKind;
use rustix::net::{RecvFlags, SendFlags, Shutdown, sockopt};
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::sites::SiteCheck;
use super::{BUFFER, check_rules, fail, reject};
use crate::link::{Connection, Flow, Link, Task};
use crate::router::Router;
use crate::rules::Protocol;
use crate::wire::{Ends, Packet};

/// For one sandbox. A package manager opens about fifty.
const MAX_CONNECTIONS: usize = 512;

/// A sandbox's kernel ends a handshake at once, even while it is paused, unless the program has given up.
const HANDSHAKES: u32 = 5;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(1);

pub fn open(router: &Arc<Router>, link: &Arc<Link>, packet: &Packet, sequence: u32) {
    let (ends, mut state) = (packet.ends, link.state());
    if state.connections.get(&ends).is_some_and(|flow| flow.part.sequence == sequence) {
        return;
    }
    state.connections.remove(&ends);
    let Some(is_to_node) = check_rules(router, &mut state, Protocol::Tcp, packet) else { return };
    if state.connections.len() >= MAX_CONNECTIONS {
        state.refuse(RefusalKind::Limit, "connections");
        return reject(router, packet);
    }
    let descriptors = match router.budget.take(&state, 2) {
        Ok(descriptors) => descriptors,
        Err(error) => return fail(router, &mut state, packet, &error),
    };

    let (router, link, syn) = (router.clone(), link.clone(), packet.frame.to_vec());
    let (arrival, arrived) = oneshot::channel();
    let task = tokio::spawn(async move {
        let outcome =
            connect(SiteCheck { router: &router, link: &link, ends, is_to_node }, &syn, arrived).await;
        drop(descriptors);
        let mut state = link.state();
        if state.connections.get(&ends).is_some_and(|flow| flow.part.sequence == sequence) {
            state.connections.remove(&ends);
        }
        if let (Err(error), Some(packet)) = (outcome, Packet::parse(&syn)) {
            fail(&router, &mut state, &packet, &error);
        }
    });
    let part = Connection { sequence, arrival: Some(arrival) };
    state.connections.insert(ends, Flow::new(Task(task), is_to_node, part));
}

/// Gives each connection that the hub accepts to the task that let its SYN in.
pub async fn accept(router: Arc<Router>, listener: TcpListener) {
    let plain = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    loop {
        let Ok((stream, from)) = listener.accept().await else {
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        if let Ok(to) = stream.local_addr()
            && let ends = (Ends { from: plain(from), to: plain(to) })
            && let Some(link) = router.sender(ends.from.ip())
            && let Some(arrival) =
                link.state().connections.get_mut(&ends).and_then(|flow| flow.part.arrival.take())
        {
            let _ = arrival.send(stream);
        }
    }
}

/// Fails only while the sandbox's SYN is still unanswered.
async fn connect(
    sites: SiteCheck<'_>,
    syn: &[u8],
    mut arrived: oneshot::Receiver<TcpStream>,
) -> io::Result<()> {
    let host = TcpStream::connect(sites.ends.to).await?;
    for _ in 0..HANDSHAKES {
        sites.router.hub.stack.send(syn);
        if let Ok(Ok(sandbox)) = timeout(HANDSHAKE_TIMEOUT, &mut arrived).await {
            let _ = join(&sites, &sandbox, &host).await;
            return Ok(());
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

/// If this fails or is dropped, both ends are reset, so that neither takes a cut stream for a whole one.
async fn join(sites: &SiteCheck<'_>, sandbox: &TcpStream, host: &TcpStream) -> io::Result<()> {
    for stream in [sandbox, host] {
        stream.set_nodelay(true)?;
        sockopt::set_socket_linger(stream, Some(Duration::ZERO))?;
    }
    let up = async {
        sites.relay(sandbox, host).await?;
        pump(sandbox, host).await
    };
    let (mut up, mut down) = (pin!(up), pin!(pump(host, sandbox)));
    // What the host sends goes first, so that an answer which came before a reset is passed on.
    tokio::select! {
        biased;
        received = &mut down => {
            received?;
            up.await?;
        }
        sent = &mut up => {
            sent?;
            // With nothing more to read from the sandbox, only this tells that its socket has gone.
            tokio::select! {
                received = down => received?,
                _ = sandbox.ready(Interest::ERROR) => return Err(io::ErrorKind::ConnectionReset.into()),
            }
        }
    }
    [sandbox, host].into_iter().try_for_each(|stream| Ok(sockopt::set_socket_linger(stream, None)?))
}

/// Takes from `from` only as much as `to` has accepted.
async fn pump(from: &TcpStream, to: &TcpStream) -> io::Result<()> {
    loop {
        from.readable().await?;
        to.writable().await?;
        let has_ended = BUFFER.with_borrow_mut(|buffer| -> io::Result<bool> {
            let peek = || Ok(rustix::net::recv(from, &mut buffer[..], RecvFlags::PEEK)?.0);
            let length = from.try_io(Interest::READABLE, peek)?;
            if length == 0 {
                let _ = rustix::net::shutdown(to, Shutdown::Write);
                return Ok(true);
            }
            let send = || Ok(rustix::net::send(to, &buffer[..length], SendFlags::NOSIGNAL)?);
            let sent = to.try_io(Interest::WRITABLE, send)?;
            // With this flag, TCP discards and does not copy.
            rustix::net::recv(from, &mut buffer[..sent], RecvFlags::TRUNC)?;
            Ok(false)
        });
        match has_ended {
            Ok(true) => return Ok(()),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => tokio::task::consume_budget().await,
        }
    }
}
