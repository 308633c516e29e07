//! What a sandbox runs by itself: its options, and the calls about it.

use std::time::Duration;

use dsec_proto::Link;
use dsec_proto::limits::MAX_LOG_BYTES;
use dsec_proto::message::{self, AwaitMain, Chunk, Condition, MainProcess, MainState, ReadLogs, StopMain};

use crate::sandbox::append;
use crate::{ContainerArgs, Result, Sandbox};

/// As Docker's. What is not set is the image's.
#[derive(Clone, Debug)]
#[must_use]
pub struct HealthCheck(message::HealthCheck);

impl HealthCheck {
    /// It is healthy once this program exits with 0.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let test = ["CMD".into()].into_iter().chain(argv.into_iter().map(Into::into)).collect();
        Self(message::HealthCheck { test, ..message::HealthCheck::default() })
    }

    pub fn interval(self, time: Duration) -> Self {
        Self(message::HealthCheck { interval_ns: nanoseconds(time), ..self.0 })
    }

    pub fn timeout(self, time: Duration) -> Self {
        Self(message::HealthCheck { timeout_ns: nanoseconds(time), ..self.0 })
    }

    /// In which no failure counts.
    pub fn start_period(self, time: Duration) -> Self {
        Self(message::HealthCheck { start_period_ns: nanoseconds(time), ..self.0 })
    }

    /// After so many failures in a row it is unhealthy.
    pub fn retries(self, retries: u32) -> Self {
        Self(message::HealthCheck { retries, ..self.0 })
    }
}

impl ContainerArgs {
    /// In place of the image's. An empty one turns that off.
    pub fn entrypoint(self, argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.with_main(|main| main.entrypoint = Some(argv.into_iter().map(Into::into).collect()))
    }

    /// Starts a main process, even if there is no entrypoint. An empty one stands for the image's.
    pub fn command(self, argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.with_main(|main| main.command = Some(argv.into_iter().map(Into::into).collect()))
    }

    pub fn health_check(self, HealthCheck(check): HealthCheck) -> Self {
        self.with_main(|main| main.health_check = Some(check.into()))
    }

    /// Such as `SIGQUIT`.
    pub fn stop_signal(self, signal: impl Into<String>) -> Self {
        self.with_main(|main| main.stop_signal = Some(signal.into()))
    }

    /// How long a stop waits for the main process after that signal.
    pub fn stop_timeout(self, timeout: Duration) -> Self {
        self.with_main(|main| main.stop_timeout_s = Some(timeout.as_secs_f64()))
    }

    /// `no`, `always`, `on-failure` or `on-failure:N`.
    pub fn restart(self, policy: impl Into<String>) -> Self {
        self.with_main(|main| main.restart = Some(policy.into()))
    }

    fn with_main(mut self, set: impl FnOnce(&mut MainProcess)) -> Self {
        set(self.request.main.get_or_insert_default());
        self
    }
}

impl Sandbox {
    /// What its main process has written to both streams: the first MiB and the last.
    pub async fn logs(&self) -> Result<Vec<u8>> {
        let read = |link: Link, _| async move {
            let (call, mut logs) = (link.call(ReadLogs { sandbox: self.id().to_owned() }).await?, Vec::new());
            while let Some(Chunk { data, .. }) = call.next_item().await? {
                append(&mut logs, &data, MAX_LOG_BYTES)?;
            }
            Ok(logs)
        };
        self.client().retry(read).await
    }

    /// Its main process's exit code, or `None` if that still runs after `timeout`.
    pub async fn wait(&self, timeout: Option<Duration>) -> Result<Option<i32>> {
        Ok(self.await_main(Condition::Completed, timeout).await?.exit_code)
    }

    /// Gives `false` if the main process ends, its check runs out of retries, or the time is up.
    pub async fn wait_until_healthy(&self, timeout: Option<Duration>) -> Result<bool> {
        Ok(self.await_main(Condition::Healthy, timeout).await?.is_healthy)
    }

    /// As `docker stop`: asks the main process to end, and then kills every process. The files stay, and so does its group.
    pub async fn stop_processes(&self) -> Result<()> {
        self.client()
            .ask::<MainState>(StopMain { sandbox: self.id().to_owned(), kills_all: true })
            .await
            .map(drop)
    }

    async fn await_main(&self, condition: Condition, timeout: Option<Duration>) -> Result<MainState> {
        let timeout_s = timeout.map(|timeout| timeout.as_secs_f64());
        self.client().ask(AwaitMain { sandbox: self.id().to_owned(), condition, timeout_s }).await
    }
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}
