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
mod jobs;
pub mod nursery;
mod owner;
mod pipe;
mod process;
mod program;
mod reaper;
mod requests;
mod session;
mod steps;
mod streams;
mod terminal;
mod user;

use std::cell::{Cell, OnceCell};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use dsec_linux::cgroup::Delegate;
use dsec_linux::process::SingleThreaded;
use dsec_proto::message::Setup;
use dsec_proto::{Fault, Result};
use futures_lite::future;
use tokio::task::LocalSet;

use crate::engine::Listener;
use crate::jobs::Jobs;
use crate::pipe::Pipe;
use crate::reaper::Reaper;
use crate::session::Sessions;
use crate::steps::Steps;

#[derive(Debug)]
struct Agent {
    alone: SingleThreaded,
    cgroups: Delegate,
    /// The input of commands that are given none.
    null: OwnedFd,
    reaper: Reaper,
    jobs: Jobs,
    steps: Steps,
    sessions: Sessions,
    defaults: OnceCell<Rc<Setup>>,
    /// Zero until the sandbox is set up, since no engine would adopt it.
    orphan_timeout: Cell<Duration>,
}

/// Serves engines until none comes back. `descriptors` lead to the first and to the launcher, and the third
/// is bound to the address at which later ones connect.
pub fn run(descriptors: Vec<OwnedFd>, alone: SingleThreaded) -> Result<()> {
    let [engine, launcher, bound] =
        descriptors.try_into().map_err(|_| Fault::internal("expected three descriptors"))?;
    rustix::thread::set_name(c"dsec-agent").map_err(Fault::internal)?;
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_io_events_per_tick(64).build();
    LocalSet::new().block_on(&runtime.map_err(Fault::internal)?, async {
        let (engine, reaper) = (Pipe::new(engine).map_err(Fault::internal)?, Reaper::new()?);
        let listener = Listener::new(bound)?;
        let (null, cgroups, for_sessions) =
            container::take_over_with_sessions(launcher).map_err(Fault::internal)?;
        let agent = Rc::new(Agent {
            alone,
            cgroups,
            null,
            reaper,
            jobs: Jobs::default(),
            steps: Steps::default(),
            sessions: Sessions::new(for_sessions),
            defaults: OnceCell::new(),
            orphan_timeout: Cell::default(),
        });
        future::or(async { Err(engine::serve(&agent, engine, listener).await) }, agent.reaper.run()).await
    })
}

impl Agent {
    fn defaults(&self) -> Rc<Setup> {
        self.defaults.get().cloned().unwrap_or_default()
    }
}

/// Where relative paths start.
fn workdir(defaults: &Setup) -> &Path {
    Path::new(defaults.workdir.as_deref().unwrap_or("/"))
}
