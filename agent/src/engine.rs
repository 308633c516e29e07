//! The link to the engine, which the agent outlives.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::mux::Mux;
use dsec_proto::{Code, Fault, Link, Result, socket};
use futures_lite::future;

use crate::socket::Socket;
use crate::{Agent, requests};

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
    /// The kernel names whoever calls `listen` to those who connect, and so an engine learns the agent's pid.
    pub fn new(bound: OwnedFd) -> Result<Self> {
        rustix::net::listen(&bound, BACKLOG).map_err(Fault::internal)?;
        Socket::new(bound).map(Self).map_err(Fault::internal)
    }

    async fn accept(&self) -> Socket {
        loop {
            match self.0.accept().await {
                Ok(engine) => return engine,
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }
}

/// Serves one engine after another, until there has been none for too long.
pub async fn serve(agent: Rc<Agent>, mut engine: Socket, listener: Listener) -> Fault {
    loop {
        let link = Link::new(Mux::callee(None));
        let calls = socket::drive(&link, &engine, |call, request| requests::take(&agent, call, request));
        let next = future::or(async { Err(calls.await) }, async { Ok(listener.accept().await) }).await;
        link.close(Fault::new(Code::Unavailable, LOST));
        drop((link, engine));
        engine = match next {
            Ok(next) => next,
            Err(reason) if agent.orphan_timeout.get().is_zero() => return reason,
            Err(reason) => match tokio::time::timeout(agent.orphan_timeout.get(), listener.accept()).await {
                Ok(next) => next,
                Err(_) => return reason,
            },
        };
    }
}

/// Whether this is how a call ends when its engine has gone.
pub fn is_lost(fault: &Fault) -> bool {
    fault.message == LOST
}
