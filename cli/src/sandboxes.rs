//! `dsec ps`, `dsec cp` and `dsec stop`, and how commands name sandboxes.

use std::path::Path;

use anyhow::{Result, bail};
use dsec_proto::SandboxId;
use dsec_sdk::{Client, Protection, Sandbox, SandboxInfo};
use serde_json::json;

use crate::options::Labels;
use crate::output;

const SHORT_ID_DIGITS: usize = 12;

#[derive(Debug, clap::Args)]
pub struct PsArgs {
    #[command(flatten)]
    labels: Labels,
    /// Print only ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, clap::Args)]
pub struct CpArgs {
    /// A local path, or ID:PATH
    source: String,
    /// ID:PATH, or a local path. If it is a folder, the copy goes inside
    destination: String,
}

#[derive(Debug, clap::Args)]
pub struct Selection {
    /// Sandboxes' ids, or the start of each
    #[arg(required_unless_present = "labels", conflicts_with = "labels")]
    ids: Vec<String>,
    #[command(flatten)]
    labels: Labels,
}

pub async fn ps(args: PsArgs) -> Result<()> {
    let sandboxes = Client::from_env().await?.list(&args.labels.pairs()).await?.into_iter();
    if args.quiet {
        output::lines(sandboxes.map(|sandbox| sandbox.id))
    } else if args.json {
        output::json(sandboxes.map(to_json))
    } else {
        output::table(["ID", "IMAGE", "STATE", "CREATED", "CALLS", "LABELS"], sandboxes.map(to_row))
    }
}

fn to_row(sandbox: SandboxInfo) -> [String; 6] {
    let (id, created, labels) = (short_id(&sandbox), output::ago(sandbox.created), labels_of(&sandbox));
    let image = match (sandbox.group, sandbox.service) {
        (Some(group), Some(service)) => {
            format!("{:.40} ({service} of {group:.SHORT_ID_DIGITS$})", sandbox.image)
        }
        (Some(_), None) => "(a group)".into(),
        _ => sandbox.image,
    };
    [id, image, sandbox.state, created, sandbox.running_calls.to_string(), labels]
}

pub fn short_id(sandbox: &SandboxInfo) -> String {
    format!("{:.SHORT_ID_DIGITS$}", sandbox.id)
}

pub fn labels_of(sandbox: &SandboxInfo) -> String {
    sandbox.labels.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(",")
}

fn to_json(sandbox: SandboxInfo) -> serde_json::Value {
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
        "command": sandbox.command,
        "main_exit_code": sandbox.main_exit_code,
        "group": sandbox.group,
        "service": sandbox.service,
        "running_calls": sandbox.running_calls,
        "warnings": sandbox.warnings,
    })
}

fn protected_paths(sandbox: &SandboxInfo) -> serde_json::Value {
    let label = |protection| if protection == Protection::ReadOnly { "read_only" } else { "unreadable" };
    sandbox.protected_paths.iter().map(|(path, protection)| (path, label(*protection))).collect()
}

pub async fn cp(args: CpArgs) -> Result<()> {
    let client = Client::from_env().await?;
    match (in_sandbox(&args.source), in_sandbox(&args.destination)) {
        // `folder/.` means the folder's contents, as it does to `cp`.
        (None, Some((id, path))) if args.source == "." || args.source.ends_with("/.") => {
            find(&client, id).await?.upload(Path::new(&args.source), path).await?;
        }
        (None, Some((id, path))) => {
            find(&client, id).await?.upload_into(Path::new(&args.source), path).await?
        }
        (Some((id, path)), None) => {
            // The name comes from the user, never from the sandbox.
            let local = Path::new(&args.destination);
            let name = Path::new(path).file_name().filter(|_| local.is_dir() && !path.ends_with("/."));
            find(&client, id)
                .await?
                .download(path, &name.map_or(local.to_owned(), |name| local.join(name)))
                .await?;
        }
        _ => bail!("exactly one of the two paths must be ID:PATH; write a local one with a colon as ./a:b"),
    }
    Ok(())
}

fn in_sandbox(argument: &str) -> Option<(&str, &str)> {
    argument.split_once(':').filter(|(id, _)| !id.contains('/'))
}

pub async fn stop(selection: Selection) -> Result<()> {
    let client = Client::from_env().await?;
    match selection.labels() {
        Some(labels) => output::lines([format!("stopped {}", client.stop(&labels).await?)]),
        None => {
            selection.for_each_id(&client, async |id, sandbox| sandbox.stop().await.map(|()| id.into())).await
        }
    }
}

impl Selection {
    /// `None` if it is by ids.
    pub fn labels(&self) -> Option<Vec<(&str, &str)>> {
        self.ids.is_empty().then(|| self.labels.pairs())
    }

    /// Prints the line that `act` gives for each. One that has gone already does not hold up the others.
    pub async fn for_each_id(
        &self,
        client: &Client,
        mut act: impl AsyncFnMut(&str, Sandbox) -> dsec_sdk::Result<String>,
    ) -> Result<()> {
        let (mut ids, mut failures) = (Ids::new(client), Vec::new());
        for id in &self.ids {
            match async { anyhow::Ok(act(id, ids.attach(id).await?).await?) }.await {
                Ok(line) => output::lines([line])?,
                Err(error) => failures.push(error.to_string()),
            }
        }
        if failures.is_empty() { Ok(()) } else { bail!(failures.join("; ")) }
    }
}

/// The live sandbox whose id is, or begins with, `id`.
pub async fn find(client: &Client, id: &str) -> Result<Sandbox> {
    Ids::new(client).attach(id).await
}

pub async fn find_even_if_ended(client: &Client, id: &str) -> Result<Sandbox> {
    Ok(client.sandbox(Ids::new(client).complete(id, "; one that has ended needs its whole id").await?))
}

/// Completes ids, from one listing however many they are.
struct Ids<'a> {
    client: &'a Client,
    live: Option<Vec<SandboxInfo>>,
}

impl<'a> Ids<'a> {
    fn new(client: &'a Client) -> Self {
        Self { client, live: None }
    }

    async fn attach(&mut self, id: &str) -> Result<Sandbox> {
        Ok(self.client.attach(&self.complete(id, "").await?).await?)
    }

    async fn complete(&mut self, id: &str, advice: &str) -> Result<String> {
        if id.parse::<SandboxId>().is_ok() {
            return Ok(id.to_owned());
        }
        let live = match &mut self.live {
            Some(live) => live,
            none => none.insert(self.client.list(&[]).await?),
        };
        match live.iter().filter(|sandbox| !id.is_empty() && sandbox.id.starts_with(id)).collect::<Vec<_>>()[..]
        {
            [only] => Ok(only.id.clone()),
            [] => bail!("no sandbox's id begins with '{id}'{advice}"),
            ref several => bail!("the ids of {} sandboxes begin with '{id}'", several.len()),
        }
    }
}
