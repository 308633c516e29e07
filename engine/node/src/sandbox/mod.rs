//! A shard's sandboxes. Each has one task, in [`supervise`], that owns its resources from launch or
//! adoption to removal. Everyone else can only ask it to end.

pub mod adopt;
pub mod calls;
pub mod container;
pub mod create;
pub mod crew;
pub mod delays;
mod describe;
pub mod keys;
pub mod machine;
pub mod pack;
pub mod plan;
mod protection;
pub mod refusals;
pub mod rest;
mod standstill;
mod starvation;
pub mod steps;
mod supervise;
mod verdict;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use dsec_image::Image;
use dsec_proto::message::{Pair, SandboxInfo, Setup};
use dsec_proto::mux::Mux;
use dsec_proto::{Call, Code, Fault, Link, Result, SandboxId};
use dsec_sched::{Ending, Lifecycle, MAX_CALLS, Refusal, State};
use futures_lite::future;
use rustix::process::Pid;
use tokio::sync::{Notify, Semaphore, SetOnce};

use self::machine::Machine;
use self::rest::Rest;
use self::standstill::Standstill;
use crate::layers::Held;
use crate::network::Network;
use crate::shard::Shard;

/// How long a call waits for its sandbox to be adopted, which needs the store.
const ADOPTION_PATIENCE: Duration = Duration::from_secs(60);

/// How long after a command's timeout its agent may stay silent before the sandbox counts as lost.
const AGENT_GRACE: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub struct Sandbox {
    pub id: SandboxId,
    /// What does not change.
    description: SandboxInfo,
    /// Its layers, with the defaults of its own commands.
    image: Image,
    life: RefCell<Lifecycle>,
    rest: Rest,
    standstill: Standstill,
    pub network: Network,
    /// Unless it is a container.
    machine: Option<Box<Machine>>,
    /// A full VM gets another when its guest reboots.
    agent: RefCell<Link>,
    /// These two are set before `ready` is.
    layers: OnceCell<Held>,
    agent_pid: OnceCell<Pid>,
    /// Set once it has been launched or adopted.
    ready: SetOnce<()>,
    /// The creates that have been given its id, and have not let go of it.
    claims: Cell<u32>,
    /// What every call gets once the sandbox has ended.
    epitaph: SetOnce<Fault>,
    /// Set when all its resources are freed.
    removed: SetOnce<()>,
}

impl Sandbox {
    fn new(description: SandboxInfo, image: Image, machine: Option<Box<Machine>>) -> Result<Self> {
        Ok(Self {
            id: description.id.parse()?,
            life: describe::lifecycle(&description).into(),
            description,
            image,
            rest: Rest::default(),
            standstill: Standstill::default(),
            network: Network::default(),
            machine,
            agent: Link::new(Mux::caller(None)?).into(),
            layers: OnceCell::new(),
            agent_pid: OnceCell::new(),
            ready: SetOnce::new(),
            claims: Cell::new(0),
            epitaph: SetOnce::new(),
            removed: SetOnce::new(),
        })
    }

    pub fn info(&self) -> SandboxInfo {
        let life = self.life.borrow();
        SandboxInfo {
            state: describe::state(self).into(),
            running_calls: life.calls(),
            ..self.network.describe(self.description.clone())
        }
    }

    pub fn project(&self) -> &str {
        &self.description.project
    }

    /// Its description, if its create has succeeded and it has not ended.
    pub fn while_alive(&self) -> Option<&SandboxInfo> {
        matches!(self.life.borrow().state(), State::Running | State::Paused).then_some(&self.description)
    }

    pub fn agent_pid(&self) -> Option<Pid> {
        self.agent_pid.get().copied()
    }

    pub fn has_ended(&self) -> bool {
        self.epitaph.initialized()
    }

    fn agent(&self) -> Link {
        self.agent.borrow().clone()
    }

    fn layers(&self) -> &Held {
        self.layers.get().expect("calls wait until the sandbox is ready")
    }

    pub async fn until_ready(&self, shard: &Shard) -> Result<()> {
        if self.ready.initialized() {
            return Ok(());
        }
        let ready = self.ready_or_ended();
        shard.timer.before(shard.timer.now() + ADOPTION_PATIENCE, ready).await.unwrap_or_else(|| {
            Err(Fault::new(Code::Unavailable, "the sandbox is still being adopted after a restart"))
        })
    }

    pub async fn ready_or_ended(&self) -> Result<()> {
        self.unless_ended(async { Ok(self.ready.wait().await) }).await.copied()
    }

