//! One call's way through its container: input, compile, run, fetch. Nothing that the container sends is trusted.

use std::collections::HashSet;
use std::time::Duration;

use dsec_proto::guest::{self, Tick, UseCores};
use dsec_proto::limits::{CHUNK_BYTES, MAX_FNCALL_DATA_BYTES, MAX_FNCALL_FILES, stretched, within};
use dsec_proto::message::{Chunk, Exec, Exit, Part, PartKind, ReadFile, Status, Stream};
use dsec_proto::shard::Permit;
use dsec_proto::{Body, Code, Fault, Result, project};
use dsec_sched::gpus::Holder;
use dsec_sched::stall::Outage;
use rustix::io::Errno;

use super::plan::Plan;
use super::pool::Loan;
use super::spool::{Caller, Spool};
use super::wire::lost;
use crate::config::fncall::StepLimits;
use crate::config::language::check_path;
use crate::gpus::Lease;
use crate::host::Host;
use crate::stopwatch::{self, Stopwatch, sample};

const KILLED: i32 = 128 + 9;

/// How long a container may stay silent past its time, which holds up a permit.
const GRACE: Duration = Duration::from_secs(60);

/// The most that a container may ask for, to take the output of what its step has left running.
const LONGEST_OUTPUT_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Exchange<'a, 'b, S: Caller> {
    pub host: &'a Host,
    pub spool: &'a mut Spool<'b, S>,
    pub plan: &'a Plan,
    pub loan: Loan,
}

/// How a step was held back.
#[derive(Default)]
struct Stall {
    time: Duration,
    worst_outage: Outage,
}

impl<S: Caller> Exchange<'_, '_, S> {
    /// Passes on the code, and then the caller's stdin and files.
    pub async fn load(&mut self, permit: &Permit) -> Result<()> {
        let (wire, file) = (&mut self.loan.container().wire, &self.plan.language.file);
        let cores = self.host.settings.cores_of(permit).into_iter().filter_map(|core| core.try_into().ok());
        wire.send(UseCores { permit: permit.number, cores: cores.collect() }).await?;
        wire.send(Part { kind: PartKind::File, path: Some(file.clone()) }).await?;
        for data in self.plan.request.code.as_bytes().chunks(CHUNK_BYTES) {
            wire.send(Chunk { stream: Stream::Data, data: data.to_vec() }).await?;
        }

        let (mut parts, mut bytes) = (HashSet::new(), 0);
        loop {
            match self.spool.receive().await? {
                Body::Part(part) => {
                    let path = match *part {
                        Part { kind: PartKind::Stdin, .. } => None,
                        Part { kind: PartKind::File, path: Some(path) } => Some(check_path("files", &path)?),
                        _ => return Err(Fault::protocol("a call's input is its stdin and its files")),
                    };
                    if path.as_ref() == Some(file) {
                        return Err(Fault::invalid(format!("files: '{file}' is where the code goes")));
                    }
                    if let Some(path) = parts.replace(path.clone()) {
                        return Err(Fault::invalid(format!(
                            "'{}' is given twice",
                            path.as_deref().unwrap_or("stdin")
                        )));
                    }
                    let files = parts.len() - usize::from(parts.contains(&None));
                    within("the number of files", files, 0..=MAX_FNCALL_FILES)?;
                    wire.send(Part { kind: PartKind::File, path }).await?;
                }
                Body::Chunk(chunk) if !parts.is_empty() => {
                    bytes += chunk.data.len();
                    within("the size of stdin and files in bytes", bytes, 0..=MAX_FNCALL_DATA_BYTES)?;
                    wire.send(*chunk).await?;
                }
                Body::EndOfInput(_) => return Ok(()),
                other => return Err(other.unexpected()),
            }
        }
    }

