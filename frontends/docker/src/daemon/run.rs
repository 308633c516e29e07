//! Starting, stopping and removing a container, and what follows when its process ends.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{self, Exec, JobInfo, JobOptions, TerminalSize};
use dsec_proto::process::{Restart, signal_number};
use dsec_sdk::{Blame, ErrorKind, Follow};
use tokio::net::TcpListener;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::container::{Container, State, Status};
use super::{Daemon, ports};
use crate::failure::{Failure, Result};
use crate::spec::ports::Binding;
use crate::time::{now_unix_s, since_epoch};

/// What `docker logs` can show: the latest so much.
const LOG_BYTES: u64 = 16 << 20;

const DEFAULT_STOP_TIMEOUT_S: i64 = 10;
const KILLED: i32 = 128 + libc::SIGKILL;

const NOT_STARTED: i32 = 128;

/// How long a removal waits for a client that is attached, and slow.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// No process can exit with it.
const NO_EXIT_CODE: i32 = -1;

/// The wait before a restart doubles, as under Docker, and starts over after a run that has lasted.
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
const LASTING_RUN: Duration = Duration::from_secs(10);

const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Follows a leader to its end, and keeps no sandbox awake.
pub const WATCH: Follow = Follow { offset: None, so_far: false, without_output: true, is_passive: true };

impl Daemon {
    /// Gives false if it was running already.
    pub async fn start(self: &Rc<Self>, container: &Rc<Container>) -> Result<bool> {
        let _turn = container.turn.lock().await;
        match container.status() {
            Status::Paused => Err(Failure::conflict("cannot start a paused container, try unpause instead")),
            Status::Running => Ok(false),
            _ => match self.launch(container, 0).await {
                Ok(()) => Ok(true),
                Err(failure) => self.note_failed_start(container, &failure).await.and(Err(failure)),
            },
        }
    }

    /// Clients wait for its end, or its removal, all the same.
    async fn note_failed_start(&self, container: &Container, failure: &Failure) -> Result<()> {
        container.check_present()?;
        container
            .state
            .send_modify(|state| (state.exit_code, state.error) = (NOT_STARTED, Some(failure.clone())));
        container.ends.send_replace(container.state.borrow().clone());
        let removes_itself = container.record().behaviour.auto_remove;
        if removes_itself { self.destroy(container, true).await } else { Ok(()) }
    }

    /// Gives false if it was not running. A negative timeout is none.
    pub async fn stop(
        &self,
        container: &Container,
        signal: Option<&str>,
        timeout_s: Option<i64>,
    ) -> Result<bool> {
        let (_turn, was_running) = (container.turn.lock().await, container.status().is_running());
        if was_running {
            self.halt(container, signal, timeout_s).await?;
            self.tell(container, "stop", &[]);
        }
        Ok(was_running)
    }

    pub async fn restart(
        self: &Rc<Self>,
        container: &Rc<Container>,
        signal: Option<&str>,
        timeout_s: Option<i64>,
    ) -> Result<()> {
        let _turn = container.turn.lock().await;
        self.halt(container, signal, timeout_s).await?;
        self.launch(container, 0).await?;
        self.tell(container, "restart", &[]);
        Ok(())
    }

    /// It takes no turn, so that it can cut a stop short.
    pub async fn kill(&self, container: &Container, signal: &str) -> Result<()> {
        let (number, job) = (signal_number(signal).map_err(Failure::invalid)?, container.state.borrow().job);
        if !container.status().is_running() {
            return container.check_running();
        }
        let stop_signal =
            container.record().config.stop_signal.as_deref().map_or(Ok(libc::SIGTERM), signal_number);
        if number == libc::SIGKILL || Ok(number) == stop_signal {
            mark_stopped(container).await?;
        }
        self.signal(container, number).await?;
        if number == libc::SIGKILL {
            container.until(|state| state.ended_job >= job).await;
        }
        Ok(())
    }

