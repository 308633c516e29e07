//! What a sandbox has on any backend.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use dsec_container::launcher::HOSTNAME;
use dsec_image::Image;
use dsec_proto::guest::{Adopt, Forget, Link, Refusals, Setup, TakeRefusals};
use dsec_proto::journal::Created;
use dsec_proto::limits::within;
use dsec_proto::message::{Blame, Done, Exec, Pair, SandboxInfo};
use dsec_proto::mux::Mux;
use dsec_proto::shard::Permit;
use dsec_proto::{Code, Fault, Result, SandboxId};
use dsec_sched::sandbox::Report;
use dsec_sched::spec::SandboxSpec;
use futures_lite::future;
use tokio::sync::SetOnce;

use super::stillness::Stillness;
use crate::layers::{Held, Layers};
use crate::network::Network;
use crate::refusals;
use crate::state::State;
use crate::timer::Timer;

/// How long an agent may stay silent past its time before the sandbox counts as lost.
pub const AGENT_GRACE: Duration = Duration::from_secs(120);
/// An agent tells of its refusals at once, unless its host is far behind.
const REFUSALS_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PERIOD: Duration = Duration::from_secs(1);

/// Far more than an agent will hold.
const MAX_HELD_STEPS: usize = 1 << 17;

/// What does not change. The journal keeps it, and an adopted sandbox has nothing else of its create.
#[derive(Clone, Debug)]
pub struct Description {
    pub id: SandboxId,
    /// Its id as text, which names its files and its cgroups.
    pub name: String,
    pub project: String,
    pub created_unix_s: f64,
    /// The sandbox that it is a copy of.
    pub parent: Option<String>,
    pub spec: SandboxSpec,
    pub permit: Permit,
    /// Its layers, with the defaults of its own commands.
    pub image: Image,
    pub is_emulated: bool,
    pub warnings: Vec<String>,
}

impl Description {
    pub fn recall(Created { info, permit, image, .. }: Created) -> Result<Self> {
        Ok(Self {
            id: info.id.parse()?,
            name: info.id.clone(),
            project: info.project.clone(),
            created_unix_s: info.created_unix_s,
            parent: info.parent.clone(),
            is_emulated: info.emulated,
            warnings: info.warnings.clone(),
            spec: SandboxSpec::described_by(*info)?,
            permit: *permit,
            image: serde_json::from_str(&image).map_err(Fault::internal)?,
        })
    }

    pub fn info(&self) -> SandboxInfo {
        SandboxInfo {
            id: self.name.clone(),
            project: self.project.clone(),
            created_unix_s: self.created_unix_s,
            parent: self.parent.clone(),
            emulated: self.is_emulated,
            warnings: self.warnings.clone(),
            ..self.spec.describe()
        }
    }
}

#[derive(Debug)]
pub struct Context {
    pub about: Description,
    pub network: Rc<Network>,
    pub state: State,
    pub stillness: Stillness,
    /// Set before its launch, or early in its adoption.
    pub layers: SetOnce<Rc<Held>>,
    /// A full VM gets another when its guest reboots.
    agent: RefCell<Link>,
    end_reason: SetOnce<Fault>,
}

impl Context {
    pub fn new(about: Description, network: Rc<Network>, state: State) -> Result<Rc<Self>> {
        Ok(Rc::new(Self {
            about,
            network,
            stillness: Stillness::new(state.timer().clone()),
            state,
            layers: SetOnce::new(),
            agent: Link::new(Mux::caller(None)?).into(),
            end_reason: SetOnce::new(),
        }))
    }

    pub fn timer(&self) -> &Timer {
        self.state.timer()
    }

    pub fn agent(&self) -> Link {
        self.agent.borrow().clone()
    }

    /// Gives the last one.
    pub fn replace_agent(&self, agent: Link) -> Link {
        self.agent.replace(agent)
    }

    pub fn layers(&self) -> Option<&Held> {
        self.layers.get().map(|layers| &**layers)
    }

    pub fn end_reason(&self) -> Option<&Fault> {
        self.end_reason.get()
    }

    pub async fn ended(&self) -> &Fault {
        self.end_reason.wait().await
    }

