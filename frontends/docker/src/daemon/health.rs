//! Health checks, on Docker's schedule. Each has a fair timeout, and one that the platform has failed does not count.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::limits::MAX_CHECK_OUTPUT_BYTES;
use dsec_proto::message::{Exec, JobOptions};
use dsec_sdk::{Blame, Follow, JobEvent};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::Daemon;
use super::container::{Container, Status};
use crate::failure::{Failure, Result};
use crate::spec::config::Health;
use crate::time::{now_unix_s, rfc3339, since_epoch};

const SECOND_NS: u64 = 1_000_000_000;

/// The results that an inspect shows.
const KEPT_RESULTS: usize = 5;

impl Daemon {
    /// Its state says `starting` by the time that this returns. The first check of one that `is_adopted` comes at once.
    pub(super) fn check_health(
        self: Rc<Self>,
        container: Rc<Container>,
        is_adopted: bool,
    ) -> Option<impl Future<Output = ()>> {
        let (argv, own) = {
            let config = &container.record().config;
            (config.health_argv()?, config.healthcheck.clone()?)
        };
        let (interval, start_interval) = (30 * SECOND_NS, 5 * SECOND_NS);
        let health =
            own.over(Health { interval, timeout: interval, start_interval, retries: 3, ..Health::default() });
        let (mut status, mut failures, mut log) = ("starting", 0, Vec::new());
        let show = |container: &Container, status, failures, log: &[Value]| {
            container.state.send_modify(|state| {
                state.health = Some(json!({ "Status": status, "FailingStreak": failures, "Log": log }))
            });
        };
        show(&container, status, failures, &log);
        let started_unix_s = container.state.borrow().started_unix_s;
        let is_early = move |status| {
            status == "starting"
                && since_epoch(now_unix_s() - started_unix_s).as_nanos() < health.start_period.into()
        };
        Some(async move {
            for is_first in [true].into_iter().chain(std::iter::repeat(false)) {
                if !(is_first && is_adopted) {
                    let wait = if is_early(status) {
                        health.start_interval.min(health.interval)
                    } else {
                        health.interval
                    };
                    sleep(Duration::from_nanos(wait)).await;
                }
                let (is_excused, start) = (is_early(status), now_unix_s());
                let (exit_code, output) =
                    match probe(&container, &argv, Duration::from_nanos(health.timeout)).await {
                        Ok(result) => result,
                        Err(failure)
                            if failure.blame == Blame::Platform || container.status() != Status::Running =>
                        {
                            continue;
                        }
                        Err(failure) => (-1, failure.message),
                    };
                failures = if exit_code == 0 { 0 } else { failures + u32::from(!is_excused) };
                let new = if exit_code == 0 {
                    "healthy"
                } else if failures >= health.retries {
                    "unhealthy"
                } else {
                    status
                };
                log.drain(..log.len().saturating_sub(KEPT_RESULTS - 1));
                log.push(json!({ "Start": rfc3339(start), "End": rfc3339(now_unix_s()), "ExitCode": exit_code, "Output": output }));
                show(&container, new, failures, &log);
                if std::mem::replace(&mut status, new) != new {
                    self.tell(&container, &format!("health_status: {new}"), &[]);
                }
            }
        })
    }
}

async fn probe(container: &Container, argv: &[String], timeout: Duration) -> Result<(i32, String)> {
    let awake = container.awake.read().await;
    if container.status() != Status::Running {
        return Err(Failure::conflict("it is paused"));
    }
    let command = Exec { argv: Some(argv.into()), timeout_s: Some(timeout.as_secs_f64()), ..Exec::default() };
    let options = JobOptions { awaits_follower: true, ..JobOptions::default() };
    let job = container.sandbox.job(container.sandbox.spawn_job(command, options).await?.number);
    let (mut stream, mut output) =
        (job.follow(Follow { offset: Some(0), ..Follow::default() }).await?, Vec::new());
    drop(awake);
    loop {
        match stream.next_event().await? {
            JobEvent::Output(more) => {
                output.extend(more.data.into_iter().take(MAX_CHECK_OUTPUT_BYTES - output.len()))
            }
            JobEvent::End(job) => {
                return Ok((
                    job.exit.map_or(1, |exit| exit.exit_code),
                    String::from_utf8_lossy(&output).into(),
                ));
            }
        }
    }
}
