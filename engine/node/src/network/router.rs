//! A shard's connections to the router. The supervisor holds the socket, and starts a router when someone connects.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::io::ErrorKind;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dsec_network::addresses::Slot;
use dsec_network::control::{Connection, Reply, Request};
use dsec_proto::{Code, Fault, Result};
use rustix::event::{PollFd, PollFlags};
use tokio::sync::{Mutex, Notify};
use tracing::{error, warn};

use crate::config::Settings;
use crate::interface::ROUTER;
use crate::runtime::{self, Watched, offload};
use crate::timer::Timer;

pub const DIED: &str = "the node's router died";

/// A request takes milliseconds. A router that takes this long is replaced.
const TIMEOUT: Duration = Duration::from_secs(60);
/// No client is served meanwhile.
const SWEEP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct RouterProcess {
    pub socket: PathBuf,
    /// It blocks.
    pub kill: Arc<dyn Fn() -> dsec_linux::Result<()> + Send + Sync>,
    /// None had died since this time when the engine started.
    pub last_ended: Option<SystemTime>,
}

#[derive(Debug)]
pub struct Router {
    pub(super) process: RouterProcess,
    timer: Timer,
    current: RefCell<Option<Rc<Session>>>,
    /// Held while a session is opened. It has the last failure, which all who waited for it share.
    opening: Mutex<Option<Fault>>,
    attempts: Cell<u64>,
    /// A router has died, and its links with it.
    pub died: Notify,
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
    pub fn new(process: RouterProcess, timer: Timer) -> Rc<Self> {
        let (current, opening) = (RefCell::default(), Mutex::default());
        Rc::new(Self { process, timer, current, opening, attempts: Cell::new(0), died: Notify::new() })
    }

    pub(super) fn current(&self) -> Option<Rc<Session>> {
        self.current.borrow().clone()
    }

    pub(super) fn is_in(&self, session: u64) -> bool {
        self.current.borrow().as_ref().is_some_and(|current| current.number == session)
    }

    pub(super) async fn session(self: &Rc<Self>) -> Result<Rc<Session>> {
        let attempts = self.attempts.get();
        let mut failure = self.opening.lock().await;
        if let Some(session) = self.current() {
            return Ok(session);
        }
        if let Some(fault) = failure.as_ref().filter(|_| self.attempts.get() > attempts) {
            return Err(fault.clone());
        }
        let opened = self.open().await;
        self.attempts.update(|count| count + 1);
        *failure = opened.as_ref().err().cloned();
        opened
    }

    /// It must be awaited to its end.
    pub(super) async fn ask(
        &self,
        session: &Session,
        request: &Request,
        file: Option<BorrowedFd<'_>>,
    ) -> Result<Reply> {
        let line =
            if matches!(request, Request::TakeReport { .. }) { &session.reports } else { &session.changes };
        let connection = line.lock().await;
        if !self.is_in(session.number) {
            return Err(died());
        }
        let answer = self.exchange(&connection, request, file).await;
        answer.map(|(reply, _)| reply).inspect_err(|_| self.end(session.number))
    }

    async fn open(self: &Rc<Self>) -> Result<Rc<Session>> {
        let connect = || {
            let connection = Connection::open(&self.process.socket).map(Watched::new);
            connection
                .map_err(|error| Fault::new(Code::Unavailable, format!("cannot reach the router: {error}")))
        };
        // It is answered before the others are made, so it ends no later than they do.
        let first = connect()?;
        let hub = match self.exchange(&first, &Request::Greet, None).await? {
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

        let router = self.clone();
        runtime::spawn(async move {
            let _ = first.ready_to_read().await;
            router.end(number);
            router.died.notify_one();
        });
        Ok(session)
    }

    fn end(&self, session: u64) {
        self.current.borrow_mut().take_if(|current| current.number == session);
    }

    async fn exchange(
        &self,
        connection: &Watched<Connection>,
        request: &Request,
        file: Option<BorrowedFd<'_>>,
    ) -> Result<(Reply, Option<OwnedFd>)> {
        let exchange = async {
            connection.get().send(request, file)?;
            connection.ready_to_read().await?;
            connection.get().receive()
        };
        match self.timer.before(self.timer.now() + TIMEOUT, exchange).await {
            Some(answer) => {
                answer.map_err(|error| Fault::new(Code::Unavailable, format!("{DIED} ({error})")))
            }
            None => {
                error!("the router did not answer; killing it");
                let kill = self.process.kill.clone();
                offload(move || kill()).await.map_err(Fault::internal)?;
                Err(Fault::new(Code::Unavailable, "the node's router did not answer"))
            }
        }
    }
}

impl RouterProcess {
    pub fn of(settings: &Arc<Settings>) -> Self {
        let (socket, last_ended, settings) =
            (settings.containers.router_socket(), settings.router_ended, settings.clone());
        Self { socket, kill: Arc::new(move || settings.containers.cgroups().kill_role(ROUTER)), last_ended }
    }

    /// Has a router that outlived the last engine drop all links but these. It blocks, and comes before any shard.
    pub fn sweep(&self, kept: impl Iterator<Item = Slot>) {
        let retain = || {
            let connection = Connection::open(&self.socket)?;
            connection.send(&Request::Retain { slots: kept.collect() }, None)?;
            let timeout = SWEEP_TIMEOUT.try_into().ok();
            match rustix::event::poll(&mut [PollFd::new(&connection, PollFlags::IN)], timeout.as_ref())? {
                0 => Err(ErrorKind::TimedOut.into()),
                _ => connection.receive(),
            }
        };
        // If it were to get round to the request later, it would drop new links too.
        if let Err(error) = retain() {
            warn!(%error, "cannot sweep the router; killing it");
            let _ = (self.kill)();
        }
    }
}

impl fmt::Debug for RouterProcess {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.fmt(formatter)
    }
}

pub fn died() -> Fault {
    Fault::new(Code::Unavailable, DIED)
}

pub fn unexpected(reply: Reply) -> Fault {
    match reply {
        Reply::Failed(why) => Fault::new(Code::Unavailable, format!("the node's router failed: {why}")),
        other => Fault::internal(format_args!("the router answered {other:?}")),
    }
}
