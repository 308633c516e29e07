//! A function call's result, as the reply's JSON.

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dsec_sdk::{FnCallOutput, Output, Status};
use serde::Serialize;

#[derive(Serialize)]
pub struct Response<'a> {
    status: &'static str,
    message: String,
    compile_result: Option<Step<'a>>,
    run_result: Option<Step<'a>>,
    executor_pod_name: Option<&'static str>,
    files: BTreeMap<&'a str, String>,
}

#[derive(Serialize)]
struct Step<'a> {
    status: &'static str,
    /// As on an idle node, since some graders hold it against a limit of their own.
    execution_time: f64,
    cpu_seconds: f64,
    stalled_seconds: f64,
    max_rss_bytes: u64,
    return_code: Option<i32>,
    stdout: Cow<'a, str>,
    stderr: Cow<'a, str>,
}

impl<'a> From<&'a FnCallOutput> for Response<'a> {
    fn from(FnCallOutput { compile, run, files, .. }: &'a FnCallOutput) -> Self {
        Self {
            status: if run.as_ref().is_some_and(|run| run.exit.succeeded()) { "Success" } else { "Failed" },
            message: remarks("compiler", compile)
                .chain(remarks("program", run))
                .collect::<Vec<_>>()
                .join("; "),
            compile_result: compile.as_ref().map(Step::from),
            run_result: run.as_ref().map(Step::from),
            executor_pod_name: None,
            files: files.iter().map(|(path, bytes)| (path.as_str(), BASE64_STANDARD.encode(bytes))).collect(),
        }
    }
}

impl<'a> From<&'a Output> for Step<'a> {
    fn from(Output { exit, stdout, stderr, .. }: &'a Output) -> Self {
        let (status, return_code) = match exit.status {
            Status::TimedOut => ("TimeLimitExceeded", None),
            _ => ("Finished", Some(exit.code)),
        };
        Self {
            status,
            execution_time: exit.duration.saturating_sub(exit.stalled).as_secs_f64(),
            cpu_seconds: exit.cpu.as_secs_f64(),
            stalled_seconds: exit.stalled.as_secs_f64(),
            max_rss_bytes: exit.max_rss_bytes,
            return_code,
            stdout: String::from_utf8_lossy(stdout),
            stderr: String::from_utf8_lossy(stderr),
        }
    }
}

/// What a step's result has no field for.
fn remarks(who: &str, step: &Option<Output>) -> impl Iterator<Item = String> {
    let remarks = step.iter().flat_map(|Output { exit, .. }| {
        [
            (exit.status == Status::OutOfMemory, "ran out of memory"),
            (exit.pids_limit_reached, "reached its limit of processes"),
            (exit.truncated, "wrote too much, so the middle of its output is left out"),
        ]
    });
    remarks.filter(|(applies, _)| *applies).map(move |(_, what)| format!("the {who} {what}"))
}