    pub async fn set_paused(&self, container: &Container, is_paused: bool) -> Result<()> {
        let (_turn, _alone) = (container.turn.lock().await, container.awake.write().await);
        if is_paused {
            container.check_running()?;
            container.sandbox.pause().await?;
        } else if container.status() == Status::Paused {
            container.sandbox.resume().await?;
        } else {
            return Err(Failure::conflict(format!("Container {} is not paused", container.id)));
        }
        let status = if is_paused { Status::Paused } else { Status::Running };
        container.state.send_modify(|state| {
            state.status = if state.status.has_process() { status } else { state.status }
        });
        self.tell(container, if is_paused { "pause" } else { "unpause" }, &[]);
        Ok(())
    }

    pub async fn remove(&self, container: &Container, is_forced: bool, with_volumes: bool) -> Result<()> {
        let status = container.status();
        if status.is_running() && !is_forced {
            let (name, status) = (container.name(), status.name());
            return Err(Failure::conflict(format!(
                "cannot remove container \"/{name}\": container is {status}: stop the container before removing or force remove"
            )));
        }
        // A stop may hold the turn for as long as the process ignores its signal.
        if status.has_process()
            && (container.turn.try_lock().is_err() || container.readers.receiver_count() > 0)
        {
            let _ = self.kill(container, "KILL").await;
        }
        let _turn = container.turn.lock().await;
        self.destroy(container, with_volumes).await
    }

    async fn destroy(&self, container: &Container, with_volumes: bool) -> Result<()> {
        let before = container.state.borrow().clone();
        if before.status == Status::Removed {
            return Ok(());
        }
        // Ahead of the stop, so that no call that it cuts short takes that for a fault.
        container.state.send_modify(|state| state.is_being_removed = true);
        if container.readers.receiver_count() > 0 {
            let _ = timeout(DRAIN_TIMEOUT, container.readers.closed()).await;
        }
        container.station.leave_all().await;
        if let Err(error) = container.sandbox.stop().await {
            container.state.send_modify(|state| state.is_being_removed = false);
            return Err(error.into());
        }
        if container.status().has_process() {
            self.note_end(container, before.job, Ok((KILLED, false)), now_unix_s()).await;
        }
        container.shares.take();
        container.station.set_leases(Vec::new());
        self.containers.borrow_mut().remove(&container.id);
        self.names.borrow_mut().remove(&container.name());
        let mounts = container.record().mounts.clone();
        for name in mounts.iter().filter_map(|mount| mount.volume()).filter(|_| with_volumes) {
            if self.volumes.find(name).is_ok_and(|volume| volume.is_anonymous())
                && self.users_of_volume(name).is_empty()
            {
                let _ = self.volumes.remove(name).await;
            }
        }
        container.state.send_modify(|state| state.status = Status::Removed);
        self.tell(container, "destroy", &[]);
        Ok(())
    }

    pub fn users_of_volume(&self, name: &str) -> Vec<String> {
        let uses = |container: &Rc<Container>| {
            container.record().mounts.iter().any(|mount| mount.volume() == Some(name))
        };
        self.containers().into_iter().filter(uses).map(|container| container.id.clone()).collect()
    }

    async fn launch(self: &Rc<Self>, container: &Rc<Container>, restart_count: u32) -> Result<()> {
        container.check_present()?;
        let (record, mut published, mut listeners) = (container.record().clone(), Vec::new(), Vec::new());
        for binding in ports::wanted(&record)? {
            let (binding, listener) = ports::listen(&binding).await?;
            published.push(binding.clone());
            listeners.push((binding, listener));
        }
        if (&published, false, restart_count) != (&record.published, record.is_stopped, record.restart_count)
        {
            container
                .update(|it| {
                    (it.published, it.is_stopped, it.restart_count) = (published, false, restart_count)
                })
                .await?;
        }
        let [rows, columns] =
            Some(record.behaviour.console_size).filter(|size| !size.contains(&0)).unwrap_or([24, 80]);
        let command = Exec {
            argv: Some(record.config.argv()),
            stdin: record.config.open_stdin,
            terminal: record.config.tty.then(|| TerminalSize { rows, columns }.into()),
            ..Exec::default()
        };
        let awaits_follower = container.attached.receiver_count() > 0;
        let options = JobOptions {
            log_bytes: LOG_BYTES,
            is_leader: true,
            awaits_follower,
            outlasts_signals: !record.behaviour.has_init && record.config.only_waits(),
            ..JobOptions::default()
        };
        if container.state.borrow().job != 0 {
            self.empty_memory_mounts(container).await?;
        }
        let start = async {
            container.station.join_all().await?;
            Ok(container.sandbox.spawn_job(command, options).await?)
        };
        match start.await {
            Ok(job) => self.supervise(container, &job, listeners, false),
            Err(failure) => {
                container.station.leave_all().await;
                return Err(failure);
            }
        }
        self.tell(container, "start", &[]);
        Ok(())
    }

