//! The node's GPUs, which all its shards share. [`dsec_sched::gpus`] decides who gets them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dsec_container::Containers;
use dsec_container::gpu::{DeviceFile, Inventory, LinkLayer};
use dsec_proto::message::Pair;
use dsec_proto::sheet::Sheet;
use dsec_proto::{Code, Fault, Result};
use dsec_sched::Ticket;
use dsec_sched::gpus::{Holder, Load, Queue, State, large_call_slots};
use futures_lite::future;
use futures_util::future::join_all;
use tokio::sync::{Semaphore, oneshot};
use tracing::{error, info, warn};

use crate::fair_semaphore::{FairSemaphore, Place};
use crate::runtime::{offload, on_own_thread};
use crate::timer::Timer;

/// A GPU that takes longer to answer has failed. Waking one takes a few seconds.
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);
const RECHECK_PERIOD: Duration = Duration::from_secs(2);

const MAX_WAITING: u32 = 35_000;

/// A driver that hangs keeps the thread of each check.
const MAX_CHECKS_OF_A_GPU: usize = 8;

#[derive(Debug, Default)]
pub struct Gpus {
    pub found: Inventory,
    checkers: Vec<Checker>,
    /// One for each number of GPUs from 2 up. Such calls may wait long for a sandbox's GPUs, and must leave slots to
    /// smaller ones that need not.
    large_calls: Vec<FairSemaphore>,
    shared: Mutex<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    queue: Queue,
    waiting: HashMap<Ticket, oneshot::Sender<Result<Vec<usize>>>>,
    /// Of adopted sandboxes, by their GPUs' ids, until each has its lease.
    restored: HashMap<Vec<String>, Ticket>,
    failures: HashMap<usize, Fault>,
}

/// All who ask while a check is under way share the next.
#[derive(Debug)]
struct Checker {
    /// When the last began, how deep it went, and what it found.
    last: tokio::sync::Mutex<Option<(Instant, Depth, Result<()>)>>,
    threads: Arc<Semaphore>,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Depth {
    Devices,
    Thorough,
}

/// A place in the queue, and then the GPUs, until it is dropped.
#[derive(Debug)]
pub struct Lease {
    all: Arc<Gpus>,
    ticket: Ticket,
    pub numbers: Vec<usize>,
}

impl Gpus {
    /// `held` has the ids of each adopted sandbox's GPUs.
    pub fn new(found: Inventory, max_sharing: usize, held: impl Iterator<Item = Vec<String>>) -> Self {
        found.problems.iter().for_each(|problem| warn!("{problem}"));
        found.gpus.iter().for_each(|gpu| info!(gpu = gpu.name, "found a GPU"));
        let checker = |_| Checker { last: None.into(), threads: Semaphore::new(MAX_CHECKS_OF_A_GPU).into() };
        let checkers = found.gpus.iter().map(checker).collect();
        let slots = large_call_slots(found.gpus.len(), max_sharing);
        let large_calls = slots.map(|slots| FairSemaphore::new(slots, MAX_WAITING)).collect();
        let shared = Shared { queue: Queue::new(found.gpus.len(), max_sharing), ..Shared::default() }.into();
        let all = Self { found, checkers, large_calls, shared };
        for ids in held {
            let mut shared = all.lock();
            let ticket = shared.queue.restore(all.numbers_of(&ids));
            shared.restored.insert(ids, ticket);
        }
        all
    }

    /// Refuses a wish for more than the node has.
    pub fn check_count(&self, count: u32) -> Result<()> {
        let Inventory { gpus, problems, .. } = &self.found;
        if count as usize <= gpus.len() {
            return Ok(());
        }
        let reason = match (gpus.len(), &problems[..]) {
            (0, []) => "; no CDI spec in its cdi_dirs describes one".into(),
            _ => problems
                .iter()
                .take(4)
                .fold(String::new(), |text, problem| format!("{text}; {problem:.1024}")),
        };
        Err(Fault::new(
            Code::Unsupported,
            format!("gpus={count}, but the node has {} GPUs{reason}", gpus.len()),
        ))
    }

