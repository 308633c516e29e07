//! `docker stats` and `docker top`.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{ReadUsage, Usage};
use dsec_sdk::{Client, ErrorKind};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::ok;
use crate::daemon::Daemon;
use crate::daemon::container::{Container, Status};
use crate::failure::{Failure, Result};
use crate::http::{self, Reply, Request};
use crate::time::{now_unix_s, rfc3339, since_epoch};

const PERIOD: Duration = Duration::from_secs(1);

/// That `top` shows.
const MAX_PROCESSES: usize = 4096;

pub async fn stats(daemon: &Daemon, container: Rc<Container>, request: &Request) -> Result<Reply> {
    let client = daemon.client.clone();
    let mut last = sample(&client, &container, &Value::Null).await?;
    if request.text("stream").is_some() && !request.flag("stream") {
        if !request.flag("one-shot") {
            sleep(PERIOD).await;
            last = sample(&client, &container, &last).await?;
        }
        return Ok(ok(&last));
    }
    Ok(http::stream("application/json", |sink| async move {
        loop {
            sink.send_json(&last).await?;
            sleep(PERIOD).await;
            match sample(&client, &container, &last).await {
                Err(_) if container.status() == Status::Removed => return Ok(()),
                next => last = next?,
            }
        }
    }))
}

/// A node counts no traffic and no disk requests for one sandbox. Clients divide by `system_cpu_usage`, and multiply by
/// `online_cpus`, so those are the wall clock and one.
async fn sample(client: &Client, container: &Container, last: &Value) -> Result<Value> {
    let usage: Usage = client.ask(ReadUsage { sandbox: container.sandbox.id().into() }).await?;
    let nanoseconds = |seconds| u64::try_from(since_epoch(seconds).as_nanos()).unwrap_or(u64::MAX);
    let cpu = |used, now| json!({ "cpu_usage": { "total_usage": used }, "system_cpu_usage": now, "online_cpus": 1 });
    Ok(json!({
        "id": container.id,
        "name": format!("/{}", container.name()),
        "read": rfc3339(now_unix_s()),
        "preread": last["read"].as_str().map_or_else(|| rfc3339(0.0), str::to_owned),
        "cpu_stats": cpu(nanoseconds(usage.cpu_s), nanoseconds(now_unix_s())),
        "precpu_stats": last.get("cpu_stats").cloned().unwrap_or_else(|| cpu(0, 0)),
        "memory_stats": { "usage": usage.memory_bytes, "limit": usage.info.memory_limit_mb << 20, "stats": {} },
        "pids_stats": { "current": usage.pids, "limit": usage.info.pids_limit },
        "networks": {},
        "blkio_stats": {},
    }))
}

pub async fn top(container: &Container, request: &Request) -> Result<Reply> {
    container.check_running()?;
    if let Some(arguments) = request.text("ps_args").filter(|arguments| *arguments != "-ef") {
        return Err(Failure::refused(format_args!("ps_args={arguments:.64}"), "the columns are fixed"));
    }
    let mut processes = Vec::new();
    for folder in container.sandbox.list_files("/proc", 1).await? {
        // Process 1 is the agent.
        let Some(pid) =
            folder.path.rsplit('/').next().filter(|name| name.parse::<u32>().is_ok_and(|pid| pid > 1))
        else {
            continue;
        };
        match container.sandbox.read_file(&format!("/proc/{pid}/cmdline")).await {
            Ok(argv) if !argv.starts_with(b"dsec-") && processes.len() < MAX_PROCESSES => {
                let command = String::from_utf8_lossy(&argv[..argv.len().min(4096)])
                    .trim_end_matches('\0')
                    .replace('\0', " ");
                processes.push([folder.uid.to_string(), pid.into(), command]);
            }
            Err(error) if error.kind() != ErrorKind::File => return Err(error.into()),
            _ => {}
        }
    }
    Ok(ok(&json!({ "Titles": ["UID", "PID", "CMD"], "Processes": processes })))
}
