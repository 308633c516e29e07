//! Health checks. They run only while someone waits for the verdict, and all their times are on the fair clock.
//!
//! Failures count on Docker's schedule. In between, a program that has come to rest is checked too, where only a pass
//! counts. So nobody waits out an interval for a service that is ready.

use std::time::Duration;

use dsec_proto::limits::MAX_CHECK_OUTPUT_BYTES;
use dsec_proto::message::{Exec, HealthCheck};
use dsec_proto::{Fault, Result};

use super::MainProcess;
use super::output::Log;
use crate::allowance::Allowance;
use crate::process::{End, Running};
use crate::rest;

const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

/// Returns once it is healthy, or has failed as often as it may.
pub async fn judge(main: &MainProcess) -> Result<()> {
    let Some(check) = main.options.health_check.as_deref() else {
        main.is_healthy.set(true);
        return Ok(());
    };
    main.is_healthy.set(false);
    let start_period = Allowance::patient(Duration::from_nanos(check.start_period_ns));
    let is_starting = || check.start_period_ns > 0 && !start_period.has_lapsed();
    let (mut failures, mut backoff) = (0, FIRST_BACKOFF);
    while failures < check.retries {
        let early = async {
            loop {
                rest::reached_for_good(&main.current()).await;
                if passes(main, check).await? {
                    return Ok(());
                }
                tokio::time::sleep(backoff).await;
                backoff = LONGEST_BACKOFF.min(backoff * 3 / 2);
            }
        };
        let interval_ns = if is_starting() { check.start_interval_ns } else { check.interval_ns };
        if let Ok(outcome) = Allowance::patient(Duration::from_nanos(interval_ns)).spend_on(early).await {
            return outcome;
        }
        let counts = !is_starting();
        if passes(main, check).await? {
            break;
        }
        failures += u32::from(counts);
    }
    Ok(())
}

async fn passes(main: &MainProcess, check: &HealthCheck) -> Result<bool> {
    let argv =
        check.test.split_first().ok_or_else(|| Fault::invalid("a health check needs a test"))?.1.to_vec();
    let log = Log::new(MAX_CHECK_OUTPUT_BYTES);
    let probe = log.run(&main.runner, &Exec { argv: Some(argv), ..Exec::default() })?;
    let timeout = Duration::from_nanos(check.timeout_ns);
    let ending = Allowance::patient(timeout).spend_on(probe.ended()).await;
    let mut output = log.read();
    match ending {
        Ok(_) => probe.check_faults()?,
        Err(_) => output.extend(format!("dsec: the check took over {timeout:?}\n").bytes()),
    }
    main.check_output.replace(output);
    main.is_healthy.set(ending == Ok(End::Code(0)));
    Ok(main.is_healthy.get())
}
