//! Commands that outlive the calls that start them.
//!
//! ```text
//! Exec or StartJob ──▶ running ──▶ ended ──after a while──▶ gone       The latest leader stays.
//! ```

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};
use std::time::Duration;

use dsec_linux::machine;
use dsec_proto::guest::Call;
use dsec_proto::limits::{DEFAULT_JOB_LOG_BYTES, MAX_JOBS, MAX_KEY_BYTES, MAX_OUTPUT_BYTES, within};
use dsec_proto::message::{
    Chunk, Exec, Exit, FollowJob, JobInfo, JobOptions, JobOutput, Refusal, Started, WriteJob,
};
use dsec_proto::{Code, Fault, Result};
use futures_lite::future;
use tokio::sync::SetOnce;
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::caller::Caller;
use crate::command::{self, refused};
use crate::console::{Console, Log, Reader};
use crate::process::{self, Process, Running};
use crate::runner::Runner;
use crate::{clock, rest};

/// For a client that has lost its connection, and comes back for the result.
const KEPT_FOR: Duration = Duration::from_secs(120);
const MAX_KEPT: usize = 64;

const FOLLOWER_TIMEOUT: Duration = Duration::from_secs(60);

/// So many later jobs can start before the repeat of a start would run it again.
const MAX_ATTEMPTS: usize = 1024;

#[derive(Debug, Default)]
pub struct Jobs {
    held: RefCell<BTreeMap<u64, Rc<Job>>>,
    /// The numbers of those that have ended, in that order.
    ended: RefCell<VecDeque<u64>>,
    leader: Cell<u64>,
    attempts: RefCell<VecDeque<(String, u64)>>,
}

#[derive(Debug)]
struct Job {
    /// As it was at the start.
    info: JobInfo,
    process: Weak<Process>,
    console: Console,
    is_followed: SetOnce<()>,
    started: SetOnce<Result<()>>,
    end: SetOnce<End>,
    /// They are reported once.
    refusals: RefCell<Option<Vec<Refusal>>>,
}

#[derive(Debug)]
struct End {
    outcome: Result<Exit>,
    unix_s: f64,
    offset: u64,
}

impl Jobs {
    /// Starts one, and follows it as any streamed command is.
    pub async fn run(self: &Rc<Self>, runner: &Rc<Runner>, call: &Call, exec: Exec) -> Result<Exit> {
        let job = self.start(runner, exec).map_err(refused)?;
        let (JobInfo { number, pid, start_offset, .. }, log) = (&job.info, &job.console.log);
        let (reader, mut expected) = (log.reader(*start_offset, true), *start_offset);
        job.started.wait().await.clone()?;
        call.send(Started { job: *number, pid: *pid }).await?;
        while let Some(JobOutput { stream, data, offset, .. }) = job.next_output(&reader).await {
            if std::mem::replace(&mut expected, offset + data.len() as u64) != offset {
                return Err(expired("the start of its output"));
            }
            call.send(Chunk { stream, data }).await?;
        }
        job.exit().await
    }

    pub async fn spawn(self: &Rc<Self>, runner: &Rc<Runner>, exec: Exec) -> Result<JobInfo> {
        let job = self.start(runner, exec).map_err(refused)?;
        job.started.wait().await.clone()?;
        Ok(job.describe())
    }

    pub fn has_leader(&self) -> bool {
        self.leader.get() != 0
    }

    pub async fn list(&self, call: &Call) -> Result<()> {
        let jobs: Vec<_> = self.held.borrow().values().cloned().collect();
        for job in jobs {
            call.send(job.describe()).await?;
        }
        Ok(())
    }

    pub async fn follow(&self, call: &Call, request: FollowJob) -> Result<JobInfo> {
        let FollowJob { job, offset, until_end, without_output, is_passive, after_head_start, .. } = request;
        let job = self.find(job)?;
        if let Some(process) = job.process.upgrade().filter(|_| after_head_start && !is_passive) {
            rest::give_head_start(&process).await;
        }
        let (first, log) = (job.describe(), &job.console.log);
        let reader = (!without_output).then(|| log.reader(offset.unwrap_or(first.end_offset), !is_passive));
        if reader.is_some() && !is_passive {
            let _ = job.is_followed.set(());
        }
        call.send(first.clone()).await?;
        while let Some(reader) = &reader
            && let Some(output) =
                if until_end { job.next_output(reader).await } else { reader.next_before(first.end_offset) }
        {
            call.send(output).await?;
        }
        if !until_end && first.ended_unix_s.is_none() {
            return Ok(first);
        }
        let exit = Some(job.exit().await?.into());
        Ok(JobInfo { exit, ..job.describe() })
    }

