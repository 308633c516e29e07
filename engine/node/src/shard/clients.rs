//! Clients' connections: accepted on one shard, and spread over all.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dsec_proto::frame::Frame;
use dsec_proto::mux::Mux;
use dsec_proto::tls::{Identity, Stream};
use dsec_proto::{Body, Call, Code, Fault, Link, socket};
use futures_lite::future;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, sockopt};
use tracing::{debug, warn};

use super::lanes::{self, Home, Lane};
use super::{Mail, Shard, route};
use crate::runtime::{self, Watched};
use crate::timer::Timer;

/// On the whole node. Each shard takes an equal part.
const MAX_CONNECTIONS: usize = 8192;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// A host that vanishes sends no reset, and its commands must still be cancelled. That takes four of these.
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(15);

/// Connections, within a limit.
#[derive(Debug)]
pub struct Connections {
    most: usize,
    whose: &'static str,
    count: Cell<usize>,
    /// Those that have not yet greeted, oldest first.
    strangers: RefCell<BTreeMap<u64, Link>>,
    served: Cell<u64>,
}

pub async fn accept(shard: Rc<Shard>, listener: OwnedFd, tls: Option<Identity>) {
    let listener = Watched::new(listener);
    for next in (0..shard.host.settings.shards).cycle() {
        shard
            .post(next, Mail::Connection(next_connection(&shard.host.timer, &listener).await, tls.clone()))
            .await;
    }
}

pub async fn next_connection(timer: &Timer, listener: &Watched<OwnedFd>) -> OwnedFd {
    loop {
        let _ = listener.ready_to_read().await;
        match rustix::net::accept_with(listener.get(), SocketFlags::CLOEXEC) {
            Ok(socket) => return socket,
            Err(Errno::AGAIN | Errno::CONNABORTED) => {}
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                timer.sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

pub async fn serve(shard: Rc<Shard>, socket: OwnedFd, tls: Option<Identity>) {
    let Ok(is_tcp) = tune(&socket) else { return };
    let mux = Mux::callee(shard.host.settings.token.clone().filter(|_| is_tcp));
    let drive = async |link: &_, stream: &_| lanes::drive(&shard, link, stream, on_call(shard.clone())).await;
    shard.connections.converse(&shard.host.timer, socket, tls, mux, drive).await;
}

pub fn on_call(shard: Rc<Shard>) -> impl Fn(Call, Body) {
    move |call, request| runtime::spawn(route::from_client(shard.clone(), call, request))
}

impl Home for Rc<Shard> {
    fn index(&self) -> u16 {
        self.index
    }

    fn shards(&self) -> u16 {
        self.host.settings.shards
    }

    fn timer(&self) -> &Timer {
        &self.host.timer
    }

    fn choose(&self, opening: &Frame<Body>, open_calls: usize) -> u16 {
        self.spread.lane_of(opening, || self.load().saturating_add(open_calls))
    }

    fn hand_over(&self, shard: u16, lane: Lane, hello: Arc<[u8]>) {
        let own = self.clone();
        runtime::spawn(async move { own.post(shard, Mail::Lane(lane, hello)).await });
    }
}

impl Connections {
    pub fn new(most: usize, whose: &'static str) -> Self {
        Self { most, whose, count: Cell::new(0), strangers: RefCell::default(), served: Cell::new(0) }
    }

    pub fn of_shard(shards: u16) -> Self {
        Self::new(MAX_CONNECTIONS.div_ceil(shards.into()), "each shard of the node")
    }

    pub fn count(&self) -> usize {
        self.count.get()
    }

    /// Serves one connection to its end. If there are too many, it takes the place of the oldest that has not greeted,
    /// or else is refused.
    pub async fn converse(
        &self,
        timer: &Timer,
        socket: OwnedFd,
        tls: Option<Identity>,
        mut mux: Mux,
        drive: impl AsyncFnOnce(&Link, &Stream<Watched<OwnedFd>>) -> Fault,
    ) {
        let Self { most, whose, count, strangers, served } = self;
        if count.get() >= *most {
            let reason = Fault::new(Code::Overloaded, format!("{whose} takes at most {most} connections"));
            let Some((_, oldest)) = strangers.borrow_mut().pop_first() else {
                mux.refuse(reason);
                let _ = socket::Socket::try_write(&Watched::new(socket), &mux.take_outgoing());
                return;
            };
            oldest.refuse(reason);
        }
        let (link, number) = (Link::new(mux), served.replace(served.get() + 1));
        strangers.borrow_mut().insert(number, link.clone());
        count.update(|count| count + 1);
        let greeting = async {
            let _ = link.established().await;
            strangers.borrow_mut().remove(&number);
        };
        future::zip(converse(timer, socket, tls, &link, drive), greeting).await;
        count.update(|count| count - 1);
    }
}

/// `drive` carries the link's bytes, as [`socket::drive`] does.
pub async fn converse(
    timer: &Timer,
    socket: OwnedFd,
    tls: Option<Identity>,
    link: &Link,
    drive: impl AsyncFnOnce(&Link, &Stream<Watched<OwnedFd>>) -> Fault,
) {
    let socket = Watched::new(socket);
    let calls = async {
        let stream = match tls {
            Some(identity) => Stream::accept(socket, &identity).await,
            None => Ok(Stream::plain(socket)),
        };
        match stream {
            Ok(stream) => drive(link, &stream).await,
            Err(fault) => fault,
        }
    };
    let silence = async {
        match timer.before(timer.now() + HANDSHAKE_TIMEOUT, link.established()).await {
            Some(Ok(_)) => future::pending().await,
            Some(Err(fault)) => fault,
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
