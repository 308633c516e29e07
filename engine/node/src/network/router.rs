//! A shard's connections to the router. The keeper holds the socket, and starts a router when someone knocks.

use std::cell::{Cell, RefCell};
use std::io::ErrorKind;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use dsec_network::control::{Connection, Reply, Request};
use dsec_proto::{Code, Fault, Result};
use rustix::event::{PollFd, PollFlags};
use tokio::sync::Mutex;
use tracing::{error, warn};

use super::Network;
use crate::keeper::router::ROLE;
use crate::node::Settings;
use crate::runtime::{self, Watched, offload};
use crate::shard::Shard;

pub const DIED: &str = "the node's router died";

/// A request takes milliseconds. A router that takes this long is replaced.
const PATIENCE: Duration = Duration::from_secs(60);
/// No client is served meanwhile.
const SWEEP_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Router {
    current: RefCell<Option<Rc<Session>>>,
    /// Held while a session is opened. It has the last failure, which all who waited for it share.
    opening: Mutex<Option<Fault>>,
    attempts: Cell<u64>,
}

/// It lasts no longer than one router does.
#[derive(Debug)]
pub struct Session {
    pub number: u64,
    pub hub: OwnedFd,
    changes: Mutex<Watched<Connection>>,
    /// Apart, so that no command's result waits behind a burst of creates.
    reports: Mutex<Watched<Connection>>,
}

impl Router {
    pub(super) fn current(&self) -> Option<Rc<Session>> {
        self.current.borrow().clone()
    }

    pub(super) fn is_in(&self, session: u64) -> bool {
        self.current.borrow().as_ref().is_some_and(|current| current.number == session)
    }

    pub(super) async fn session(&self, shard: &Rc<Shard>) -> Result<Rc<Session>> {
        let attempts = self.attempts.get();
        let mut failure = self.opening.lock().await;
        if let Some(session) = self.current() {
            return Ok(session);
        }
        if let Some(fault) = failure.as_ref().filter(|_| self.attempts.get() > attempts) {
            return Err(fault.clone());
        }
        let opened = self.open(shard).await;
        self.attempts.update(|count| count + 1);
        *failure = opened.as_ref().err().cloned();
        opened
    }

    async fn open(&self, shard: &Rc<Shard>) -> Result<Rc<Session>> {
        let connect = || {
            let connection = Connection::open(&shard.settings.site.router_socket()).map(Watched::new);
            connection
                .map_err(|error| Fault::new(Code::Unavailable, format!("cannot reach the router: {error}")))
        };
        // It is answered before the others are made, so it ends no later than they do.
        let lifeline = connect()?;
        let hub = match exchange(shard, &lifeline, &Request::Greet, None).await? {
            (Reply::Done, Some(hub)) => hub,
            (Reply::Failed(why), _) => {
                let message = format!("this node cannot give sandboxes a network: {why}");
                return Err(Fault::new(Code::Unsupported, message));
            }
            (other, _) => return Err(unexpected(other)),
        };
        let number = self.attempts.get();
        let session =
            Rc::new(Session { number, hub, changes: connect()?.into(), reports: connect()?.into() });
        self.current.replace(Some(session.clone()));

        let shard = shard.clone();
        runtime::spawn(async move {
            let _ = lifeline.ready_to_read().await;
            shard.router.end(number);
            shard.sandboxes.all().iter().for_each(|sandbox| super::mend(&shard, sandbox));
        });
        Ok(session)
    }

    fn end(&self, session: u64) {
        self.current.borrow_mut().take_if(|current| current.number == session);
    }
}

impl Session {
    /// It must be awaited to its end.
    pub async fn ask(
        &self,
        shard: &Shard,
        request: &Request,
        entrance: Option<BorrowedFd<'_>>,
    ) -> Result<Reply> {
        let line = if matches!(request, Request::TakeReport { .. }) { &self.reports } else { &self.changes };
        let connection = line.lock().await;
        if !shard.router.is_in(self.number) {
            return Err(Fault::new(Code::Unavailable, DIED));
        }
        exchange(shard, &connection, request, entrance)
            .await
            .map(|(reply, _)| reply)
            .inspect_err(|_| shard.router.end(self.number))
    }
}

async fn exchange(
    shard: &Shard,
    connection: &Watched<Connection>,
    request: &Request,
    entrance: Option<BorrowedFd<'_>>,
) -> Result<(Reply, Option<OwnedFd>)> {
    let exchange = async {
        connection.get().send(request, entrance)?;
        connection.ready_to_read().await?;
        connection.get().receive()
    };
    match shard.timer.before(shard.timer.now() + PATIENCE, exchange).await {
        Some(answer) => answer.map_err(|error| Fault::new(Code::Unavailable, format!("{DIED} ({error})"))),
        None => {
            error!("the router did not answer; killing it");
            let settings = shard.settings.clone();
            offload(move || settings.site.cgroups().kill_role(ROLE)).await.map_err(Fault::internal)?;
            Err(Fault::new(Code::Unavailable, "the node's router did not answer"))
        }
    }
}

pub fn unexpected(reply: Reply) -> Fault {
    match reply {
        Reply::Failed(why) => Fault::new(Code::Unavailable, format!("the node's router failed: {why}")),
        other => Fault::internal(format_args!("the router answered {other:?}")),
    }
}

/// Has a router that outlived the last engine drop all links but these. It blocks, and comes before any shard.
pub fn sweep<'a>(settings: &Settings, kept: impl Iterator<Item = &'a Network>) {
    if !settings.has_router {
        return;
    }
    let slots = kept.filter_map(|network| network.slot()).collect();
    let retain = || {
        let connection = Connection::open(&settings.site.router_socket())?;
        connection.send(&Request::Retain { slots }, None)?;
        let patience = SWEEP_PATIENCE.try_into().ok();
        match rustix::event::poll(&mut [PollFd::new(&connection, PollFlags::IN)], patience.as_ref())? {
            0 => Err(ErrorKind::TimedOut.into()),
            _ => connection.receive(),
        }
    };
    // If it were to get round to the request later, it would drop new links too.
    if let Err(error) = retain() {
        warn!(%error, "cannot sweep the router; killing it");
        let _ = settings.site.cgroups().kill_role(ROLE);
    }
}
