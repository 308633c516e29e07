//! Starting, stopping and pausing a container.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{Exec, JobOptions, TerminalSize};
use dsec_proto::process::signal_number;
use tokio::time::timeout;

use super::container::{Container, Status};
use super::{Daemon, ports};
use crate::failure::{Failure, Result};

/// What `docker logs` can show: the latest so much.
const LOG_BYTES: u64 = 16 << 20;

const DEFAULT_STOP_TIMEOUT_S: i64 = 10;

const NOT_STARTED: i32 = 128;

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

    pub(super) async fn launch(self: &Rc<Self>, container: &Rc<Container>, restart_count: u32) -> Result<()> {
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