    /// Waits for GPUs that work. Gives nothing if none were granted by `until`.
    pub async fn take(
        self: &Arc<Self>,
        timer: &Timer,
        project: &str,
        (count, holder): (u32, Holder),
        until: Option<Duration>,
    ) -> Result<Option<Lease>> {
        self.check_count(count)?;
        loop {
            let (grant, granted) = oneshot::channel();
            let ticket = self.change(|shared| {
                let ticket = shared.queue.request(project, count as usize, holder);
                shared.waiting.insert(ticket, grant);
                ticket
            });
            let mut lease = Lease { all: self.clone(), ticket, numbers: Vec::new() };
            if self.lock().queue.waiting() > MAX_WAITING as usize {
                return Err(Fault::new(
                    Code::Overloaded,
                    format!("{MAX_WAITING} others wait for the node's GPUs"),
                ));
            }
            let late = async {
                match until {
                    Some(time) => timer.sleep_until(time).await,
                    None => future::pending().await,
                }
                None
            };
            let Some(numbers) = future::or(async { Some(granted.await) }, late).await else {
                return Ok(None);
            };
            lease.numbers = numbers.map_err(Fault::internal)??;
            if self.run_checks(timer, &lease.numbers, Depth::Devices).await.is_ok() {
                return Ok(Some(lease));
            }
        }
    }

    /// Takes over what was set aside for an adopted sandbox.
    pub fn keep(self: &Arc<Self>, ids: &[String]) -> Option<Lease> {
        let ticket = self.lock().restored.remove(ids)?;
        Some(Lease { all: self.clone(), ticket, numbers: self.numbers_of(ids) })
    }

    /// For a call that is about to take a slot.
    pub async fn admit_call(&self, project: &str, count: u32) -> Result<Option<Place<'_>>> {
        match (count as usize).checked_sub(2).and_then(|index| self.large_calls.get(index)) {
            Some(slots) => slots.acquire(project).await.map(Some),
            None => Ok(None),
        }
    }

    pub fn numbers_of(&self, ids: &[String]) -> Vec<usize> {
        ids.iter().flat_map(|id| self.found.known_as(id)).collect()
    }

    /// For after any work on them. If this fails, the work's outcome says nothing of the workload.
    pub async fn check(self: &Arc<Self>, timer: &Timer, numbers: &[usize]) -> Result<()> {
        let known = numbers.iter().find_map(|gpu| self.lock().failures.get(gpu).cloned());
        known.map_or(Ok(()), Err)?;
        self.run_checks(timer, numbers, Depth::Thorough).await
    }

    /// Takes each that has failed back into use once it works again and nobody holds it. It never resolves.
    pub async fn recheck(self: Arc<Self>, timer: Timer) {
        loop {
            timer.sleep(RECHECK_PERIOD).await;
            let failed: Vec<_> = self.lock().failures.keys().copied().collect();
            let recheck = async |gpu: usize| {
                let is_idle = self.lock().queue.is_idle(gpu);
                if is_idle && self.run_check(&timer, gpu, Depth::Thorough).await.is_ok() {
                    info!(gpu = self.found.gpus[gpu].name, "a GPU works again");
                    self.change(|shared| {
                        shared.failures.remove(&gpu);
                        shared.queue.set_failed(gpu, false);
                    });
                }
            };
            join_all(failed.into_iter().map(recheck)).await;
        }
    }

    /// The variables of a sandbox that has these GPUs, to go over its `own`.
    pub fn env(&self, own: &[Pair], numbers: &[usize]) -> Vec<Pair> {
        let value = |name: &str| own.iter().rfind(|pair| pair.name == name).map(|pair| pair.value.as_str());
        pairs(&self.found.driver.env(value)).chain(self.own_env(numbers)).collect()
    }

    /// The same without the driver's.
    pub fn own_env(&self, numbers: &[usize]) -> Vec<Pair> {
        numbers.iter().flat_map(|gpu| pairs(&self.found.gpus[*gpu].env)).collect()
    }

    pub async fn device_files(self: &Arc<Self>, numbers: &[usize]) -> Result<Vec<DeviceFile>> {
        let (all, numbers) = (self.clone(), numbers.to_vec());
        offload(move || all.found.device_files(&numbers)).await.map_err(unavailable)
    }

    /// See [`LinkLayer::new`].
    pub async fn link_layer(
        self: &Arc<Self>,
        containers: &Containers,
        owner: &str,
        layers: &[String],
    ) -> Result<LinkLayer> {
        let (all, containers, owner, layers) =
            (self.clone(), containers.clone(), owner.to_owned(), layers.to_vec());
        on_own_thread(move || {
            LinkLayer::new(&containers, &owner, &layers, &all.found.driver).map_err(unavailable)
        })
        .await
    }

    pub fn load(&self) -> Load {
        self.lock().queue.load()
    }

