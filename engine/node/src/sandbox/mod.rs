//! A shard's sandboxes. The [state machine](dsec_sched::sandbox) makes every decision about them, and this is its
//! driver.
//!
//! | Module | Does |
//! |---|---|
//! | `create`, `exec`, `streamed`, `calls`, `jobs`, `main_process`, `pause`, `switch`, `trajectory`, `search`, `changes`, `checkpoint`, `restore`, `migration` | Turn clients' calls into its requests, and its replies into answers |
//! | `effects`, `plan`, `launch`, `fork`, `startup`, `run` | Carry out its effects on a [backend](crate::backend), and report back |
//! | `clock`, `members`, `taint`, `verdict` | Keep a result free of the platform's faults |

mod calls;
mod changes;
mod checkpoint;
mod clock;
mod counters;
mod create;
mod effects;
mod exec;
mod fork;
mod handle;
mod interaction;
mod jobs;
mod launch;
mod main_process;
mod marks;
mod members;
mod migration;
mod pause;
mod plan;
mod restore;
mod run;
mod search;
mod startup;
mod streamed;
mod switch;
mod taint;
mod trajectory;
mod verdict;

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use dsec_journal::{Folder, Recovered};
use dsec_proto::message::{self, Pair};
use dsec_proto::sheet::Sheet;
use dsec_proto::{Body, Call, Code, Fault, Result, SandboxId};
use dsec_sched::sandbox::RequestId;
use dsec_sched::spec::Defaults;
use rustc_hash::FxHashMap;
use tokio::sync::{Semaphore, mpsc};

use self::counters::Counters;
use self::launch::Slot;
use self::plan::Plan;
use crate::admission::Permits;
use crate::backend::Backend;
use crate::checkpoints::Checkpoints;
use crate::config::network;
use crate::disk::Disk;
use crate::journal::{Uses, Writer};
use crate::network::Router;
use crate::runtime;
use crate::state::State;
use crate::timer::Timer;

pub use self::effects::Survivor;
pub use self::handle::Sandbox;
pub use self::taint::FailingRead;

/// On each shard. Further ones wait.
const MAX_PACKS: usize = 4;
const MAX_FORK_SNAPSHOTS: usize = 8;
const MAX_RECLAIMS: usize = 2;

const STATES: [&str; 6] = ["starting", "running", "paused", "halted", "moving", "stopping"];

/// What the driver needs of its node.
#[derive(Debug)]
pub struct Environment {
    pub node_id: u32,
    pub shard: u16,
    pub defaults: Defaults,
    pub scratch_bytes: u64,
    pub network: network::Config,
    pub journal_uses: Uses,
    /// Whose FUSE server the lazy layers are mounted on.
    pub cache_id: u64,
    /// When the last engine was found to have ended, if this supervisor had one.
    pub engine_ended: Option<SystemTime>,
    pub backends: Vec<(message::Backend, Rc<dyn Backend>)>,
    pub checkpoints: Option<Checkpoints>,
    pub permits: Permits,
    pub router: Rc<Router>,
    pub disk: Rc<Disk>,
    /// Takes the listening socket of each worker.
    pub workers: mpsc::UnboundedSender<(OwnedFd, Rc<Sandbox>)>,
}

#[derive(Debug)]
pub struct Sandboxes {
    pub state: State,
    env: Environment,
    writer: Writer,
    /// From its launch or adoption until its removal.
    live: RefCell<FxHashMap<SandboxId, Rc<Sandbox>>>,
    /// The permit of each, from its place in the queue on.
    slots: RefCell<FxHashMap<SandboxId, Slot>>,
    plans: RefCell<FxHashMap<RequestId, Rc<Plan>>>,
    /// From the request to its effect.
    rollbacks: RefCell<FxHashMap<SandboxId, Plan>>,
    packs: Semaphore,
    fork_snapshots: Semaphore,
    reclaims: Semaphore,
    counters: Counters,
}