    pub async fn unless_ended<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        future::or(async { Err(self.ended().await.clone()) }, work).await
    }

    /// Fails its calls, once the state machine has ended it.
    pub fn close(&self, reason: Fault) {
        self.agent().close(reason.clone());
        let _ = self.end_reason.set(reason);
    }

    /// Ends it, unless it has ended already, and gives the reason that stands.
    pub fn lose(&self, why: impl Into<String>) -> Fault {
        self.end_by(Report::Lost(why.into()))
    }

    /// The same, where that is its workload's doing.
    pub fn crash(&self, how: impl Into<String>) -> Fault {
        self.end_by(Report::Crashed(how.into()))
    }

    /// The same, for one that may have seen `cause`.
    pub fn taint(&self, cause: Fault) -> Fault {
        self.end_by(Report::Tainted(cause))
    }

    fn end_by(&self, report: Report) -> Fault {
        self.state.report(self.about.id, report);
        let reason =
            self.end_reason().cloned().unwrap_or_else(|| self.state.read().fault_for_calls(self.about.id));
        self.close(reason.clone());
        reason
    }

    /// Takes an answer of its agent's. That the host has killed one of its processes is something only the agent knows.
    pub fn heed<T>(&self, answer: Result<T>) -> Result<T> {
        answer.map_err(|fault| match self.end_reason() {
            Some(reason) => reason.clone(),
            // A VM that has halted lives on as its disk.
            None if self.about.spec.boot.is_some() => fault,
            None if (fault.code, fault.blamed()) == (Code::SandboxLost, Blame::Platform) => self.taint(fault),
            None => fault,
        })
    }

    /// For what an agent does at once. If it does not, the sandbox is lost.
    pub async fn answered<T>(&self, answer: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = self.timer().before(self.timer().now() + AGENT_GRACE, answer).await;
        outcome.unwrap_or_else(|| Err(self.lose("its agent did not answer")))
    }

    /// The defaults of its commands, for its agent.
    pub fn setup(&self, orphan_timeout_s: f64) -> Setup {
        let protected_paths = Some(self.about.spec.protected_paths.clone()).filter(|paths| !paths.is_empty());
        let spec = &self.about.spec;
        let hostname = spec.system.as_ref().and_then(|system| system.hostname.as_deref()).unwrap_or(HOSTNAME);
        let defaults = defaults_of(&self.about.image, spec.boot.is_none().then_some(hostname));
        Setup { orphan_timeout_s, protected_paths, system: spec.system.clone(), ..defaults }
    }

    /// Comes first in its adoption.
    pub async fn hold_layers(&self, layers: &Layers) -> Result<()> {
        let held = self.persist(|| layers.hold(&self.about.image.layers)).await?;
        let _ = self.layers.set(held.into());
        Ok(())
    }

    pub async fn held_steps(&self) -> Result<Vec<Exec>> {
        let (call, mut held) = (self.agent().call(Adopt {}).await?, Vec::new());
        while let Some(exec) = call.next_item::<Exec>().await? {
            held.push(exec);
            within("the number of steps that an agent holds", held.len(), 0..=MAX_HELD_STEPS)?;
        }
        Ok(held)
    }

    /// Has the agent let go of the steps that it holds, but for those that are wanted, which this gives.
    pub async fn forget_steps(&self, is_wanted: impl Fn(u64) -> bool) -> Result<Vec<Exec>> {
        let forget = async {
            let mut wanted = Vec::new();
            for exec in self.held_steps().await? {
                match exec.step.unwrap_or_default() {
                    step if is_wanted(step) => wanted.push(exec),
                    step => _ = self.agent().ask::<Done>(Forget { step, runs_on: true }).await?,
                }
            }
            Ok(wanted)
        };
        self.answered(forget).await
    }

    /// Journals what its agent has refused since the last command ended.
    pub async fn collect_refusals(&self) {
        let taken = async { self.agent().ask::<Refusals>(TakeRefusals {}).await };
        if let Some(Ok(taken)) = self.timer().before(self.timer().now() + REFUSALS_TIMEOUT, taken).await {
            refusals::record(&self.state, self.about.id, taken.refusals);
        }
    }

    /// Fails if it has been tainted, by all that is known here or to its agent. A snapshot from before then is sound.
    pub async fn check_untainted(&self) -> Result<()> {
        let answer = self.answered(self.agent().ask::<Refusals>(TakeRefusals {})).await;
        match self.heed(answer) {
            Ok(taken) => refusals::record(&self.state, self.about.id, taken.refusals),
            Err(fault) if fault.code == Code::SandboxNotFound => {}
            Err(fault) => return Err(fault),
        }
        self.layers().map_or(Ok(()), Held::check_served)
    }

    /// Tries for as long as a retry can help.
    pub async fn persist<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        loop {
            match attempt().await {
                Err(fault) if fault.retryable => self.timer().sleep(RETRY_PERIOD).await,
                outcome => return outcome,
            }
        }
    }
}

/// The defaults of an image's commands. A full VM names itself, so it has no `hostname`.
pub fn defaults_of(image: &Image, hostname: Option<&str>) -> Setup {
    let config = &image.config;
    let env = config.env.iter().filter_map(|variable| variable.split_once('='));
    let env = hostname.map(|name| ("HOSTNAME", name)).into_iter().chain(env);
    Setup {
        env: env.map(|(name, value)| Pair::new(name, value)).collect(),
        workdir: config.workdir.clone(),
        user: config.user.clone(),
        ..Setup::default()
    }
}
