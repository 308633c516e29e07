//! What goes on beside a container's process, and what follows when that ends.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{self, JobInfo};
use dsec_proto::process::Restart;
use dsec_sdk::{Blame, ErrorKind, Follow};
use tokio::net::TcpListener;
use tokio::task::spawn_local;
use tokio::time::sleep;
use tracing::warn;

use super::container::{Container, State, Status};
use super::{Daemon, ports};
use crate::failure::{Failure, Result};
use crate::spec::ports::Binding;
use crate::time::{now_unix_s, since_epoch};

pub const KILLED: i32 = 128 + libc::SIGKILL;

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
    pub(super) async fn note_end(
        &self,
        container: &Container,
        job: u64,
        outcome: Result<(i32, bool)>,
        unix_s: f64,
    ) {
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