impl Sandboxes {
    /// Each sandbox that is alive in the journal must be given to [`Self::adopt`] before any call.
    pub fn start(env: Environment, timer: Timer, folder: Folder, journal: Recovered) -> Rc<Self> {
        let state = State::new(journal.index, timer);
        let sandboxes = Rc::new(Self {
            writer: Writer::new(folder, env.shard, journal.log, state.clone(), env.journal_uses.clone()),
            state,
            env,
            live: RefCell::default(),
            slots: RefCell::default(),
            plans: RefCell::default(),
            rollbacks: RefCell::default(),
            packs: Semaphore::new(MAX_PACKS),
            fork_snapshots: Semaphore::new(MAX_FORK_SNAPSHOTS),
            reclaims: Semaphore::new(MAX_RECLAIMS),
            counters: Counters::default(),
        });
        runtime::spawn(sandboxes.state.clone().run_alarms());
        sandboxes.spawn(async |all| all.state.run_effects(|effect| all.execute(effect)).await);
        sandboxes.spawn(async |all| all.writer.run().await);
        sandboxes.spawn(async |all| all.mend_links().await);
        sandboxes
    }

    /// Answers a request that concerns this shard's sandboxes alone. Boxes keep the state of rare calls out of every
    /// command's.
    pub async fn answer(self: &Rc<Self>, call: &Call, request: Body) -> Result<Body> {
        self.authorize(call, &request)?;
        Ok(match request {
            Body::Exec(request) => self.exec(call, *request).await?.into(),
            Body::Create(request) if request.checkpoint.is_some() => {
                Box::pin(self.restore(call, *request)).await?.into()
            }
            Body::Rollback(request) => Box::pin(self.rollback(call, *request)).await?.into(),
            Body::TakeCheckpoint(_)
            | Body::FindCheckpoint(_)
            | Body::RemoveCheckpoint(_)
            | Body::ListCheckpoints(_) => Box::pin(self.answer_on_checkpoints(call, request)).await?,
            Body::Hold(request) => Box::pin(self.hold(call, request.sandbox.parse()?)).await?.into(),
            Body::MoveOut(request) => Box::pin(self.move_out(call, *request)).await?.into(),
            Body::MoveIn(request) => Box::pin(self.move_in(call, *request)).await?.into(),
            Body::Create(request) => Box::pin(self.create(call, *request)).await?.into(),
            Body::Fork(request) => Box::pin(self.fork(call, *request)).await?.into(),
            Body::Inspect(request) => self.inspect(call, &request.sandbox).await?.into(),
            Body::AwaitMain(_) | Body::StopMain(_) | Body::ReadLogs(_) => {
                Box::pin(self.call_main(call, request)).await?
            }
            Body::List(request) => self.list(call, &request.labels).await?.into(),
            Body::Stop(request) => self.stop(request.sandbox.parse()).await?.into(),
            Body::StopMatching(request) => self
                .stop(self.matching(call, &request.labels).iter().map(|sandbox| sandbox.id()))
                .await?
                .into(),
            Body::Pause(_) | Body::PauseMatching(_) | Body::Resume(_) => {
                Box::pin(call.unless_failed(self.pause_or_resume(call, request))).await?
            }
            Body::SetNetworkRules(request) => Box::pin(self.set_rules(*request)).await?.into(),
            Body::Annotate(request) => Box::pin(self.annotate(*request)).await?.into(),
            Body::SetDeadline(request) => Box::pin(self.set_deadline(*request)).await?.into(),
            Body::StartJob(request) => Box::pin(self.start_job(call, *request)).await?.into(),
            Body::FollowJob(request) => Box::pin(self.follow_job(call, *request)).await?.into(),
            Body::Unplug(request) => Box::pin(self.unplug(*request)).await?.into(),
            Body::ReadTrajectory(request) => Box::pin(self.trajectory(call, *request)).await?.into(),
            Body::ReadMarks(request) => Box::pin(self.marks(call, request.sandbox.parse()?)).await?.into(),
            Body::StopWithCaller(request) => {
                Box::pin(self.stop_with_caller(call, &request.sandbox)).await?.into()
            }
            Body::Summarize(request) => self.summarize(request.sandbox.parse()?)?.into(),
            Body::ListChanges(request) => {
                Box::pin(self.changes(call, request.sandbox.parse()?)).await?.into()
            }
            Body::PackDiff(request) => Box::pin(self.pack(call, *request)).await?.into(),
            request => Box::pin(self.forward(call, request)).await?,
        })
    }

