//! A shard's sandboxes. Each has one task, [`create::supervise`], that owns its resources from
//! launch to removal. Everyone else can only ask it to end.

pub mod calls;
pub mod container;
pub mod create;
pub mod delays;
pub mod pack;
pub mod plan;
mod standstill;

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use dsec_image::Image;
use dsec_proto::message::{Pair, SandboxInfo, Setup};
use dsec_proto::{Code, Fault, Link, Result, SandboxId};
use dsec_sched::{Ending, Lifecycle, MAX_CALLS, Refusal, State};
use tokio::sync::{Semaphore, SetOnce};

use self::standstill::Standstill;
use crate::timer::Timer;

/// How many ended sandboxes a shard can still say what became of.
const REMEMBERED_ENDINGS: usize = 8192;

#[derive(Debug)]
pub struct Sandbox {
    id: SandboxId,
    /// What does not change.
    description: SandboxInfo,
    /// Its layers, with the defaults of its own commands.
    image: Image,
    layers: crate::layers::Held,
    life: RefCell<Lifecycle>,
    standstill: Standstill,
    agent: Link,
    /// What every call gets once the sandbox has ended.
    epitaph: SetOnce<Fault>,
    /// Set when all its resources are freed.
    removed: SetOnce<()>,
}

impl Sandbox {
    pub fn info(&self) -> SandboxInfo {
        let life = self.life.borrow();
        let state = match life.state() {
            State::Starting => "starting",
            State::Running => "running",
            State::Ended(_) => "stopping",
        };
        SandboxInfo { state: state.into(), running_calls: life.calls(), ..self.description.clone() }
    }

    /// The sandbox is not idle while the result lives.
    async fn begin_call<'a>(&'a self, timer: &'a Timer) -> Result<Busy<'a>> {
        let begun = self.life.borrow_mut().begin_call();
        match begun {
            Ok(()) => Ok(Busy { sandbox: self, timer }),
            Err(Refusal::Ended(_)) => Err(self.epitaph.wait().await.clone()),
            Err(Refusal::Starting) => Err(Fault::new(Code::Unavailable, "the sandbox is still starting")),
            Err(Refusal::TooManyCalls) => Err(Fault::new(
                Code::Overloaded,
                format!("{MAX_CALLS} calls are under way in the sandbox already"),
            )),
        }
    }

    /// Fails its calls and has it removed. Returns whether it was still alive.
    fn end(&self, ending: Ending, why: impl std::fmt::Display) -> bool {
        let code = if ending == Ending::Lost { Code::SandboxLost } else { Code::SandboxNotFound };
        self.end_with(ending, Fault::new(code, format!("sandbox {} {why}", self.id)))
    }

    fn end_with(&self, ending: Ending, epitaph: Fault) -> bool {
        let was_alive = self.life.borrow_mut().end(ending);
        if was_alive {
            self.agent.close(epitaph.clone());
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
struct Busy<'a> {
    sandbox: &'a Sandbox,
    timer: &'a Timer,
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.sandbox.life.borrow_mut().finish_call(self.timer.now());
    }
}

#[derive(Debug)]
pub struct Sandboxes {
    live: RefCell<HashMap<SandboxId, Rc<Sandbox>>>,
    /// Newest first.
    ended: RefCell<VecDeque<(SandboxId, Fault)>>,
    packs: Semaphore,
}

impl Default for Sandboxes {
    fn default() -> Self {
        Self { live: RefCell::default(), ended: RefCell::default(), packs: Semaphore::new(pack::MAX_PACKS) }
    }
}

impl Sandboxes {
    pub fn get(&self, id: &str) -> Result<Rc<Sandbox>> {
        let id: SandboxId = id.parse()?;
        self.live.borrow().get(&id).cloned().ok_or_else(|| {
            match self.ended.borrow().iter().find(|(ended, _)| *ended == id) {
                Some((_, epitaph)) => epitaph.clone(),
                None => {
                    let message =
                        format!("no sandbox {id}: it ended long ago or with a restart, or is another node's");
                    Fault::new(Code::SandboxNotFound, message)
                }
            }
        })
    }

    pub fn count(&self) -> usize {
        self.live.borrow().len()
    }

    /// Those that have all of `labels`.
    pub fn matching(&self, labels: &[Pair]) -> Vec<Rc<Sandbox>> {
        let matches =
            |sandbox: &&Rc<Sandbox>| labels.iter().all(|label| sandbox.description.labels.contains(label));
        self.live.borrow().values().filter(matches).cloned().collect()
    }

    fn add(&self, sandbox: &Rc<Sandbox>) {
        self.live.borrow_mut().insert(sandbox.id, sandbox.clone());
    }

    fn bury(&self, id: SandboxId, epitaph: Fault) {
        self.live.borrow_mut().remove(&id);
        let mut ended = self.ended.borrow_mut();
        ended.truncate(REMEMBERED_ENDINGS - 1);
        ended.push_front((id, epitaph));
    }
}
