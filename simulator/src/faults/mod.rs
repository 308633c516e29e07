//! Seeded fault runs of the code that ships: the sandboxes' state machine, admission and the journal's recovery.
//!
//! One seed picks a few dozen calls, how long everything takes, and what goes wrong. The same seed gives the same run.
//!
//! | Module | Stands in for | And picks |
//! |---|---|---|
//! | `clients` | Trainers, which share keys and sandboxes | Cancelled calls, lost connections, repeats, clients that never return |
//! | `engine` | A shard's driver | Its death between any two effects, and failed launches, pauses and snapshots |
//! | `rollbacks` | That driver, in a rollback | Its death between two members of a group, and failed restores |
//! | `disk` | The journal's file | Torn tails, a full disk, compaction |
//! | `host` | Sandboxes and their agents, which outlive engines | Dead agents, refused commands, failed reads |
//!
//! `checks` has one checker for each promise.

mod checks;
mod clients;
mod disk;
mod engine;
mod host;
mod rollbacks;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{AddAssign, Range};
use std::time::Duration;

use dsec_proto::SandboxId;
use dsec_sched::sandbox::{Closing, Event, RequestId};
use fastrand::Rng;

use self::checks::Checks;
use self::clients::Intent;
use self::disk::Disk;
use self::engine::Engine;
use self::host::Guest;

const CALLS: u32 = 40;
/// Faults end with the calls. By the first of these times after that all results are in, and by the second every
/// sandbox has expired.
const QUIET: Duration = Duration::from_secs(200);
const EMPTY: Duration = Duration::from_secs(2000);

/// A mistake of the driver's, to show that the checkers would notice one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    LosesAWrite,
    RunsAHeldStepAgain,
    KeepsAPermit,
    ShowsAFaultUnrecorded,
    RollsBackUnrecorded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    CommandRunsOnce,
    AcknowledgedSandboxIsKept,
    KeyFindsItsSandbox,
    PausedMeansStill,
    EveryCallIsAnswered,
    NothingLeaks,
    NoResultIsTainted,
    OnlyTheTouchedAreTainted,
    GroupIsOne,
    RollbackIsWhole,
}

#[derive(Debug)]
pub struct Broken {
    pub seed: u64,
    pub promise: Promise,
    pub detail: String,
    /// All that happened, if it was asked for.
    pub trace: Vec<String>,
}

/// What runs have met with, so that nobody takes runs that tried nothing for a proof.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage(pub BTreeMap<&'static str, u64>);

#[derive(Debug)]
enum Happening {
    NewCall,
    Send(Intent),
    StartEngine,
    KillAnAgent,
    SetDiskFull(bool),
    StepEnds(SandboxId, u64, i32),
    CheckQuiet,
    /// These are lost with the engine of this number.
    InEngine(u32, Local),
}

#[derive(Debug)]
enum Local {
    Event(Event),
    Alarm,
    Write,
    FinishWrite,
    Deliver(SandboxId),
    Operated(SandboxId, dsec_sched::sandbox::Operation),
    Snapshotted(RequestId, SandboxId),
    Launched(RequestId, SandboxId),
    /// Up to this member.
    Restored(Vec<SandboxId>, usize, String),
    Result(SandboxId, u64),
    HangUp(RequestId, Closing),
}

/// How often each kind of fault comes in one run. Many runs lack a kind, so that the others reach further.
#[derive(Debug)]
struct Rates {
    crash: f64,
    failure: f64,
    hang_up: f64,
}

#[derive(Debug)]
struct World {
    rng: Rng,
    now: Duration,
    /// By time, and then in the order that they were planned.
    planned: BTreeMap<(Duration, u64), Happening>,
    serial: u64,
    rates: Rates,
    calls_left: u32,
    bug: Option<Bug>,
    engine: Option<Engine>,
    engines: u32,
    disk: Disk,
    guests: BTreeMap<SandboxId, Guest>,
    /// The sandboxes that clients have heard of.
    known: Vec<SandboxId>,
    checks: Checks,
    coverage: Coverage,
    trace: Option<Vec<String>>,
}

/// Runs one seed to its end, or to the first promise that is broken.
pub fn run(seed: u64, bug: Option<Bug>) -> Result<Coverage, Broken> {
    let outcome = World::new(seed, bug, false).run(seed);
    // A trace costs more than the run, so only a failure is run again for one.
    outcome.or_else(|_| World::new(seed, bug, true).run(seed))
}

