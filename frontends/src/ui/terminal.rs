//! A terminal is a job, so it is no step of the trajectory and does not change a rollout's outcome. Its output is the
//! body of one reply, and its shell is killed when the browser drops that.

use std::io;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dsec_proto::message::{Exec, JobOptions, Pair, TerminalSize};
use dsec_sdk::{Client, Follow, JobEvent, Sandbox};
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::error::{Error, Result};
use crate::cleanup::Cleanup;
use crate::http::body::Body;
use crate::http::reply::{self, Reply};

const BASH_OR_SH: [&str; 3] = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec /bin/sh"];

/// Tells the page the job's number.
const JOB_HEADER: &str = "dsec-job";

/// How often a paused sandbox is looked at while it has a shell that is to be killed.
const PAUSED_PERIOD: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Open {
    sandbox: String,
    rows: u16,
    columns: u16,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Keys {
    sandbox: String,
    job: u64,
    base64: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resize {
    sandbox: String,
    job: u64,
    rows: u16,
    columns: u16,
}

pub async fn open(client: &Client, Open { sandbox, rows, columns }: Open) -> Result<Reply> {
    let sandbox = client.sandbox(sandbox);
    let command = Exec {
        argv: Some(BASH_OR_SH.map(str::to_owned).into()),
        env: vec![Pair::new("TERM", "xterm-256color")],
        stdin: true,
        terminal: Some(TerminalSize { rows, columns }.into()),
        ..Exec::default()
    };
    // In a task, so that a shell is killed too if the browser has gone while it was starting.
    let (started, start) = oneshot::channel();
    tokio::spawn(async move {
        let info = sandbox.spawn_job(command, JobOptions::default()).await;
        let guarded = |number| (sandbox.job(number), Cleanup::new(kill(sandbox.clone(), number)));
        let _ = started.send(info.map(|info| guarded(info.number)));
    });
    let (job, cleanup) = start.await.map_err(dsec_proto::Fault::internal)??;

    // Only typing keeps the sandbox awake, so that a forgotten tab does not.
    let mut output = job.follow(Follow { offset: Some(0), is_passive: true, ..Follow::default() }).await?;
    let body = Body::stream(|sink| async move {
        while let JobEvent::Output(piece) = output.next_event().await.map_err(io::Error::other)? {
            sink.send(piece.data).await;
        }
        cleanup.cancel();
        Ok(())
    });
    let mut reply = reply::of_type("application/octet-stream", StatusCode::OK, body);
    reply.headers_mut().insert(JOB_HEADER, job.number().into());
    Ok(reply)
}

pub async fn write(client: &Client, Keys { sandbox, job, base64 }: Keys) -> Result<Value> {
    let keys = BASE64_STANDARD.decode(base64).map_err(|error| Error::invalid(format!("base64: {error}")))?;
    client.sandbox(sandbox).job(job).write_stdin(&keys).await?;
    Ok(Value::Null)
}

/// A window that changes its size wakes no sandbox.
pub async fn resize(client: &Client, Resize { sandbox, job, rows, columns }: Resize) -> Result<Value> {
    let sandbox = client.sandbox(sandbox);
    let is_awake = !is_paused(&sandbox).await?;
    if is_awake {
        sandbox.job(job).resize(rows, columns).await?;
    }
    Ok(is_awake.into())
}

/// A signal would wake a paused sandbox, so it waits for that.
async fn kill(sandbox: Sandbox, job: u64) -> dsec_sdk::Result<()> {
    while is_paused(&sandbox).await? {
        sleep(PAUSED_PERIOD).await;
    }
    sandbox.job(job).signal(libc::SIGKILL).await
}

async fn is_paused(sandbox: &Sandbox) -> dsec_sdk::Result<bool> {
    Ok(sandbox.info().await?.state == "paused")
}