    /// Takes a run up, that has just begun or that an earlier daemon began.
    pub(super) fn supervise(
        self: &Rc<Self>,
        container: &Rc<Container>,
        job: &JobInfo,
        listeners: Vec<(Binding, TcpListener)>,
        is_adopted: bool,
    ) {
        let status =
            if is_adopted && container.info.state == "paused" { Status::Paused } else { Status::Running };
        container.state.send_modify(|state| {
            let JobInfo { number: job, pid, start_offset, started_unix_s, .. } = *job;
            let (ended_job, finished_unix_s) = (state.ended_job, state.finished_unix_s);
            *state = State {
                status,
                job,
                pid,
                is_in_head_start: !is_adopted,
                start_offset,
                started_unix_s,
                ended_job,
                finished_unix_s,
                ..State::default()
            };
        });
        let mut tasks = container.run_tasks.borrow_mut();
        if !is_adopted {
            let container = container.clone();
            tasks.spawn_local(async move {
                // Whatever fails here, the next call meets too.
                let _ = container.leader().give_head_start().await;
                container.state.send_modify(|state| state.is_in_head_start = false);
            });
        }
        for (Binding { port, .. }, listener) in listeners {
            tasks.spawn_local(ports::forward(container.clone(), listener, port));
        }
        if let Some(checks) = self.clone().check_health(container.clone(), is_adopted) {
            tasks.spawn_local(checks);
        }
        spawn_local(self.clone().await_end(container.clone(), job.number));
    }

    async fn await_end(self: Rc<Self>, container: Rc<Container>, job: u64) {
        let (mut outcome, mut unix_s) = (Ok((KILLED, false)), now_unix_s());
        match follow_to_end(&container, job).await {
            _ if container.state.borrow().is_being_removed => unix_s = now_unix_s(),
            Ok(JobInfo { exit: Some(exit), ended_unix_s, .. }) => {
                let ending = (exit.exit_code, exit.status == message::Status::OutOfMemory);
                (outcome, unix_s) =
                    (container.check_surroundings().await.map(|()| ending), ended_unix_s.unwrap_or(unix_s));
            }
            ended => {
                (outcome, unix_s) =
                    (Err(ended.err().unwrap_or_else(|| Failure::internal("a job has no exit"))), now_unix_s())
            }
        }
        self.note_end(&container, job, outcome, unix_s).await;
        if let Err(failure) = self.act_on_end(&container, job).await {
            warn!(
                container = container.name(),
                reason = failure.message,
                "cannot restart or remove a container"
            );
            container.state.send_modify(|state| {
                (state.status, state.error) = (
                    if state.status == Status::Restarting { Status::Exited } else { state.status },
                    Some(failure),
                );
            });
        }
    }

    /// `outcome` has the exit code, and whether memory ran out.
    async fn note_end(&self, container: &Container, job: u64, outcome: Result<(i32, bool)>, unix_s: f64) {
        let mut tasks = container.run_tasks.take();
        tasks.shutdown().await;
        let is_dead = outcome.is_err() && container.sandbox.jobs().await.is_err();
        // One that has failed stays known, so that the others' results are not trusted either.
        if outcome.is_ok() {
            container.station.leave_all().await;
        }
        let (exit_code, was_out_of_memory) = outcome.clone().unwrap_or((NO_EXIT_CODE, false));
        let restarts = {
            let record = container.record();
            let applies = Restart::parse(&record.behaviour.restart)
                .is_ok_and(|it| it.applies(exit_code, record.restart_count));
            applies && !record.is_stopped && outcome.is_ok()
        };
        let is_news = container.state.send_if_modified(|state| {
            if state.ended_job >= job {
                return false;
            }
            let status = if is_dead {
                Status::Dead
            } else if restarts {
                Status::Restarting
            } else {
                Status::Exited
            };
            let (finished_unix_s, error) = (unix_s, outcome.err());
            *state = State {
                status,
                pid: 0,
                ended_job: job,
                finished_unix_s,
                exit_code,
                was_out_of_memory,
                error,
                ..state.clone()
            };
            true
        });
        if is_news {
            container.ends.send_replace(container.state.borrow().clone());
            was_out_of_memory.then(|| self.tell(container, "oom", &[]));
            self.tell(container, "die", &[("exitCode", exit_code.to_string())]);
        }
    }