/// Runs `seeds` on all cores, and gives the failure of the lowest.
pub fn run_all(seeds: Range<u64>, bug: Option<Bug>) -> Result<Coverage, Broken> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let share = |first| {
        let mut sum = Coverage::default();
        for seed in seeds.clone().skip(first).step_by(threads) {
            // A panic in the code under test must name its seed too.
            let _seed = SeedOnPanic(seed);
            sum += run(seed, bug)?;
        }
        Ok(sum)
    };
    let shares: Vec<Result<_, Broken>> = std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|first| scope.spawn(move || share(first))).collect();
        running.into_iter().map(|thread| thread.join().expect("a run panicked")).collect()
    });
    let (mut sum, mut failures) = (Coverage::default(), Vec::new());
    shares
        .into_iter()
        .for_each(|share| share.map_or_else(|broken| failures.push(broken), |part| sum += part));
    failures.into_iter().min_by_key(|broken| broken.seed).map_or(Ok(sum), Err)
}

impl World {
    fn new(seed: u64, bug: Option<Bug>, is_traced: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut rate = |most: f64| if rng.u8(..4) == 0 { 0.0 } else { most * rng.f64() };
        let rates = Rates { crash: rate(0.04), failure: rate(0.1), hang_up: rate(0.5) };
        let mut world = Self {
            disk: Disk::new(&mut rng),
            rng,
            now: Duration::ZERO,
            planned: BTreeMap::new(),
            serial: 0,
            rates,
            calls_left: CALLS,
            bug,
            engine: None,
            engines: 0,
            guests: BTreeMap::new(),
            known: Vec::new(),
            checks: Checks::default(),
            coverage: Coverage::default(),
            trace: is_traced.then(Vec::new),
        };
        world.plan(Duration::ZERO, Happening::StartEngine);
        world.plan(Duration::ZERO, Happening::NewCall);
        world
    }

    fn run(mut self, seed: u64) -> Result<Coverage, Broken> {
        while self.checks.broken.is_none()
            && let Some(((time, _), happening)) = self.planned.pop_first()
            && time < EMPTY + QUIET
        {
            self.now = time;
            self.happen(happening);
        }
        self.check_empty();
        match self.checks.broken {
            Some((promise, detail)) => {
                Err(Broken { seed, promise, detail, trace: self.trace.unwrap_or_default() })
            }
            None => Ok(self.coverage),
        }
    }

    fn happen(&mut self, happening: Happening) {
        if !matches!(happening, Happening::InEngine(..)) {
            self.note(|| format!("{happening:?}"));
        }
        match happening {
            Happening::NewCall => self.new_call(),
            Happening::Send(intent) => self.send(intent),
            Happening::StartEngine => self.start_engine(),
            Happening::KillAnAgent => self.kill_an_agent(),
            Happening::SetDiskFull(is_full) => self.disk.is_full = is_full,
            Happening::StepEnds(id, step, token) => self.end_step(id, step, token),
            Happening::CheckQuiet => self.check_quiet(),
            Happening::InEngine(engine, local) if engine == self.engines && self.engine.is_some() => {
                self.in_engine(local)
            }
            Happening::InEngine(..) => {}
        }
    }

    fn plan(&mut self, after: Duration, happening: Happening) {
        self.serial += 1;
        self.planned.insert((self.now + after, self.serial), happening);
    }

    /// Something that the engine has begun, and that ends soon.
    fn soon(&mut self, local: Local) {
        let after = self.a_while();
        self.plan(after, Happening::InEngine(self.engines, local));
    }

    /// Mostly milliseconds, and now and then seconds, so that any two things may come in either order.
    fn a_while(&mut self) -> Duration {
        Duration::from_micros(10).mul_f64(300_000_f64.powf(self.rng.f64()))
    }

    /// Whether a fault of this rate strikes. None does after the last call.
    fn strikes(&mut self, rate: f64, what: &'static str) -> bool {
        let strikes = self.calls_left > 0 && self.rng.f64() < rate;
        strikes.then(|| self.count(what)).is_some()
    }

    fn count(&mut self, what: &'static str) {
        *self.coverage.0.entry(what).or_default() += 1;
    }

    fn note(&mut self, what: impl FnOnce() -> String) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:12.6} {:.400}", self.now.as_secs_f64(), what()));
        }
    }
}

impl AddAssign for Coverage {
    fn add_assign(&mut self, other: Self) {
        other.0.into_iter().for_each(|(what, count)| *self.0.entry(what).or_default() += count);
    }
}

impl fmt::Display for Broken {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "seed {} broke {:?}: {}", self.seed, self.promise, self.detail)
    }
}

struct SeedOnPanic(u64);

impl Drop for SeedOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {} panicked", self.0);
        }
    }
}
