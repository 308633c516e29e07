//! A shard's launcher, and the containers that it starts: for sandboxes, and for the fork servers of function calls.
//!
//! When a sandbox has been launched and no other waits, the launcher makes a spare, which the next launch completes.

mod container;
mod process;
mod users;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dsec_container::Containers;
use dsec_container::launcher::{Request, Spec};
use dsec_proto::{Code, Fault, Result};
use futures_lite::future;
use rustix::process::Pid;
use tokio::sync::{Mutex, Notify};
use tracing::warn;

pub use self::container::Container;
use self::container::Progress;
use self::process::{Process, failed};
pub use self::users::AgentUser;
use crate::disk::Disk;
use crate::runtime::{self, Watched};
use crate::timer::Timer;

/// A launch takes milliseconds. A launcher that takes this long is replaced.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(60);

/// A sandbox's first command mostly follows its create at once, and goes first.
const SPARE_DELAY: Duration = Duration::from_millis(4);
/// How long a spare is kept.
const SPARE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Launcher {
    containers: Arc<Containers>,
    timer: Timer,
    disk: Rc<Disk>,
    /// Launches wait at the lock, in order.
    state: Mutex<State>,
    /// One copy for each launch that is under way or waiting.
    launches: Rc<()>,
    wants_spare: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// Started by the first launch that finds none.
    process: Option<Process>,
    spare: Option<Spare>,
}

#[derive(Debug)]
struct Spare {
    container: Container,
    socket: UnixStream,
}

impl Launcher {
    pub fn new(containers: Arc<Containers>, timer: Timer, disk: Rc<Disk>) -> Rc<Self> {
        let (state, launches, wants_spare) = Default::default();
        let launcher = Rc::new(Self { containers, timer, disk, state, launches, wants_spare });
        runtime::spawn(launcher.clone().keep_spare());
        launcher
    }

    /// Shows whether this host can launch at all.
    pub async fn start(&self) -> Result<()> {
        self.state.lock().await.process = Some(Process::start(&self.containers).await?);
        Ok(())
    }

    pub fn is_idle(&self) -> bool {
        Rc::strong_count(&self.launches) == 1
    }

    /// Gives the socket to the agent at once, and the rest of the launch, which must be awaited for its pid.
    /// `others` are the containers that [`Request::Launch`] names for a service. While it waits for the launcher, it
    /// gives way to `unwanted`.
    pub async fn launch(
        &self,
        container: &Container,
        spec: Spec,
        others: &[OwnedFd],
        unwanted: impl Future<Output = &Fault>,
    ) -> Result<(Watched<UnixStream>, impl Future<Output = Result<Pid>>)> {
        let (launch, fits_spare) = (self.launches.clone(), spec.fits_spare() && others.is_empty());
        let mut state =
            future::or(async { Err(unwanted.await.clone()) }, async { Ok(self.state.lock().await) }).await?;
        let request = |user| Request::Launch { user, spec: spec.clone().into() };
        let completes = |process: &Process, Spare { container, socket }: &mut Spare| {
            let user = container.user().filter(|_| fits_spare && process.has_spare && !has_hung_up(socket));
            user.is_some_and(|user| process.ask(&request(user), &[]).is_ok())
        };
        let State { process, spare } = &mut *state;
        let socket = match spare.take_if(|spare| process.as_ref().is_some_and(|it| completes(it, spare))) {
            Some(spare) => {
                container.progress.swap(&spare.container.progress);
                container.user.swap(&spare.container.user);
                spare.socket
            }
            None => self.ask(process, container, request, others).await?,
        };
        let rest = async move {
            let outcome = self.hear_outcome(&mut state.process, container).await;
            drop(launch);
            if fits_spare {
                self.wants_spare.notify_one();
            }
            outcome
        };
        Ok((Watched::new(socket), rest))
    }

    /// A pidfd of its first process.
    pub fn open(&self, container: &Container) -> Option<OwnedFd> {
        container.open(&self.containers)
    }

    pub fn kill(&self, container: &Container) {
        container.kill(&self.containers);
    }