    pub async fn unless_ended<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        future::or(async { Err(self.epitaph.wait().await.clone()) }, work).await
    }

    /// Wakes the sandbox if need be. It is not idle while the result lives.
    async fn begin_call(self: &Rc<Self>, shard: &Rc<Shard>) -> Result<Busy> {
        self.wake(shard).await?;
        self.count_call(shard)
    }

    async fn wake(self: &Rc<Self>, shard: &Rc<Shard>) -> Result<()> {
        self.until_ready(shard).await?;
        rest::wake(shard, self).await
    }

    fn count_call(self: &Rc<Self>, shard: &Rc<Shard>) -> Result<Busy> {
        match self.life.borrow_mut().begin_call() {
            Ok(()) => Ok(Busy { sandbox: self.clone(), shard: shard.clone() }),
            Err(Refusal::Ended(_)) => Err(self.epitaph.get().cloned().expect("`end_with` sets both")),
            Err(Refusal::Starting) => Err(Fault::new(Code::Unavailable, "the sandbox is still starting")),
            Err(Refusal::TooManyCalls) => Err(Fault::new(
                Code::Overloaded,
                format!("{MAX_CALLS} calls are under way in the sandbox already"),
            )),
        }
    }

    /// For what an agent does at once. If it does not, the sandbox is lost.
    async fn answered<T>(&self, shard: &Shard, answer: impl Future<Output = Result<T>>) -> Result<T> {
        match shard.timer.before(shard.timer.now() + AGENT_GRACE, answer).await {
            Some(outcome) => outcome,
            None => {
                self.end(Ending::Lost, "was lost: its agent did not answer");
                Err(self.epitaph.wait().await.clone())
            }
        }
    }

    /// Ends the sandbox if `command` goes unanswered for long past its timeout. It never resolves.
    async fn watchdog<T>(&self, shard: &Shard, command: &Call, timeout: Option<Duration>) -> T {
        if let Some(timeout) = timeout {
            let awake = || {
                let now = shard.timer.now();
                now.saturating_sub(self.life.borrow().time_paused(now))
            };
            let deadline = awake() + timeout + AGENT_GRACE;
            while let Some(left) = deadline.checked_sub(awake()) {
                shard.timer.sleep(left.max(Duration::from_secs(1))).await;
            }
            // A caller that is slow to take the output is no fault of the agent's.
            if !command.was_answered() {
                self.end(Ending::Lost, "was lost: its agent did not end a command at its timeout");
            }
        }
        future::pending().await
    }

    /// Fails its calls and has it removed. Returns whether it was still alive.
    fn end(&self, ending: Ending, why: impl std::fmt::Display) -> bool {
        let code = if ending == Ending::Lost { Code::SandboxLost } else { Code::SandboxNotFound };
        self.end_with(ending, Fault::new(code, format!("sandbox {} {why}", self.id)))
    }

    fn end_with(&self, ending: Ending, epitaph: Fault) -> bool {
        let was_alive = self.life.borrow_mut().end(ending);
        if was_alive {
            self.agent().close(epitaph.clone());
            self.machine.iter().for_each(|machine| machine.close(&epitaph));
            let _ = self.epitaph.set(epitaph);
        }
        was_alive
    }
}

/// The defaults of an image's commands.
pub fn setup(image: &Image) -> Setup {
    let config = &image.config;
    let env = config.env.iter().filter_map(|variable| variable.split_once('='));
    Setup {
        env: env.map(|(name, value)| Pair::new(name, value)).collect(),
        workdir: config.workdir.clone(),
        user: config.user.clone(),
        ..Setup::default()
    }
}

/// A call that is under way.
pub struct Busy {
    sandbox: Rc<Sandbox>,
    shard: Rc<Shard>,
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.sandbox.life.borrow_mut().finish_call(self.shard.timer.now());
    }
}

#[derive(Debug)]
pub struct Sandboxes {
    live: RefCell<HashMap<SandboxId, Rc<Sandbox>>>,
    /// The keys and attempts of the creates that are under way, and a signal that one has ended.
    creating: RefCell<HashSet<String>>,
    created: Notify,
    packs: Semaphore,
}

impl Default for Sandboxes {
    fn default() -> Self {
        Self {
            live: RefCell::default(),
            creating: RefCell::default(),
            created: Notify::new(),
            packs: Semaphore::new(pack::MAX_PACKS),
        }
    }
}

impl Sandboxes {
    pub fn get(&self, id: SandboxId) -> Option<Rc<Sandbox>> {
        self.live.borrow().get(&id).cloned()
    }

    pub fn count(&self) -> usize {
        self.live.borrow().len()
    }

    pub fn states(&self) -> Vec<&'static str> {
        self.live.borrow().values().map(|sandbox| describe::state(sandbox)).collect()
    }

    pub fn all(&self) -> Vec<Rc<Sandbox>> {
        self.live.borrow().values().cloned().collect()
    }

    /// Those that `call` may see, and that have all of `labels`.
    pub fn matching(&self, call: &Call, labels: &[Pair]) -> Vec<Rc<Sandbox>> {
        let matches = |sandbox: &&Rc<Sandbox>| {
            call.project.as_ref().is_none_or(|project| project == sandbox.project())
                && labels.iter().all(|label| sandbox.description.labels.contains(label))
        };
        self.live.borrow().values().filter(matches).cloned().collect()
    }

    /// Those whose memory the node may take, each with how long it has been at rest.
    pub fn reclaimable(&self, now: Duration) -> Vec<(SandboxId, Duration)> {
        let rested = |sandbox: &Rc<Sandbox>| Some((sandbox.id, sandbox.life.borrow().reclaimable_for(now)?));
        self.live.borrow().values().filter(|sandbox| sandbox.ready.initialized()).filter_map(rested).collect()
    }

    fn add(&self, sandbox: &Rc<Sandbox>) {
        self.live.borrow_mut().insert(sandbox.id, sandbox.clone());
    }
}
