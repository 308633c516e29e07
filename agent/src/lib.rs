//! The first process of every sandbox: it runs commands and moves files for the engine.
//!
//! The agent itself never touches the sandbox's file tree. Each call forks a child that becomes the
//! user and does the work, so a FIFO, a hostile link or a slow layer holds up that call alone, and
//! can reach nothing that the user could not.

mod capture;
mod command;
mod connect;
mod container;
mod files;
mod jobs;
pub mod nursery;
mod owner;
mod pipe;
mod process;
mod program;
mod reaper;
mod session;
mod streams;
mod terminal;
mod user;

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;

use dsec_linux::cgroup::Delegate;
use dsec_linux::process::SingleThreaded;
use dsec_proto::message::{Done, Setup};
use dsec_proto::mux::Mux;
use dsec_proto::{Body, Call, Fault, Link, Result, socket};
use futures_lite::future;
use tokio::task::{LocalSet, spawn_local};

use crate::jobs::Jobs;
use crate::pipe::Pipe;
use crate::reaper::Reaper;
use crate::session::Sessions;

#[derive(Debug)]
struct Agent {
    alone: SingleThreaded,
    cgroups: Delegate,
    /// The input of commands that are given none.
    null: OwnedFd,
    reaper: Reaper,
    jobs: Jobs,
    sessions: Sessions,
    defaults: RefCell<Rc<Setup>>,
}

/// Serves the engine until it hangs up. `descriptors` lead to the engine and to the launcher.
pub fn run(descriptors: Vec<OwnedFd>, alone: SingleThreaded) -> Result<()> {
    let [engine, launcher, _listener] =
        descriptors.try_into().map_err(|_| Fault::internal("expected three descriptors"))?;
    rustix::thread::set_name(c"dsec-agent").map_err(Fault::internal)?;
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_io_events_per_tick(64).build();
    LocalSet::new().block_on(&runtime.map_err(Fault::internal)?, async {
        let (engine, reaper) = (Pipe::new(engine).map_err(Fault::internal)?, Reaper::new()?);
        let (null, cgroups, for_sessions) =
            container::take_over_with_sessions(launcher).map_err(Fault::internal)?;
        let agent = Rc::new(Agent {
            alone,
            cgroups,
            null,
            reaper,
            jobs: Jobs::default(),
            sessions: Sessions::new(for_sessions),
            defaults: RefCell::default(),
        });
        let link = Link::new(Mux::callee(None));
        let calls = socket::drive(&link, &engine, |call, request| {
            drop(spawn_local(answer(agent.clone(), call, request)))
        });
        future::or(async { Err(calls.await) }, agent.reaper.run()).await
    })
}

async fn answer(agent: Rc<Agent>, call: Call, request: Body) {
    // These see to their own cancellation. The box keeps their state out of every other call's.
    match &request {
        Body::Exec(exec) if let Some(number) = exec.session => {
            let outcome = Box::pin(session::run(&agent, &call, number, exec)).await;
            return call.finish(outcome);
        }
        Body::CloseSession(request) => {
            session::close(&agent, request.session).await;
            return call.finish(Ok(Done {}));
        }
        _ => {}
    }
    let is_setup = matches!(request, Body::Setup(_));
    let work = async {
        match request {
            Body::Exec(exec) => return Ok(command::run(&agent, &call, &exec).await?.into()),
            Body::Signal(signal) => agent.jobs.signal(&signal)?,
            Body::Resize(resize) => agent.jobs.resize(&resize)?,
            Body::OpenSession(request) => return Ok(session::open(&agent, *request).await?.into()),
            Body::Connect(request) => connect::relay(&call, request.port).await?,
            Body::Setup(setup) => {
                agent.defaults.replace(Rc::new(*setup));
                files::prepare_workdir(&agent, &call).await?;
            }
            Body::ReadFile(request) => files::read(&agent, &call, &request).await?,
            Body::WriteFile(request) => files::write(&agent, &call, &request).await?,
            Body::Download(request) => files::download(&agent, &call, &request).await?,
            Body::Upload(request) => files::upload(&agent, &call, &request).await?,
            other => return Err(other.unexpected()),
        }
        Ok(Body::from(Done {}))
    };
    let outcome = call.unless_failed(work).await;
    call.finish(outcome);
    if is_setup {
        // Once the answer is out, there is time to spare until the first command comes.
        tokio::task::yield_now().await;
        let _ = agent.cgroups.acquire().map(|cgroup| agent.cgroups.release(&cgroup, false));
    }
}

impl Agent {
    fn defaults(&self) -> Rc<Setup> {
        self.defaults.borrow().clone()
    }
}

/// Where relative paths start.
fn workdir(defaults: &Setup) -> &Path {
    Path::new(defaults.workdir.as_deref().unwrap_or("/"))
}