    pub async fn remove(&self, container: &Container, name: String) -> Result<()> {
        container.remove(self.containers.clone(), Some(name)).await
    }

    /// Asks for a new first process, and gives the socket to it.
    async fn ask(
        &self,
        process: &mut Option<Process>,
        container: &Container,
        request: impl Fn(u32) -> Request,
        others: &[OwnedFd],
    ) -> Result<UnixStream> {
        let (user, (ours, theirs)) = (AgentUser::take()?, UnixStream::pair().map_err(failed)?);
        let descriptors: Vec<_> =
            [theirs.as_fd()].into_iter().chain(others.iter().map(AsFd::as_fd)).collect();
        let ask = |process: &Process| process.ask(&request(user.id()), &descriptors);
        if let Some(Err(fault)) = process.as_ref().map(ask) {
            end(process, fault).await;
        }
        if process.is_none() {
            ask(process.insert(Process::start(&self.containers).await?))?;
        }
        container.progress.set(Progress::Asked);
        container.user.replace(Some(user));
        Ok(ours)
    }

    async fn hear_outcome(&self, process: &mut Option<Process>, container: &Container) -> Result<Pid> {
        let answer = process.as_ref().expect("it has been asked").answer();
        let answer = self.timer.before(self.timer.now() + LAUNCH_TIMEOUT, answer).await;
        let launched = match answer.unwrap_or_else(|| Err(failed("it did not answer"))) {
            Ok(launched) => launched,
            Err(fault) => return Err(end(process, fault).await),
        };
        launched.pid.and_then(Pid::from_raw).inspect(|pid| container.progress.set(Progress::Child(*pid)));
        let error = match (container.agent(), launched.error) {
            (Some(pid), None) => return Ok(pid),
            (_, error) => error.unwrap_or_default(),
        };
        warn!(error, "a launch failed");
        self.disk
            .check_now()
            .and(Err(Fault::new(Code::Unavailable, format!("the container did not start: {error}"))))
    }

    async fn keep_spare(self: Rc<Self>) {
        loop {
            self.wants_spare.notified().await;
            // A wish that comes meanwhile says that the last spare was used.
            while let Some(first) = self.make_spare().await {
                let has_died = async { first.ready_to_read().await.ok().and(None) };
                let is_wanted = async {
                    self.wants_spare.notified().await;
                    Some(())
                };
                let deadline = self.timer.now() + SPARE_TIMEOUT;
                if self.timer.before(deadline, future::or(is_wanted, has_died)).await.flatten().is_none() {
                    break;
                }
            }
            self.drop_spare().await;
        }
    }

    /// Gives a pidfd of the spare.
    async fn make_spare(&self) -> Option<Watched<OwnedFd>> {
        self.timer.sleep(SPARE_DELAY).await;
        let State { process, spare } = &mut *self.state.lock().await;
        if spare.is_none() && self.is_idle() {
            let container = Container::default();
            process.as_mut()?.has_spare = false;
            let socket = self.ask(process, &container, |user| Request::MakeSpare { user }, &[]).await.ok()?;
            self.hear_outcome(process, &spare.insert(Spare { container, socket }).container).await.ok()?;
            process.as_mut()?.has_spare = true;
        }
        self.open(&spare.as_ref()?.container).map(Watched::new)
    }

    async fn drop_spare(&self) {
        let mut state = self.state.lock().await;
        let Some(spare) = state.spare.take() else { return };
        state.process.iter().for_each(|process| _ = process.ask(&Request::DropSpare, &[]));
        drop(state);
        if let Err(fault) = spare.container.remove(self.containers.clone(), None).await {
            warn!(%fault, "cannot remove a spare container");
        }
    }
}

async fn end(process: &mut Option<Process>, cause: Fault) -> Fault {
    match process.take() {
        Some(process) => process.end(cause).await,
        None => cause,
    }
}

/// An agent says nothing until it is asked.
fn has_hung_up(socket: &UnixStream) -> bool {
    rustix::net::recv(socket, &mut [0], rustix::net::RecvFlags::DONTWAIT) != Err(rustix::io::Errno::AGAIN)
}