    /// `patience` is how long it may wait for its GPUs.
    pub async fn run(&mut self, patience: Duration) -> Result<()> {
        let Plan { language, limits, request, .. } = self.plan;
        let is_compiled = match &language.compile {
            Some(argv) => self.step(PartKind::Compile, argv, limits.compile).await?,
            None => true,
        };
        if is_compiled {
            if request.gpus > 0 {
                Box::pin(self.take_gpus(patience)).await?;
            }
            self.step(PartKind::Run, &language.run(&request.code), limits.run).await?;
        }
        self.fetch().await
    }

    async fn take_gpus(&mut self, patience: Duration) -> Result<()> {
        let (Host { gpus, timer, .. }, request) = (self.host, &self.plan.request);
        let holder = if request.gpu_exclusive { Holder::ExclusiveCall } else { Holder::SharingCall };
        let taken = gpus.take(
            timer,
            project::of(self.spool.call),
            (request.gpus, holder),
            Some(timer.now() + patience),
        );
        let late =
            || Fault::new(Code::Overloaded, "the call got no GPU within its queue_timeout: all were taken");
        let lease = taken.await?.ok_or_else(late)?;
        let files = gpus.device_files(&lease.numbers).await?;
        self.loan.container().give_gpus(lease, &files)
    }

    /// Returns whether it succeeded.
    async fn step(&mut self, kind: PartKind, argv: &[String], limits: StepLimits) -> Result<bool> {
        let cgroup = self.plan.limits.of_cgroup(limits, &self.host.settings);
        let mut part = Some(Part { kind, path: None });
        let exit = if self.loan.container().slot.limit(cgroup).await? {
            let gpus = self.loan.container().gpus.as_ref();
            let exec = Exec {
                env: gpus.map(|lease| self.host.gpus.own_env(&lease.numbers)).unwrap_or_default(),
                argv: Some(argv.to_vec()),
                timeout_s: Some(limits.timeout.as_secs_f64()),
                stdin: kind == PartKind::Run,
                max_output_bytes: self.plan.request.max_output_bytes,
                ..Exec::default()
            };
            self.execute(exec, limits.timeout, &mut part).await?
        } else if kind == PartKind::Compile || self.plan.language.compile.is_none() {
            // Nothing of this call has run. Its slot is not used again.
            return Err(Fault::new(Code::Unavailable, "an earlier function call's memory was not yet free"));
        } else {
            // What the compiler wrote is in memory, and is over the run's limit already.
            Exit { status: Status::OutOfMemory, exit_code: KILLED, ..Exit::default() }
        };
        let succeeded = exit.status == Status::Exited && exit.exit_code == 0;
        self.answer(&mut part, exit.into()).await.map(|()| succeeded)
    }

    async fn execute(&mut self, exec: Exec, timeout: Duration, part: &mut Option<Part>) -> Result<Exit> {
        let before = self.loan.container().slot.shortages()?;
        self.loan.container().wire.send(exec).await?;
        let timed = self.time_step(timeout).await;
        let gpus = self.loan.container().gpus.as_ref();
        let shared_gpu = gpus.is_some_and(Lease::was_shared);
        if let Some(lease) = gpus {
            Box::pin(self.host.gpus.check(&self.host.timer, &lease.numbers)).await?;
        }
        let (mut next, stall) = timed?;
        let mut bytes = 0;
        let mut exit = loop {
            match next {
                Body::Chunk(chunk) if bytes + chunk.data.len() <= 2 * self.plan.output_cap_bytes => {
                    bytes += chunk.data.len();
                    self.answer(part, Body::Chunk(chunk)).await?;
                }
                other => break Exit::try_from(other)?,
            }
            next = self.hear().await?;
        };

        let after = self.loan.container().slot.shortages()?;
        if after.memory.by_host {
            return Err(Fault::new(
                Code::Unavailable,
                "the node ran out of memory, and killed the function call",
            ));
        }
        self.loan.pool.check_layers()?;
        exit.pids_limit_reached = after.refused_forks > before.refused_forks;
        exit.shared_gpu = shared_gpu;
        exit.stalled_s = stall.time.as_secs_f64();
        let has_failed = exit.exit_code != 0 && exit.status != Status::TimedOut;
        if stall.worst_outage == Outage::GivenUp || (has_failed && stall.worst_outage == Outage::Waiting) {
            return Err(stopwatch::store_was_away());
        }
        if has_failed && after.memory.kills > before.memory.kills {
            // Whatever the code: a compiler driver reports its killed child with a plain 1.
            exit.status = Status::OutOfMemory;
        }
        Ok(exit)
    }