    /// A job that has ended takes it and drops it.
    pub async fn write(&self, request: WriteJob) -> Result<()> {
        let job = self.find(request.job)?;
        if !job.info.command.stdin {
            return Err(Fault::invalid("the job was started without input"));
        }
        future::or(async { _ = job.end.wait().await }, job.console.write(request)).await;
        Ok(())
    }

    fn find(&self, number: u64) -> Result<Rc<Job>> {
        let found = self.held.borrow().get(&if number == 0 { self.leader.get() } else { number }).cloned();
        found.ok_or_else(|| Fault::new(Code::SessionNotFound, format!("the sandbox has no job {number}")))
    }

    fn start(self: &Rc<Self>, runner: &Rc<Runner>, exec: Exec) -> Result<Rc<Job>> {
        let options = exec.job.clone().ok_or_else(|| Fault::invalid("a job needs its options"))?;
        if let Some((_, number)) = self.attempts.borrow().iter().find(|(it, _)| *it == options.attempt) {
            return self.find(*number).map_err(|_| expired("its result"));
        }
        let exec = Exec { streamed: true, ..exec };
        let log = self.log_for(&options, &exec)?;
        let (watch, process, streams) = command::start(runner, &exec)?;
        let (number, start_offset) = (runner.targets.add(&process), log.end());
        let pid = process.pid().as_raw_pid().cast_unsigned();
        let (command, started_unix_s) = (exec.into(), clock::unix_s());
        let job = Rc::new(Job {
            info: JobInfo { number, pid, command, started_unix_s, start_offset, ..JobInfo::default() },
            process: Rc::downgrade(&process),
            console: Console::new(log),
            is_followed: SetOnce::new(),
            started: SetOnce::new(),
            end: SetOnce::new(),
            refusals: RefCell::default(),
        });
        self.hold(&job, &options);
        if options.awaits_follower {
            let (job, place) = (job.clone(), job.console.log.reader(start_offset, true));
            spawn_local(
                async move { drop((timeout(FOLLOWER_TIMEOUT, job.is_followed.wait()).await, place)) },
            );
        }

        let first_signal =
            (options.is_leader && options.outlasts_signals).then(|| runner.targets.first_signal(number));
        let (all, runner, own) = (self.clone(), runner.clone(), job.clone());
        spawn_local(async move {
            let announce = async {
                let outcome = process.started().await;
                own.started.set(outcome.clone()).map_err(Fault::internal).and(outcome)
            };
            let follow = watch.follow(&runner, Caller::Job(&own.console), &*process, streams, announce);
            let take_the_rest_along = async {
                let mut stopped_by = None;
                if options.is_leader {
                    if let (process::End::Signal(_), Some(signal)) = (process.ended().await, first_signal)
                        && !signal.initialized()
                    {
                        stopped_by = Some(process::End::Signal(*signal.wait().await));
                    }
                    runner.reaper.kill_all_but_helpers().await;
                }
                stopped_by
            };
            let (report, stopped_by) = future::zip(Box::pin(follow), take_the_rest_along).await;
            own.finish(report.map(|report| {
                let exit_code = stopped_by.map_or(report.exit.exit_code, process::End::exit_code);
                Exit { exit_code, ..report.exit }
            }));
            drop((process, own));
            runner.prepare().await;
            if !options.is_leader {
                all.keep_for_a_while(number).await;
            }
        });
        Ok(job)
    }