    pub fn measure(&self, sheet: &mut Sheet) {
        let queue = &self.lock().queue;
        let family = sheet.gauge("dsec_gpus", "The node's GPUs, by who has them.");
        for (label, state) in [
            ("free", State::Free),
            ("shared", State::Held(Holder::SharingCall)),
            ("exclusive", State::Held(Holder::ExclusiveCall)),
            ("sandbox", State::Held(Holder::Sandbox)),
            ("failed", State::Failed),
        ] {
            family.add(&[("state", label)], queue.states().filter(|other| *other == state).count() as f64);
        }
        sheet
            .gauge("dsec_gpu_waiters", "Creates and function calls that wait for GPUs.")
            .add(&[], queue.waiting() as f64);
    }

    async fn run_checks(self: &Arc<Self>, timer: &Timer, numbers: &[usize], depth: Depth) -> Result<()> {
        let one = async |gpu: &usize| {
            let outcome = self.run_check(timer, *gpu, depth).await;
            outcome.inspect_err(|fault| self.fail(*gpu, fault))
        };
        join_all(numbers.iter().map(one)).await.into_iter().collect()
    }

    async fn run_check(self: &Arc<Self>, timer: &Timer, gpu: usize, depth: Depth) -> Result<()> {
        let (asked, Checker { last, threads }) = (Instant::now(), &self.checkers[gpu]);
        let mut last = last.lock().await;
        if let Some((.., outcome)) = last.as_ref().filter(|(began, done, _)| *began > asked && *done >= depth)
        {
            return outcome.clone();
        }
        let began = Instant::now();
        let run = async {
            let (all, permit) = (self.clone(), threads.clone().acquire_owned().await);
            on_own_thread(move || {
                let _permit = permit;
                match depth {
                    Depth::Devices => all.found.gpus[gpu].check_devices(),
                    Depth::Thorough => all.found.check_thoroughly(gpu),
                }
                .map_err(unavailable)
            })
            .await
        };
        let outcome = timer.before(timer.now() + CHECK_TIMEOUT, run).await;
        let outcome =
            outcome.unwrap_or_else(|| Err(unavailable(format_args!("it was silent for {CHECK_TIMEOUT:?}"))));
        let name = &self.found.gpus[gpu].name;
        let outcome =
            outcome.map_err(|cause| unavailable(format_args!("the GPU {name} has failed: {cause}")));
        last.insert((began, depth, outcome)).2.clone()
    }

    fn fail(&self, gpu: usize, fault: &Fault) {
        self.change(|shared| {
            shared.queue.set_failed(gpu, true);
            if shared.failures.insert(gpu, fault.clone()).is_none() {
                error!("{fault}");
            }
        });
    }

    /// Then answers all that can be answered.
    fn change<T>(&self, change: impl FnOnce(&mut Shared) -> T) -> T {
        let shared = &mut *self.lock();
        let outcome = change(shared);
        let Shared { queue, waiting, failures, .. } = shared;
        let mut answer = |ticket, answer| waiting.remove(&ticket).map(|waiter| waiter.send(answer));
        while let Some((ticket, fault)) = queue.unsatisfiable().zip(failures.values().next()) {
            queue.withdraw(ticket);
            answer(ticket, Err(fault.clone()));
        }
        while let Some((ticket, numbers)) = queue.grant_next() {
            answer(ticket, Ok(numbers));
        }
        outcome
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Lease {
    /// For the copies of a fork, which get their GPUs at once.
    pub fn split(self, each: usize) -> Vec<Self> {
        let part = |numbers: &[usize]| {
            let ticket = self.all.lock().queue.restore(numbers.into());
            Self { all: self.all.clone(), ticket, numbers: numbers.into() }
        };
        self.numbers.chunks(each).map(part).collect()
    }

    /// As the journal keeps them.
    pub fn ids(&self) -> Vec<String> {
        self.numbers.iter().map(|gpu| self.all.found.gpus[*gpu].id.clone()).collect()
    }

    pub fn was_shared(&self) -> bool {
        self.all.lock().queue.was_shared(self.ticket)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.all.change(|shared| {
            shared.waiting.remove(&self.ticket);
            shared.queue.withdraw(self.ticket);
        });
    }
}

pub fn gpu_state_is_unsaved() -> Fault {
    Fault::new(Code::Unsupported, "no checkpoint can hold the state of a GPU")
}

fn pairs(variables: &[String]) -> impl Iterator<Item = Pair> {
    variables.iter().filter_map(|text| text.split_once('=')).map(|(name, value)| Pair::new(name, value))
}

fn unavailable(cause: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Unavailable, cause.to_string())
}
