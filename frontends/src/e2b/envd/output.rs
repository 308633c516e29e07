//! A process's stream of events: its start, its output and its end.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dsec_proto::message::{Exit, Status, Stream};
use dsec_sdk::{JobEvent, JobInfo, JobStream};
use hyper::StatusCode;
use serde_json::{Value, json};

use super::rpc::{self, Timing};
use crate::e2b::error::{Error, Result};
use crate::http::reply::Reply;

pub fn follow(mut job: JobStream, has_terminal: bool, timing: Timing) -> Reply {
    let event = |kind: &str, fields: Value| json!({ "event": { kind: fields } });
    rpc::stream(timing, event("keepalive", json!({})), |messages| async move {
        messages.send(event("start", json!({ "pid": job.info().pid }))).await;
        loop {
            let output = match job.next_event().await? {
                JobEvent::Output(output) => output,
                JobEvent::End(JobInfo { exit, .. }) => {
                    let exit = exit.ok_or_else(|| Error::of_platform("the command has no exit"))?;
                    messages.send(event("end", ending(&exit)?)).await;
                    return Ok(());
                }
            };
            let stream = match output.stream {
                _ if has_terminal => "pty",
                Stream::Stderr => "stderr",
                _ => "stdout",
            };
            messages.send(event("data", json!({ stream: BASE64_STANDARD.encode(output.data) }))).await;
        }
    })
}

/// As in envd, a process that a signal has ended has the code -1.
fn ending(&Exit { status, exit_code, .. }: &Exit) -> Result<Value> {
    let (code, text) = match status {
        Status::Exited => (exit_code, format!("exit status {exit_code}")),
        Status::TimedOut => {
            return Err(Error::new(StatusCode::GATEWAY_TIMEOUT, "the command was killed at its timeout"));
        }
        Status::OutOfMemory => (-1, "signal: killed, as the sandbox ran out of memory".into()),
        _ => (-1, format!("signal: {}", exit_code.saturating_sub(128))),
    };
    Ok(
        json!({ "exitCode": code, "exited": code >= 0, "status": text, "error": (code != 0).then_some(&text) }),
    )
}