    fn log_for(&self, options: &JobOptions, exec: &Exec) -> Result<Rc<Log>> {
        let JobOptions { name, attempt, log_bytes, is_leader, .. } = options;
        let longest = attempt.len().max(name.as_ref().map_or(0, String::len));
        within("the length of a job's name or attempt", longest, 1..=MAX_KEY_BYTES)?;
        let log_bytes = usize::try_from(*log_bytes).unwrap_or(usize::MAX);
        within("the size of a job's log in bytes", log_bytes, 0..=MAX_OUTPUT_BYTES)?;
        if exec.session.is_some() || exec.destination.is_some() || exec.mounts.is_some() {
            return Err(Fault::invalid("a job runs in no session, and has no mounts"));
        }
        if self.held.borrow().len() - self.ended.borrow().len() >= MAX_JOBS {
            return Err(
                Fault::new(Code::Overloaded, format!("the sandbox runs {MAX_JOBS} jobs")).by_workload()
            );
        }
        match self.find(0).ok().filter(|_| *is_leader) {
            _ if *is_leader && machine::is_claimed() => {
                Err(Fault::new(Code::Unsupported, "the jobs of a full or privileged VM have no leader"))
            }
            Some(last) if last.end.initialized() => Ok(last.console.log.clone()),
            Some(_) => Err(Fault::new(Code::KeyConflict, "the sandbox's leader is still running")),
            None => Ok(Log::new(if log_bytes == 0 { DEFAULT_JOB_LOG_BYTES } else { log_bytes })),
        }
    }

    fn hold(&self, job: &Rc<Job>, options: &JobOptions) {
        let (number, mut attempts) = (job.info.number, self.attempts.borrow_mut());
        if attempts.len() == MAX_ATTEMPTS {
            attempts.pop_front();
        }
        attempts.push_back((options.attempt.clone(), number));
        if options.is_leader {
            self.held.borrow_mut().remove(&self.leader.replace(number));
        }
        self.held.borrow_mut().insert(number, job.clone());
    }

    async fn keep_for_a_while(self: Rc<Self>, number: u64) {
        let is_only = self.ended.borrow().is_empty();
        self.ended.borrow_mut().push_back(number);
        if self.ended.borrow().len() > MAX_KEPT {
            self.drop_oldest();
        }
        // One task waits for all.
        while is_only && let Some(oldest) = self.oldest_end_unix_s() {
            let age = Duration::try_from_secs_f64(clock::unix_s() - oldest).unwrap_or_default();
            match KEPT_FOR.checked_sub(age) {
                Some(left) => tokio::time::sleep(left).await,
                None => self.drop_oldest(),
            }
        }
    }

    fn oldest_end_unix_s(&self) -> Option<f64> {
        Some(self.held.borrow().get(self.ended.borrow().front()?)?.end.get()?.unix_s)
    }

    fn drop_oldest(&self) {
        if let Some(oldest) = self.ended.borrow_mut().pop_front() {
            self.held.borrow_mut().remove(&oldest);
        }
    }
}

impl Job {
    fn describe(&self) -> JobInfo {
        let end_offset = self.end.get().map_or(self.console.log.end(), |end| end.offset);
        JobInfo { ended_unix_s: self.end.get().map(|end| end.unix_s), end_offset, ..self.info.clone() }
    }

    fn finish(&self, mut outcome: Result<Exit>) {
        self.refusals.replace(outcome.as_mut().ok().and_then(|exit| exit.refusals.take()));
        let _ = self.started.set(outcome.clone().map(drop));
        let _ = self.end.set(End { outcome, unix_s: clock::unix_s(), offset: self.console.log.end() });
    }

    async fn exit(&self) -> Result<Exit> {
        let exit = self.end.wait().await.outcome.clone()?;
        Ok(Exit { refusals: self.refusals.take(), ..exit })
    }

    /// Waits for more, until it has ended.
    async fn next_output(&self, reader: &Reader) -> Option<JobOutput> {
        loop {
            let end = self.end.get();
            match reader.next_before(end.map_or(u64::MAX, |end| end.offset)) {
                None if end.is_none() => {
                    future::or(reader.changed(), async { _ = self.end.wait().await }).await
                }
                next => return next,
            }
        }
    }
}

fn expired(what: &str) -> Fault {
    Fault::new(Code::ResultExpired, format!("the job has been started, but the sandbox no longer has {what}"))
}