    async fn act_on_end(self: &Rc<Self>, container: &Rc<Container>, job: u64) -> Result<()> {
        let state = container.state.borrow().clone();
        if state.status == Status::Restarting {
            let (count, run) =
                (container.record().restart_count, since_epoch(state.finished_unix_s - state.started_unix_s));
            sleep(if run >= LASTING_RUN {
                FIRST_BACKOFF
            } else {
                LONGEST_BACKOFF.min(FIRST_BACKOFF * 2_u32.pow(count.min(16)))
            })
            .await;
            let _turn = container.turn.lock().await;
            if container.status() == Status::Restarting && container.state.borrow().job == job {
                self.launch(container, count.saturating_add(1)).await?;
            }
        } else if container.record().behaviour.auto_remove {
            container.attached.closed().await;
            let _turn = container.turn.lock().await;
            if container.state.borrow().job == job {
                self.destroy(container, true).await?;
            }
        }
        Ok(())
    }

    async fn halt(&self, container: &Container, signal: Option<&str>, timeout_s: Option<i64>) -> Result<()> {
        let config = container.record().config.clone();
        let number = signal_number(signal.or(config.stop_signal.as_deref()).unwrap_or("TERM"))
            .map_err(Failure::invalid)?;
        let patience = timeout_s.or(config.stop_timeout).unwrap_or(DEFAULT_STOP_TIMEOUT_S);
        mark_stopped(container).await?;
        let ended = || container.until(|state| !state.status.has_process());
        if container.status().has_process() {
            self.signal(container, number).await?;
            if timeout(patience.try_into().map_or(Duration::MAX, Duration::from_secs), ended()).await.is_err()
            {
                self.signal(container, libc::SIGKILL).await?;
                ended().await;
            }
        }
        mark_stopped(container).await
    }

    /// It wakes one that is paused.
    async fn signal(&self, container: &Container, number: i32) -> Result<()> {
        container.leader().signal_alone(number).await?;
        container.state.send_if_modified(|state| {
            let was_paused = state.status == Status::Paused;
            state.status = if was_paused { Status::Running } else { state.status };
            was_paused
        });
        self.tell(container, "kill", &[("signal", number.to_string())]);
        Ok(())
    }
}

async fn mark_stopped(container: &Container) -> Result<()> {
    let has_policy = container.record().behaviour.restart != "no";
    if has_policy && !container.record().is_stopped {
        container.update(|record| record.is_stopped = true).await?;
    }
    if container.status() == Status::Restarting {
        container.state.send_modify(|state| state.status = Status::Exited);
        container.ends.send_replace(container.state.borrow().clone());
    }
    Ok(())
}

/// It waits out any time in which the node is away. An error that comes again once the job has ended is its verdict.
async fn follow_to_end(container: &Container, job: u64) -> Result<JobInfo> {
    let mut has_ended = false;
    loop {
        match async { container.sandbox.job(job).follow(WATCH).await?.end().await }.await {
            Err(error)
                if !has_ended
                    && error.blame() == Blame::Platform
                    && error.kind() != ErrorKind::SandboxLost => {}
            outcome => return Ok(outcome?),
        }
        sleep(RETRY_PAUSE).await;
        has_ended = container
            .sandbox
            .job(job)
            .follow(WATCH)
            .await
            .is_ok_and(|stream| stream.info().ended_unix_s.is_some());
    }
}
