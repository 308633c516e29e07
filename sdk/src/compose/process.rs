//! A service's keys about its main process.

use std::time::Duration;

use dsec_proto::Result;
use dsec_proto::message::{HealthCheck, MainProcess};
use dsec_proto::process::{Restart, signal_number};

use super::field::Field;
use super::words;

/// Gives whether it is one of them.
pub fn read(key: &str, field: &Field, main: &mut MainProcess, warnings: &mut Vec<String>) -> Result<bool> {
    match key {
        "command" => main.command = Some(argv(field, warnings)?),
        "entrypoint" => main.entrypoint = Some(argv(field, warnings)?),
        "healthcheck" => main.health_check = Some(health_check(field)?.into()),
        "stop_grace_period" => {
            main.stop_timeout_s = Some(Duration::from_nanos(field.nanoseconds()?).as_secs_f64())
        }
        "stop_signal" => {
            signal_number(field.text()?).map_err(|why| field.error(why))?;
            main.stop_signal = Some(field.string()?);
        }
        "restart" if field.is_empty() => {}
        "restart" => {
            Restart::parse(field.text()?).map_err(|why| field.error(why))?;
            main.restart.get_or_insert(field.string()?);
        }
        "tty" => main.tty = field.flag()?,
        "stdin_open" => main.stdin_open = field.flag()?,
        _ => return Ok(false),
    }
    Ok(true)
}

/// That of `deploy`, as `restart` would have it.
pub fn restart_policy(policy: &Field) -> Result<String> {
    let (mut condition, mut attempts) = ("any", 0_u32);
    for (key, field) in policy.settings()? {
        match key {
            "condition" => condition = field.only(&["none", "on-failure", "any"]).and(field.text())?,
            "max_attempts" => attempts = field.number()?,
            // Only a swarm heeds these.
            "delay" | "window" => {}
            _ => return Err(field.unread(key, "")),
        }
    }
    Ok(match condition {
        "none" => "no".into(),
        "any" => "always".into(),
        _ => format!("on-failure:{attempts}"),
    })
}

fn argv(field: &Field, warnings: &mut Vec<String>) -> Result<Vec<String>> {
    let Some(text) = field.node.text() else { return field.strings() };
    let (words, rest) = words::split(text).map_err(|why| field.error(why))?;
    if !rest.is_empty() {
        warnings.push(
            field.about(format_args!("no shell runs it, so as under Docker it ends at the first {rest:.1}")),
        );
    }
    Ok(words)
}

fn health_check(written: &Field) -> Result<HealthCheck> {
    let (mut check, mut is_disabled) = (HealthCheck::default(), false);
    for (key, field) in written.settings()? {
        match (key, field.node.text()) {
            ("test", Some(script)) => check.test = vec!["CMD-SHELL".into(), script.into()],
            ("test", None) => check.test = field.strings()?,
            ("interval", _) => check.interval_ns = field.nanoseconds()?,
            ("timeout", _) => check.timeout_ns = field.nanoseconds()?,
            ("start_period", _) => check.start_period_ns = field.nanoseconds()?,
            ("start_interval", _) => check.start_interval_ns = field.nanoseconds()?,
            ("retries", _) => check.retries = field.number()?,
            ("disable", _) => is_disabled = field.flag()?,
            _ => return Err(field.unread(key, "")),
        }
    }
    Ok(if is_disabled { HealthCheck { test: vec!["NONE".into()], ..HealthCheck::default() } } else { check })
}
