//! Clients' connections: accepted on one shard, and dealt out to all.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::mux::Mux;
use dsec_proto::{Code, Fault, Link, socket};
use futures_lite::future;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, sockopt};
use tracing::{debug, warn};

use super::{Shard, route};
use crate::runtime::{self, Watched};

/// On the whole node. Each shard takes an equal part.
const MAX_CONNECTIONS: usize = 8192;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// A host that vanishes sends no reset, and its commands must still be cancelled. That takes four of these.
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(15);

pub async fn accept(shard: Rc<Shard>, listener: OwnedFd) {
    let listener = Watched::new(listener);
    for next in (0..shard.settings.shards).cycle() {
        let socket = loop {
            let _ = listener.ready_to_read().await;
            match rustix::net::accept_with(listener.get(), SocketFlags::CLOEXEC) {
                Ok(socket) => break socket,
                Err(Errno::AGAIN | Errno::CONNABORTED) => {}
                Err(error) => {
                    warn!(%error, "cannot accept a connection");
                    shard.timer.sleep(Duration::from_millis(100)).await;
                }
            }
        };
        shard.mesh.hand_over(socket, next).await;
    }
}

pub async fn serve(shard: Rc<Shard>, socket: OwnedFd) {
    let Ok(is_tcp) = tune(&socket) else { return };
    let mut mux = Mux::callee(shard.settings.token.clone().filter(|_| is_tcp));
    if shard.connections.get() >= MAX_CONNECTIONS.div_ceil(shard.settings.shards.into()) {
        mux.refuse(Fault::new(
            Code::Overloaded,
            format!("the node has {MAX_CONNECTIONS} connections already"),
        ));
        let _ = socket::Socket::try_write(&Watched::new(socket), &mux.take_outgoing());
        return;
    }

    shard.connections.update(|count| count + 1);
    let (link, socket) = (Link::new(mux), Watched::new(socket));
    let calls = socket::drive(&link, &socket, |call, request| {
        runtime::spawn(route::from_client(shard.clone(), call, request))
    });
    let silence = async {
        match shard.timer.before(shard.timer.now() + HANDSHAKE_TIMEOUT, link.established()).await {
            Some(_) => future::pending().await,
            None => Fault::protocol("the client sent no greeting"),
        }
    };
    let reason = future::or(calls, silence).await;
    if reason.code == Code::Unavailable {
        debug!(%reason, "a client left");
    } else {
        warn!(%reason, "dropped a client");
    }
    link.close(reason);
    shard.connections.update(|count| count - 1);
}

/// Returns whether the socket is TCP.
fn tune(socket: &OwnedFd) -> io::Result<bool> {
    let is_tcp = sockopt::socket_domain(socket)? != AddressFamily::UNIX;
    if is_tcp {
        sockopt::set_tcp_nodelay(socket, true)?;
        sockopt::set_socket_keepalive(socket, true)?;
        sockopt::set_tcp_keepidle(socket, KEEPALIVE_PERIOD)?;
        sockopt::set_tcp_keepintvl(socket, KEEPALIVE_PERIOD)?;
        sockopt::set_tcp_keepcnt(socket, 3)?;
    }
    Ok(is_tcp)
}
