//! What a sandbox's main process is, from its create and its image, by Docker's rules.

use dsec_proto::limits::{MAX_SECONDS, within};
use dsec_proto::message::{HealthCheck, ImageConfig, MainProcess};
use dsec_proto::process::{Restart, signal_number};
use dsec_proto::{Fault, Result};
use serde_json::{Value, json};

/// Of an entrypoint, a command and a health check together, as Linux takes no longer argument.
const MAX_TEXT_BYTES: usize = 128 * 1024;

const SECOND_NS: u64 = 1_000_000_000;
const DEFAULT_STOP_TIMEOUT_S: f64 = 10.0;

pub(crate) fn check(main: &MainProcess) -> Result<()> {
    let test = main.health_check.iter().flat_map(|check| &check.test);
    let mut texts = main.entrypoint.iter().chain(&main.command).flatten().chain(test);
    let bytes = texts.clone().map(|text| text.len() + 1).sum();
    within("the size of entrypoint, command and health_check in bytes", bytes, 0..=MAX_TEXT_BYTES)?;
    if texts.any(|text| text.contains('\0')) {
        return Err(Fault::invalid("entrypoint, command and health_check cannot hold a NUL byte"));
    }
    let named = |name| move |why| Fault::invalid(format!("{name}: {why}"));
    main.stop_signal.as_deref().map(signal_number).transpose().map_err(named("stop_signal"))?;
    main.restart.as_deref().map(Restart::parse).transpose().map_err(named("restart"))?;
    within("stop_timeout", main.stop_timeout_s.unwrap_or(0.0), 0.0..=MAX_SECONDS).map(drop)
}

/// With all of it filled in, if anything is to run.
pub fn resolve(asked: MainProcess, image: ImageConfig) -> Result<Option<MainProcess>> {
    let is_asked_for = asked.command.is_some();
    let (entrypoint, usual_command) = match asked.entrypoint {
        // The image's command was meant for the image's entrypoint.
        Some(own) if !own.is_empty() => (own, None),
        Some(none) => (none, image.cmd),
        None => (image.entrypoint.unwrap_or_default(), image.cmd),
    };
    // Docker's own way to write that there is none.
    let mut argv = if entrypoint == [""] { Vec::new() } else { entrypoint };
    if is_asked_for || !argv.is_empty() {
        argv.extend(
            asked.command.filter(|command| !command.is_empty()).or(usual_command).unwrap_or_default(),
        );
    }
    if argv.is_empty() {
        return Ok(None);
    }
    let [own, usual] = [asked.health_check, image.health_check].map(|check| *check.unwrap_or_default());
    let main = MainProcess {
        entrypoint: Some(Vec::new()),
        command: Some(argv),
        health_check: health_check(own, usual, image.shell)?.map(Box::new),
        stop_signal: asked.stop_signal.or(image.stop_signal).filter(|signal| !signal.is_empty()),
        stop_timeout_s: asked.stop_timeout_s.or(Some(DEFAULT_STOP_TIMEOUT_S)),
        ..asked
    };
    check(&main).map(|()| Some(main))
}

/// Its test always begins with `CMD`.
fn health_check(
    own: HealthCheck,
    usual: HealthCheck,
    shell: Option<Vec<String>>,
) -> Result<Option<HealthCheck>> {
    let test = if own.test.is_empty() { usual.test } else { own.test };
    let shell = match test.first().map(String::as_str) {
        None | Some("NONE") => return Ok(None),
        Some("CMD") if test.len() > 1 => Vec::new(),
        Some("CMD-SHELL") if test.len() > 1 => {
            shell.filter(|shell| !shell.is_empty()).unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()])
        }
        _ => return Err(Fault::invalid("a health check's test is NONE, or CMD or CMD-SHELL with a command")),
    };
    let first_set = |values: [u64; 3]| values.into_iter().find(|value| *value > 0).unwrap_or(0);
    Ok(Some(HealthCheck {
        test: ["CMD".into()].into_iter().chain(shell).chain(test.into_iter().skip(1)).collect(),
        interval_ns: first_set([own.interval_ns, usual.interval_ns, 30 * SECOND_NS]),
        timeout_ns: first_set([own.timeout_ns, usual.timeout_ns, 30 * SECOND_NS]),
        start_period_ns: first_set([own.start_period_ns, usual.start_period_ns, 0]),
        start_interval_ns: first_set([own.start_interval_ns, usual.start_interval_ns, 5 * SECOND_NS]),
        retries: [own.retries, usual.retries].into_iter().find(|retries| *retries > 0).unwrap_or(3),
    }))
}

#[deny(unused_variables)]
pub(crate) fn for_digest(main: &MainProcess) -> Value {
    let MainProcess {
        entrypoint,
        command,
        health_check,
        stop_signal,
        stop_timeout_s,
        restart,
        tty,
        stdin_open,
    } = main;
    let health_check = health_check.as_deref().map(|check| {
        let HealthCheck { test, interval_ns, timeout_ns, start_period_ns, start_interval_ns, retries } =
            check;
        json!([test, interval_ns, timeout_ns, start_period_ns, start_interval_ns, retries])
    });
    json!([entrypoint, command, health_check, stop_signal, stop_timeout_s, restart, tty, stdin_open])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: Option<&str>) -> Option<Vec<String>> {
        text.map(|text| text.split_whitespace().map(str::to_owned).collect())
    }

    #[test]
    fn what_runs_is_as_under_docker_but_for_a_lone_cmd() {
        for (image_entrypoint, entrypoint, command, runs) in [
            (None, None, None, None),
            (None, None, Some(""), Some("cmd")),
            (None, None, Some("mine"), Some("mine")),
            (Some("entry"), None, None, Some("entry cmd")),
            (Some("entry"), None, Some("mine"), Some("entry mine")),
            (Some("entry"), Some("own"), None, Some("own")),
            (Some("entry"), Some(""), None, None),
            (Some("entry"), Some(""), Some("mine"), Some("mine")),
        ] {
            let image = ImageConfig {
                entrypoint: words(image_entrypoint),
                cmd: words(Some("cmd")),
                ..ImageConfig::default()
            };
            let asked = MainProcess {
                entrypoint: words(entrypoint),
                command: words(command),
                ..MainProcess::default()
            };
            assert_eq!(resolve(asked, image).unwrap().and_then(|main| main.command), words(runs));
        }
    }
}
