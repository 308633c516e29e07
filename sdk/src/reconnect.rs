//! The way to a node, which outlasts any one connection.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dsec_proto::{Body, Call, Code, Endpoint, Fault, Link};
use tokio::time::{sleep, timeout};

use crate::transport::{self, Connection, Timeouts};
use crate::{Client, Error, Result};

/// The node waits only a second for the repeat of a command that has no key, so the first tries come quickly.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// A call that has lost this many connections may be what breaks them.
const MAX_LOSSES: u32 = 100;

pub struct Node {
    /// The next to try comes first.
    endpoints: Mutex<Vec<Endpoint>>,
    token: Option<String>,
    current: Mutex<Connection>,
    /// Held by the one call that reconnects for all.
    dialing: tokio::sync::Mutex<()>,
    /// Why the last try failed, for the calls that only waited.
    last_failure: Mutex<Option<Fault>>,
}

impl Node {
    pub async fn connect(mut endpoints: Vec<Endpoint>, token: Option<&str>) -> Result<Arc<Self>> {
        // So that clients spread over the gateways.
        let first = getrandom::u32().map_err(Fault::internal)? as usize % endpoints.len();
        endpoints.rotate_left(first);
        let endpoints = Mutex::new(endpoints);
        let first = match open_any(&endpoints, token).await {
            // If an engine dies in the greeting, the next one takes a second try.
            Err(error) if error.fault.is_loss() => open_any(&endpoints, token).await,
            opened => opened,
        };
        Ok(Arc::new(Self {
            current: Mutex::new(first?),
            endpoints,
            token: token.map(str::to_owned),
            dialing: tokio::sync::Mutex::default(),
            last_failure: Mutex::default(),
        }))
    }

    /// A link that is not known to be lost. With no time to wait, there is one try for a new one.
    async fn link(&self, wait: Duration) -> Result<Link> {
        if let Some(link) = lock(&self.current).live_link() {
            return Ok(link);
        }
        let keeps_trying = !wait.is_zero();
        let wait = if keeps_trying { wait } else { transport::CONNECT_TIMEOUT };
        timeout(wait, self.reconnect(keeps_trying)).await.unwrap_or_else(|_| {
            let cause = lock(&self.last_failure).as_ref().map_or("no answer".into(), Fault::to_string);
            let message = format!("the connection was lost, and none was made within {wait:?}: {cause}");
            Err(Fault::new(Code::Unavailable, message).into())
        })
    }

    async fn reconnect(&self, keeps_trying: bool) -> Result<Link> {
        let _dialing = self.dialing.lock().await;
        let mut pause = FIRST_PAUSE;
        loop {
            if let Some(link) = lock(&self.current).live_link() {
                return Ok(link);
            }
            match open_any(&self.endpoints, self.token.as_deref()).await {
                Ok(connection) => {
                    let link = connection.link.clone();
                    (*lock(&self.current), *lock(&self.last_failure)) = (connection, None);
                    return Ok(link);
                }
                Err(error) if keeps_trying && error.is_retryable() => {
                    *lock(&self.last_failure) = Some(error.fault);
                }
                Err(error) => return Err(error),
            }
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}

/// Tries each once. The one that answers goes last, since the next dial will be for having lost it.
async fn open_any(endpoints: &Mutex<Vec<Endpoint>>, token: Option<&str>) -> Result<Connection> {
    let (order, mut failures) = (lock(endpoints).clone(), Vec::new());
    for endpoint in &order {
        lock(endpoints).rotate_left(1);
        match Connection::open(endpoint, token, Timeouts::among(&order)).await {
            Ok(connection) => return Ok(connection),
            Err(error) => failures.push(error),
        }
    }
    // A refusal says more than a silence.
    Err(failures.into_iter().min_by_key(Error::is_retryable).expect("there is always an endpoint"))
}

/// Leaves out the token.
impl std::fmt::Debug for Node {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Node").field("endpoints", &self.endpoints).finish_non_exhaustive()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The connections that one piece of work has lost.
#[derive(Debug, Default)]
pub struct Losses(u32);

impl Losses {
    pub fn any(&self) -> bool {
        self.0 > 0
    }

    /// Counts `error` if it calls for a repeat, and otherwise gives it back.
    pub fn count(&mut self, client: &Client, error: Error) -> Result<()> {
        self.0 += 1;
        let repeats = error.fault.is_loss() && !client.reconnect_timeout.is_zero();
        if repeats && self.0 < MAX_LOSSES { Ok(()) } else { Err(error) }
    }
}

/// The calls of the wire protocol, for the `dsec` command and the front ends. They are no part of this crate's interface.
#[doc(hidden)]
impl Client {
    pub async fn link(&self) -> Result<Link> {
        self.node.link(self.reconnect_timeout).await
    }

    /// Does work that is safe to repeat, and repeats it if its connection is lost. It is told whether it is a repeat.
    pub async fn retry<T, F>(&self, mut work: impl FnMut(Link, bool) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut losses = Losses::default();
        loop {
            match work(self.link().await?, losses.any()).await {
                Err(error) => losses.count(self, error)?,
                done => return done,
            }
        }
    }

    /// Makes a call that has a single answer, and is safe to repeat.
    pub async fn ask<T: TryFrom<Body, Error = Fault>>(&self, request: impl Into<Body>) -> Result<T> {
        let request = &request.into();
        self.retry(|link, _| async move { Ok(link.ask(request.clone()).await?) }).await
    }

    /// Asks for something to be removed. That it is `gone` is no error in a repeat, as the first try may have done it.
    pub(crate) async fn remove(&self, request: impl Into<Body>, gone: Code) -> Result<()> {
        let request = &request.into();
        self.retry(|link, is_repeat| async move {
            match link.ask::<dsec_proto::message::Done>(request.clone()).await {
                Err(fault) if !(is_repeat && fault.code == gone) => Err(fault.into()),
                _ => Ok(()),
            }
        })
        .await
    }

    /// Makes a call that is answered with a series, and is safe to repeat.
    pub async fn collect<W: TryFrom<Body, Error = Fault>, T>(
        &self,
        request: impl Into<Body>,
        convert: fn(W) -> T,
    ) -> Result<Vec<T>> {
        let request = &request.into();
        self.retry(|link, _| async move {
            let (call, mut items) = (link.call(request.clone()).await?, Vec::new());
            while let Some(item) = call.next_item().await? {
                items.push(convert(item));
            }
            Ok(items)
        })
        .await
    }

    /// Opens a call, which is sent at most once.
    pub async fn call(&self, request: impl Into<Body>) -> Result<Call> {
        let request = &request.into();
        self.retry(|link, _| async move { Ok(link.call(request.clone()).await?) }).await
    }
}

/// What lets the node tell a repeat from a new request, where the user gave no key.
pub fn random_key() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(Fault::internal)?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}