    /// Runs the step's [fair clock](dsec_sched::stall) until the container answers, which it does at the step's end.
    async fn time_step(&mut self, timeout: Duration) -> Result<(Body, Stall)> {
        let (host, start) = (self.host, self.host.timer.now());
        let mut stopwatch = Stopwatch::new(f64::from(self.plan.limits.cpu_millis) / 1000.0, start);
        let (mut pause, mut counted) = (stopwatch::first_sample(Some(timeout)), Duration::ZERO);
        let (mut stall, mut grace_ends) = (Stall::default(), None);
        while host.timer.now() < start + stretched(timeout) + GRACE {
            let heard =
                host.timer.before(host.timer.now() + pause, self.loan.container().wire.receive()).await;
            if heard.is_none() || stall.worst_outage == Outage::Waiting {
                let activity = self.loan.container().slot.activity(host).await?;
                let lap = stopwatch.lap(host.timer.now(), &sample(activity, Some(&self.loan.pool.layers)));
                counted += lap.counted;
                stall.time += lap.held_for_cpu + lap.held_for_store;
                stall.worst_outage = stall.worst_outage.max(lap.outage);
            }
            match heard.transpose()? {
                Some(guest::Body::Due(due)) if grace_ends.is_none() => {
                    let grace = Duration::try_from_secs_f64(due.in_s.unwrap_or_default()).unwrap_or_default();
                    // The next lap reaches back to before the grace began.
                    grace_ends = Some(
                        counted + stopwatch.unjudged(host.timer.now()) + grace.min(LONGEST_OUTPUT_GRACE),
                    );
                }
                Some(answer) => return Ok((answer.try_into()?, stall)),
                None => {}
            }
            let due_at = grace_ends.unwrap_or(timeout);
            if counted >= due_at {
                self.loan.container().wire.send(Tick { counted_s: counted.as_secs_f64() }).await?;
            }
            pause = stopwatch.period(host.timer.now(), Some(timeout), due_at.checked_sub(counted));
        }
        Err(lost())
    }

    async fn fetch(&mut self) -> Result<()> {
        let (mut bytes, mut seen) = (0, HashSet::new());
        for asked in self.plan.request.fetch_files.iter().filter(|path| seen.insert(*path)) {
            let wire = &mut self.loan.container().wire;
            wire.send(ReadFile { path: check_path("fetch_files", asked)?, ..ReadFile::default() }).await?;
            loop {
                let body = match self.hear().await? {
                    Body::Part(_) => Part { kind: PartKind::File, path: Some(asked.clone()) }.into(),
                    Body::Chunk(chunk) if bytes + chunk.data.len() > MAX_FNCALL_DATA_BYTES => {
                        let what = format!("fetch_files are over {MAX_FNCALL_DATA_BYTES} bytes at '{asked}'");
                        return Err(Fault::file(what, &Errno::FBIG.into()));
                    }
                    Body::Chunk(chunk) => {
                        bytes += chunk.data.len();
                        Body::Chunk(chunk)
                    }
                    Body::Done(_) => break,
                    other => return Err(other.unexpected()),
                };
                self.answer(&mut None, body).await?;
            }
        }
        Ok(())
    }

    async fn hear(&mut self) -> Result<Body> {
        let timer = &self.host.timer;
        let heard = timer.before(timer.now() + GRACE, self.loan.container().wire.receive()).await;
        heard.unwrap_or_else(|| Err(lost()))?.try_into()
    }

    /// `heading` goes ahead of the first message that belongs under it.
    async fn answer(&mut self, heading: &mut Option<Part>, body: Body) -> Result<()> {
        if let Some(part) = heading.take() {
            self.spool.send(part.into()).await?;
        }
        self.spool.send(body).await
    }
}
