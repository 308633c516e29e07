//! The Process service. Each process is a job, so it outlives its stream, this server and the engine.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use dsec_proto::limits::MAX_SECONDS;
use dsec_proto::message::{Exec, JobOptions, ListJobs, Pair, TerminalSize};
use dsec_sdk::{Follow, Job, JobInfo};
use hyper::body::Incoming;
use serde::Deserialize;
use serde_json::{Value, json};

use super::envelope::Envelopes;
use super::output::follow;
use super::rpc::{self, Timing};
use super::target::Target;
use crate::e2b::error::{Error, Result};
use crate::e2b::input::Input;
use crate::e2b::{json, transfer};
use crate::http::reply::Reply;

/// Of one message in a stream of input.
const MAX_INPUT_MESSAGE_BYTES: usize = 1 << 20;

/// The SDKs send a keep-alive every 50 s.
const INPUT_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Size {
    cols: u16,
    rows: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Empty {}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    process: Selector,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Update {
    process: Selector,
    pty: Option<Pty>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendSignal {
    process: Selector,
    /// A name or a number.
    signal: Value,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendInput {
    process: Selector,
    input: Data,
}

/// In base64.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Data {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
enum InputEvent {
    Start { process: Selector },
    Data { input: Data },
    Keepalive {},
}

pub async fn start(
    target: &Target,
    timing: Timing,
    Start { process, pty, tag, stdin }: Start,
) -> Result<Reply> {
    let has_terminal = pty.is_some();
    let command = Exec {
        cwd: directory(target, process.cwd).await?,
        argv: Some([process.cmd].into_iter().chain(process.args).collect()),
        env: process.envs.into_iter().map(|(name, value)| Pair { name, value }).collect(),
        user: target.is_named.then(|| target.user.spec.clone()),
        // As in envd, the call's timeout ends the process, even one whose client has left.
        timeout_s: timing.timeout.map(|timeout| timeout.as_secs_f64().min(MAX_SECONDS)),
        stdin: has_terminal || stdin != Some(false),
        terminal: pty.map(|Pty { size }| TerminalSize { rows: size.rows, columns: size.cols }.into()),
        ..Exec::default()
    };
    let job =
        target.instance.sandbox().run_job(command, JobOptions { name: tag, ..JobOptions::default() }).await?;
    Ok(follow(job, has_terminal, Timing { timeout: None, ..timing }))
}

/// One that has lately ended still gives its end, for a client that has lost its stream.
pub async fn connect(target: &Target, timing: Timing, asked: Selection) -> Result<Reply> {
    let (job, info) = find(target, &asked.process, |_| true).await?;
    Ok(follow(job.follow(Follow::default()).await?, info.command.terminal.is_some(), timing))
}

pub async fn list(target: &Target, _: Empty) -> Result<Value> {
    let describe = |JobInfo { pid, command, .. }: JobInfo| {
        let (cmd, args) = command.argv.as_deref()?.split_first()?;
        let envs: BTreeMap<_, _> = command.env.iter().map(|pair| (&pair.name, &pair.value)).collect();
        let config = json!({ "cmd": cmd, "args": args, "envs": envs, "cwd": command.cwd });
        Some(json!({ "pid": pid, "config": config, "tag": command.job.as_ref()?.name }))
    };
    Ok(
        json!({ "processes": jobs(target).await?.into_iter().filter(runs).filter_map(describe).collect::<Value>() }),
    )
}

pub async fn update(target: &Target, asked: Update) -> Result<Value> {
    let (job, _) = find(target, &asked.process, runs).await?;
    if let Some(Pty { size }) = asked.pty {
        job.resize(size.rows, size.cols).await?;
    }
    Ok(json!({}))
}

pub async fn send_signal(target: &Target, asked: SendSignal) -> Result<Value> {
    let signals = [("SIGNAL_SIGTERM", libc::SIGTERM), ("SIGNAL_SIGKILL", libc::SIGKILL)];
    let found = signals.into_iter().find(|(name, number)| asked.signal == *name || asked.signal == *number);
    let (_, number) =
        found.ok_or_else(|| Error::unsupported("signal", "it can only be SIGTERM or SIGKILL"))?;
    find(target, &asked.process, runs).await?.0.signal(number).await?;
    Ok(json!({}))
}

pub async fn send_input(target: &Target, asked: SendInput) -> Result<Value> {
    write(&find(target, &asked.process, runs).await?, asked.input).await.map(|()| json!({}))
}

pub async fn stream_input(target: &Target, body: Incoming) -> Result<Reply> {
    let (mut input, mut envelopes) =
        (Input::new(body).patience(INPUT_PATIENCE), Envelopes::new(MAX_INPUT_MESSAGE_BYTES));
    let mut process = None;
    while let Some(piece) = input.next().await? {
        envelopes.feed(&piece);
        while let Some(message) = envelopes.next_message().map_err(Error::invalid)? {
            match (json::parse(message)?, &process) {
                (InputEvent::Start { process: selector }, _) => {
                    process = Some(find(target, &selector, runs).await?)
                }
                (InputEvent::Data { input }, Some(process)) => {
                    target.require_awake().await?;
                    write(process, input).await?;
                }
                (InputEvent::Data { .. }, None) => {
                    return Err(Error::invalid("input must follow a start event"));
                }
                (InputEvent::Keepalive {}, _) => {}
            }
        }
    }
    envelopes.finish().map_err(Error::invalid)?;
    Ok(rpc::whole_stream(&[json!({})], Ok(())))
}

pub async fn close_stdin(target: &Target, asked: Selection) -> Result<Value> {
    let (job, info) = find(target, &asked.process, runs).await?;
    if info.command.terminal.is_some() {
        return Err(Error::invalid("a terminal's input cannot be closed: send it Ctrl-D"));
    }
    job.close_stdin().await?;
    Ok(json!({}))
}

/// By default it is the template's, or else the user's home if that exists.
async fn directory(target: &Target, asked: Option<String>) -> Result<Option<String>> {
    let asked = asked.filter(|path| !path.is_empty());
    if asked.is_none() && target.instance.record.workdir.is_some() {
        return Ok(None);
    }
    let path = target.resolve(asked.as_deref().unwrap_or_default()).await?;
    match target.is_folder(&path).await {
        Ok(true) => Ok(Some(path)),
        Err(error) if error.is_gone || error.status.is_server_error() => Err(error),
        _ if asked.is_none() => Ok(None),
        _ => Err(Error::invalid(format!("the cwd '{path:.512}' is no directory"))),
    }
}

async fn write((job, info): &(Job, JobInfo), data: Data) -> Result<()> {
    let text = match (data, info.command.terminal.is_some()) {
        (Data::Stdin(text), false) | (Data::Pty(text), true) => text,
        (_, true) => return Err(Error::invalid("the process has a terminal, so send its input as `pty`")),
        (_, false) => {
            return Err(Error::invalid("the process has no terminal, so send its input as `stdin`"));
        }
    };
    // Protobuf's JSON allows both alphabets, with or without padding.
    let bytes = BASE64_STANDARD_NO_PAD.decode(text.trim_end_matches('=').replace('-', "+").replace('_', "/"));
    Ok(job
        .write_stdin(&bytes.map_err(|error| Error::invalid(format!("the input is not base64: {error}")))?)
        .await?)
}

fn runs(job: &JobInfo) -> bool {
    job.ended_unix_s.is_none()
}

async fn jobs(target: &Target) -> Result<Vec<JobInfo>> {
    let text_bytes = |JobInfo { command, .. }: &JobInfo| {
        let variables = command.env.iter().flat_map(|pair| [&pair.name, &pair.value]);
        command.argv.iter().flatten().chain(variables).map(|text| size_of::<String>() + text.len()).sum()
    };
    transfer::list(&target.instance.client, ListJobs { sandbox: target.id() }.into(), text_bytes).await
}

/// The latest that is both selected and wanted.
async fn find(
    target: &Target,
    selector: &Selector,
    is_wanted: fn(&JobInfo) -> bool,
) -> Result<(Job, JobInfo)> {
    let is_selected = |job: &JobInfo| match selector {
        Selector::Pid(pid) => job.pid == *pid,
        Selector::Tag(tag) => {
            job.command.job.as_ref().is_some_and(|options| options.name.as_ref() == Some(tag))
        }
    };
    let found = jobs(target).await?.into_iter().rfind(|job| is_selected(job) && is_wanted(job));
    let info = found.ok_or_else(|| Error::not_found("the sandbox has no such process"))?;
    Ok((target.instance.sandbox().job(info.number), info))
}
