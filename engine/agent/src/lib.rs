//! The first process of every sandbox: it runs commands and moves files for the engine.
//!
//! The agent itself never touches the sandbox's file tree. Each call forks a child that becomes the
//! user and does the work, so a FIFO, a hostile link or a slow layer holds up that call alone, and
//! can reach nothing that the user could not.

mod caller;
mod capture;
mod clock;
mod command;
mod connect;
mod container;
mod engine;
mod files;
pub mod guest;
mod heap;
mod image_shell;
mod jobs;
pub mod nursery;
mod owner;
mod pipe;
mod process;
mod program;
mod protection;
mod reaper;
mod refusals;
mod requests;
pub mod resident;
mod session;
mod socket;
mod steps;
mod streams;
mod terminal;
mod user;

use std::cell::{Cell, OnceCell, RefCell};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use dsec_linux::cgroup::{self, Delegate};
use dsec_linux::process::SingleThreaded;
use dsec_proto::message::Setup;
use dsec_proto::{Fault, Result};
use futures_lite::future;
use tokio::task::{LocalSet, spawn_local};

use crate::engine::Listener;
pub use crate::heap::Heap;
use crate::image_shell::ImageShell;
use crate::jobs::Jobs;
use crate::protection::Protected;
use crate::reaper::Reaper;
use crate::refusals::Refused;
use crate::session::Sessions;
use crate::socket::Socket;
use crate::steps::Steps;

#[derive(Debug)]
struct Agent {
    alone: SingleThreaded,
    cgroups: &'static Delegate,
    /// Found while the agent was idle, for the next command.
    spare_cgroup: RefCell<Option<cgroup::Command>>,
    /// The input of commands that are given none.
    null: OwnedFd,
    reaper: Reaper,
    refused: Refused,
    jobs: Jobs,
    steps: Steps,
    sessions: Sessions,
    defaults: OnceCell<Rc<Setup>>,
    protected: OnceCell<Protected>,
    image_shell: OnceCell<Option<ImageShell>>,
    /// Zero until the sandbox is set up, since no engine would adopt it.
    orphan_timeout: Cell<Duration>,
}

/// Serves engines until none comes back. `descriptors` lead to the first and to the launcher, and the third
/// is bound to the address at which later ones connect.
pub fn run(descriptors: Vec<OwnedFd>, alone: SingleThreaded) -> Result<()> {
    let [engine, launcher, bound] =
        descriptors.try_into().map_err(|_| Fault::internal("expected three descriptors"))?;
    block_on(async {
        let (engine, listener) = (Socket::new(engine).map_err(Fault::internal)?, Listener::new(bound)?);
        let agent = Agent::take_over(alone, launcher)?;
        let served = agent.clone();
        // As tasks, these take up what another has left them at once, and not after a look at every descriptor.
        let engines = spawn_local(async move {
            let take = |call, request| requests::take(&served, call, request);
            engine::serve(engine, listener, take, || served.orphan_timeout.get()).await
        });
        let deaths = spawn_local(async move { agent.reaper.run().await });
        future::or(async { engines.await.map(Err) }, deaths).await.map_err(Fault::internal)?
    })
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    rustix::thread::set_name(c"dsec-agent").map_err(Fault::internal)?;
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_io_events_per_tick(64).build();
    LocalSet::new().block_on(&runtime.map_err(Fault::internal)?, work)
}

impl Agent {
    /// Waits for the launcher, and enters the sandbox's root.
    fn take_over(alone: SingleThreaded, launcher: OwnedFd) -> Result<Rc<Self>> {
        let (reaper, refused) = (Reaper::new()?, Refused::default());
        refused.filter_system_calls()?;
        let parts = container::take_over_with_sessions(launcher).map_err(Fault::internal)?;
        Ok(Self::new(alone, reaper, refused, parts))
    }

    fn new(alone: SingleThreaded, reaper: Reaper, refused: Refused, parts: container::Parts) -> Rc<Self> {
        let (null, cgroups, for_sessions) = parts;
        Rc::new(Self {
            alone,
            cgroups,
            spare_cgroup: RefCell::default(),
            null,
            reaper,
            refused,
            jobs: Jobs::default(),
            steps: Steps::default(),
            sessions: Sessions::new(for_sessions),
            defaults: OnceCell::new(),
            protected: OnceCell::new(),
            image_shell: OnceCell::new(),
            orphan_timeout: Cell::default(),
        })
    }

    fn defaults(&self) -> Rc<Setup> {
        self.defaults.get().cloned().unwrap_or_default()
    }

    /// Found for the first call that could change it, so that a create does not pay for it.
    fn image_shell(&self) -> Result<Option<&ImageShell>> {
        match self.image_shell.get() {
            Some(shell) => Ok(shell.as_ref()),
            None => ImageShell::find().map(|shell| self.image_shell.get_or_init(|| shell).as_ref()),
        }
    }

    /// Uses the time between an answer and the next command.
    async fn prepare(&self) {
        tokio::task::yield_now().await;
        self.spare_cgroup.replace_with(|spare| spare.take().or_else(|| self.cgroups.acquire().ok()));
    }
}

/// Where relative paths start.
fn workdir(defaults: &Setup) -> &Path {
    Path::new(defaults.workdir.as_deref().unwrap_or("/"))
}
