//! `dsec ps` and `dsec inspect`, and how a sandbox is shown.

use anyhow::Result;
use dsec_sdk::{Client, Error, Protection, SandboxInfo, Search, Summary};
use serde_json::{Value, json};

use crate::filters::Filters;
use crate::{output, sandboxes};

const SHORT_ID_DIGITS: usize = 12;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Also those that have ended, and how the last command of each went
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    filters: Filters,
    /// Print only ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, clap::Args)]
pub struct InspectArgs {
    /// Sandboxes' ids, or the start of each
    #[arg(required = true)]
    ids: Vec<String>,
}

pub async fn ps(args: Args) -> Result<()> {
    let client = Client::from_env().await?;
    if args.all || args.filters.imply_ended() {
        let found = search(&client, args.filters.to_search(&client).await?).await?;
        let header = ["ID", "IMAGE", "STATE", "OUTCOME", "CREATED", "ENDED", "COMMANDS", "LABELS"];
        return match args {
            Args { quiet: true, .. } => output::lines(found.map(|summary| summary.info.id)),
            Args { json: true, .. } => output::json(found.map(summary_to_json)),
            _ => output::table(header, found.map(summary_to_row)),
        };
    }
    let live = if args.filters.are_only_labels() {
        client.list(&args.filters.labels.pairs()).await?
    } else {
        search(&client, args.filters.to_search(&client).await?.live())
            .await?
            .map(|summary| summary.info)
            .collect()
    };
    let live = live.into_iter();
    match args {
        Args { quiet: true, .. } => output::lines(live.map(|sandbox| sandbox.id)),
        Args { json: true, .. } => output::json(live.map(to_json)),
        _ => output::table(["ID", "IMAGE", "STATE", "CREATED", "CALLS", "LABELS"], live.map(to_row)),
    }
}

/// Oldest first. A node that is down is named, and hides only its own sandboxes.
async fn search(client: &Client, search: Search) -> Result<impl Iterator<Item = Summary>> {
    let found = match client.search(search.clone()).await {
        Err(error) if error.is_retryable() => {
            let rest = client.search(search.skip_unreachable_nodes()).await?;
            eprintln!("dsec: {error}");
            rest
        }
        found => found?,
    };
    Ok(found.into_iter().rev())
}

pub async fn inspect(args: InspectArgs) -> Result<()> {
    let (client, mut found) = (Client::from_env().await?, Vec::new());
    for id in &args.ids {
        found.push(summary_to_json(sandboxes::find_even_if_ended(&client, id).await?.summary().await?));
    }
    output::json(found.into_iter())
}

fn to_row(sandbox: SandboxInfo) -> [String; 6] {
    let (id, image, labels) = (short_id(&sandbox), origin_of(&sandbox), labels_of(&sandbox));
    [id, image, sandbox.state, output::ago(sandbox.created), sandbox.running_calls.to_string(), labels]
}

fn summary_to_row(Summary { info, ended, outcome, commands, .. }: Summary) -> [String; 8] {
    let [id, image, state, created, _, labels] = to_row(info);
    let ended = ended.map(output::ago).unwrap_or_default();
    [id, image, state, outcome.into(), created, ended, commands.to_string(), labels]
}

pub fn short_id(sandbox: &SandboxInfo) -> String {
    format!("{:.SHORT_ID_DIGITS$}", sandbox.id)
}

/// Its image, with its place in a group and the sandbox that it is a copy of.
pub fn origin_of(sandbox: &SandboxInfo) -> String {
    let image = match (&sandbox.group, &sandbox.service) {
        (Some(group), Some(service)) => {
            format!("{:.40} ({service} of {group:.SHORT_ID_DIGITS$})", sandbox.image)
        }
        (Some(_), None) => "(a group)".into(),
        _ => sandbox.image.clone(),
    };
    sandbox.parent.iter().fold(image, |image, parent| format!("{image} (from {parent:.SHORT_ID_DIGITS$})"))
}

pub fn labels_of(sandbox: &SandboxInfo) -> String {
    sandbox.labels.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(",")
}

pub fn summary_to_json(summary: Summary) -> Value {
    let mut all = to_json(summary.info);
    all["ended_unix_s"] = summary.ended.map(|time| output::since_epoch(time).as_secs_f64()).into();
    all["end_reason"] = summary.end_reason.as_ref().map(error_to_json).into();
    all["outcome"] = summary.outcome.into();
    all["commands"] = summary.commands.into();
    all["cpu_s"] = summary.cpu.as_secs_f64().into();
    all["stalled_s"] = summary.stalled.as_secs_f64().into();
    all
}

pub fn error_to_json(error: &Error) -> Value {
    let (kind, blame) = (format!("{:?}", error.kind()), error.blame().to_string());
    json!({ "kind": kind, "message": error.to_string(), "retryable": error.is_retryable(), "blame": blame })
}

fn to_json(sandbox: SandboxInfo) -> Value {
    json!({
        "id": sandbox.id,
        "project": sandbox.project,
        "backend": sandbox.backend,
        "emulated": sandbox.emulated,
        "image": sandbox.image,
        "workspace": sandbox.workspace,
        "toolkits": sandbox.toolkits,
        "state": sandbox.state,
        "labels": sandbox.labels,
        "created_unix_s": output::since_epoch(sandbox.created).as_secs_f64(),
        "memory_limit_mb": sandbox.memory_limit_mb,
        "cpu_cores_limit": sandbox.cpu_cores_limit,
        "pids_limit": sandbox.pids_limit,
        "disk_limit_mb": sandbox.disk_limit_mb,
        "ttl_running_stop_s": sandbox.ttl_running_stop.as_secs_f64(),
        "ttl_paused_stop_s": sandbox.ttl_paused_stop.as_secs_f64(),
        "latency_sensitive": sandbox.latency_sensitive,
        "worker": sandbox.worker,
        "network_rules": sandbox.network_rules,
        "address": sandbox.address,
        "protected_paths": protected_paths(&sandbox),
        "allow_namespaces": sandbox.allow_namespaces,
        "privileged": sandbox.privileged,
        "gpus": sandbox.gpus,
        "command": sandbox.command,
        "main_exit_code": sandbox.main_exit_code,
        "group": sandbox.group,
        "service": sandbox.service,
        "parent": sandbox.parent,
        "running_calls": sandbox.running_calls,
        "warnings": sandbox.warnings,
    })
}

fn protected_paths(sandbox: &SandboxInfo) -> Value {
    let label = |protection| if protection == Protection::ReadOnly { "read_only" } else { "unreadable" };
    sandbox.protected_paths.iter().map(|(path, protection)| (path, label(*protection))).collect()
}