    pub fn authorize(&self, call: &Call, request: &Body) -> Result<()> {
        match (&call.project, request.sandbox()) {
            (Some(project), Some(id)) => self.check_access(project, id.parse()?),
            _ => Ok(()),
        }
    }

    fn backend(&self, id: message::Backend) -> Result<Rc<dyn Backend>> {
        let found =
            self.env.backends.iter().find(|(other, _)| *other == id).map(|(_, backend)| backend.clone());
        found.ok_or_else(|| Fault::new(Code::Unsupported, format!("unknown backend {}", id.0)))
    }

    pub fn get(&self, id: SandboxId) -> Option<Rc<Sandbox>> {
        self.live.borrow().get(&id).cloned()
    }

    /// A live sandbox, or what became of it.
    pub fn find(&self, id: &str) -> Result<Rc<Sandbox>> {
        let id = id.parse()?;
        self.get(id).ok_or_else(|| self.state.read().end_reason(id))
    }

    pub fn count(&self) -> usize {
        self.live.borrow().len()
    }

    pub fn all(&self) -> Vec<Rc<Sandbox>> {
        self.live.borrow().values().cloned().collect()
    }

    /// Those that `call` may see, and that have all of `labels`.
    pub fn matching(&self, call: &Call, labels: &[Pair]) -> Vec<Rc<Sandbox>> {
        let matches = |sandbox: &&Rc<Sandbox>| {
            let about = &sandbox.context.about;
            !sandbox.is_infra()
                && call.project.as_ref().is_none_or(|project| *project == about.project)
                && labels.iter().all(|label| about.spec.labels.contains(label))
        };
        self.live.borrow().values().filter(matches).cloned().collect()
    }

    /// Those whose memory the node may take, each with how long it has been idle or paused.
    pub fn reclaimable(&self) -> Vec<(SandboxId, Duration)> {
        let (machine, now) = (self.state.read(), self.state.timer().now());
        machine.iter().filter_map(|sandbox| Some((sandbox.id(), sandbox.reclaimable_for(now)?))).collect()
    }

    pub fn measure(&self, sheet: &mut Sheet) {
        let live = self.live.borrow();
        let states: Vec<_> =
            live.values().filter(|it| !it.is_infra()).map(|sandbox| sandbox.state_name()).collect();
        let sandboxes = sheet.gauge("dsec_sandboxes", "Sandboxes by state.");
        for state in STATES {
            sandboxes.add(&[("state", state)], states.iter().filter(|other| **other == state).count() as f64);
        }
        let linked = live.values().filter(|sandbox| sandbox.context.network.has_address()).count();
        sheet
            .gauge("dsec_network_links", "Sandboxes that have a link to the router.")
            .add(&[], linked as f64);
        self.writer.measure(sheet);
        self.counters.measure(sheet);
    }

    /// Another project's sandbox gets the answer for one that never was.
    fn check_access(&self, project: &str, id: SandboxId) -> Result<()> {
        let is_foreign = match self.get(id) {
            Some(sandbox) => sandbox.context.about.project != project,
            None => self
                .state
                .index()
                .history(id)
                .is_some_and(|history| history.created().info.project != project),
        };
        if is_foreign { Err(id.unknown()) } else { Ok(()) }
    }

    /// One that is being adopted has its link mended after that.
    async fn mend_links(&self) {
        loop {
            self.env.router.died.notified().await;
            self.all()
                .iter()
                .filter(|sandbox| !sandbox.is_adopting())
                .for_each(|sandbox| sandbox.context.network.mend());
        }
    }

    /// Runs `task` to its end.
    fn spawn(self: &Rc<Self>, task: impl AsyncFnOnce(&Rc<Self>) + 'static) {
        let sandboxes = self.clone();
        runtime::spawn(async move { task(&sandboxes).await });
    }
}
