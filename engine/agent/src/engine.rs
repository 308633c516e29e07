//! The link to the engine, which the agent outlives.

use std::os::fd::OwnedFd;
use std::time::Duration;

use dsec_linux::machine::is_vsock_from_guest;
use dsec_proto::guest::{Body, Call, Link};
use dsec_proto::link::REATTACHMENT;
use dsec_proto::message::Done;
use dsec_proto::mux::Mux;
use dsec_proto::{Code, Fault, Result, socket};
use futures_lite::future;

use crate::outside;
use crate::socket::Socket;

/// The labels of its socket, and of the one at which engines connect.
pub const ADDRESS: &str = "address";
pub const CONNECTION: &str = "engine";

/// Engines that died before they were accepted wait here too.
const BACKLOG: i32 = 64;

/// The wait after a failure to accept, as for a lack of memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// No engine sends this, so it tells a lost link from a call that a live engine has failed.
const LOST: &str = "the agent has lost its engine";

/// Where later engines connect.
#[derive(Debug)]
pub struct Listener(Socket);

impl Listener {
    pub fn new(bound: OwnedFd) -> Result<Self> {
        listen(&bound).map_err(Fault::internal)?;
        Socket::new(bound).map(Self).map_err(Fault::internal)
    }

    pub async fn accept(&self) -> Socket {
        loop {
            match self.0.accept().await {
                Ok(engine) if is_vsock_from_guest(&engine).is_ok_and(|is| !is) => return engine,
                Ok(_) => {}
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }
}

/// The kernel names whoever last did this to those who connect, and so an engine learns the agent's pid.
pub fn listen(bound: &OwnedFd) -> std::io::Result<()> {
    Ok(rustix::net::listen(bound, BACKLOG)?)
}

/// Serves one engine after another, until there has been none for too long.
pub async fn serve(
    mut engine: Socket,
    listener: Listener,
    take: impl Fn(Call, Body),
    orphan_timeout: impl Fn() -> Duration,
) -> Fault {
    let mut link = Link::new(Mux::callee(None));
    outside::label(ADDRESS, &listener.0);
    loop {
        outside::label(CONNECTION, &engine);
        let calls = carry(&mut link, &engine, &take);
        let next = future::or(async { Err(calls.await) }, async { Ok(listener.accept().await) }).await;
        if !link.is_detached() {
            start_over(&mut link);
        }
        outside::forget(CONNECTION);
        drop(engine);
        engine = match next {
            Ok(next) => next,
            // A snapshot is being taken, and may be restored at any later time.
            Err(_) if link.is_detached() => listener.accept().await,
            Err(reason) if orphan_timeout().is_zero() => return reason,
            Err(reason) => match tokio::time::timeout(orphan_timeout(), listener.accept()).await {
                Ok(next) => next,
                Err(_) => return reason,
            },
        };
    }
}

/// Takes one connection's calls. It may take up a link that was detached, with the calls that were open then.
async fn carry(link: &mut Link, engine: &Socket, take: impl Fn(Call, Body)) -> Fault {
    if link.is_detached() {
        match socket::read_exactly(engine, REATTACHMENT.len()).await {
            Ok(start) if start == REATTACHMENT => link.reattach(),
            Ok(start) => drop(start_over(link).receive(&start)),
            Err(reason) => return reason,
        }
    }
    socket::drive(link, engine, |call, request| match request {
        Body::Detach(_) => {
            call.finish(Ok(Done {}));
            link.detach();
        }
        request => take(call, request),
    })
    .await
}

fn start_over(link: &mut Link) -> &Link {
    std::mem::replace(link, Link::new(Mux::callee(None))).close(Fault::new(Code::Unavailable, LOST));
    link
}

/// Whether this is how a call ends when its engine has gone.
pub fn is_lost(fault: &Fault) -> bool {
    fault.message == LOST
}
