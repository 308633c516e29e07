//! `dsec node`.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, bail};
use dsec_proto::message::{Done, Drain, ListNodes, MoveOutcome, NodeStatus};
use dsec_proto::{Body, Fault};
use dsec_sdk::Client;
use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::{examples, output};

const POLL_PERIOD: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// List the nodes, with their state and load
    #[command(alias = "list", after_help = examples::NODE_LS)]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Give a node no new work, and move its sandboxes to other nodes
    #[command(after_help = examples::NODE_DRAIN)]
    Drain {
        /// Its id or the start of it, its name or its endpoint
        node: String,
        /// Say what becomes of each sandbox, and return only once the node has nothing left to do
        #[arg(long)]
        wait: bool,
    },
    /// Give a node new work again
    #[command(after_help = examples::NODE_UNDRAIN)]
    Undrain {
        /// Its id or the start of it, its name or its endpoint
        node: String,
    },
}

pub async fn run(command: Command) -> Result<()> {
    let client = Client::from_env().await?;
    match command {
        Command::Ls { json: true } => output::json(list(&client).await?.iter().map(to_json)),
        Command::Ls { json: false } => output::print(&table(&list(&client).await?)?),
        Command::Undrain { node } => drain(&client, &node, false).await.map(drop),
        Command::Drain { node, wait } => {
            let id = drain(&client, &node, true).await?;
            // Pools for function calls hold permits too, so those do not count.
            let is_busy = |node: &NodeStatus| {
                let has_work = sandboxes(node) > 0 || node.queued + node.call_permits_wanted > 0;
                node.id == Some(id) && (has_work || node.state.as_deref() != Some("draining"))
            };
            if !wait {
                return Ok(());
            }
            let mut told = HashSet::new();
            loop {
                let is_last = !list(&client).await?.iter().any(is_busy);
                let request = Drain { node: id, is_draining: true, wait_s: POLL_PERIOD.as_secs_f64() };
                let outcomes = client.collect(request, describe).await?;
                output::lines(outcomes.into_iter().filter(|line| told.insert(line.clone())))?;
                if is_last {
                    return Ok(());
                }
                tokio::time::sleep(POLL_PERIOD).await;
            }
        }
    }
}

/// Makes a call that is answered with a series.
pub async fn collect<T: TryFrom<Body, Error = Fault>>(
    client: &Client,
    request: impl Into<Body>,
) -> Result<Vec<T>> {
    let (call, mut items) = (client.link().await?.call(request).await?, Vec::new());
    while let Some(item) = call.next_item().await? {
        items.push(item);
    }
    Ok(items)
}

pub async fn list(client: &Client) -> Result<Vec<NodeStatus>> {
    let mut nodes = collect::<NodeStatus>(client, ListNodes {}).await?;
    nodes.sort_by(|one, other| one.endpoint.cmp(&other.endpoint));
    Ok(nodes)
}

async fn drain(client: &Client, wanted: &str, is_draining: bool) -> Result<u32> {
    let matches = |node: &NodeStatus| {
        id(node).is_some_and(|id| !wanted.is_empty() && id.starts_with(wanted))
            || [&node.name, &node.endpoint].iter().any(|text| text.as_deref() == Some(wanted))
    };
    let node = match list(client).await?.into_iter().filter(matches).map(|node| node.id).collect::<Vec<_>>()[..]
    {
        [Some(id)] => id,
        [None] => bail!("the node {wanted} has never been reached"),
        [] => bail!("there is no node {wanted:?}; see `dsec node ls`"),
        _ => bail!("{wanted:?} stands for several nodes; give an id from `dsec node ls`"),
    };
    client.ask::<Done>(Drain { node, is_draining, wait_s: 0.0 }).await?;
    Ok(node)
}

fn describe(MoveOutcome { sandbox, node, reason }: MoveOutcome) -> String {
    match node {
        Some(node) => format!("{sandbox} has moved to {node:08x}"),
        None => {
            format!("{sandbox} stays for now: {}", output::escaped(reason.unwrap_or_default().as_bytes()))
        }
    }
}

pub fn table(nodes: &[NodeStatus]) -> Result<String> {
    let row = |node: &NodeStatus| {
        let used = HumanBytes(node.memory_bytes.saturating_sub(node.memory_available_bytes));
        let text = |text: &Option<String>| text.clone().unwrap_or_else(|| "-".into());
        [
            text(&id(node)),
            text(&node.name),
            text(&node.state) + if node.is_burst { " (burst)" } else { "" },
            sandboxes(node).to_string(),
            format!("{} of {}", node.permits_taken, node.permits),
            node.queued.to_string(),
            format!("{used} of {}", HumanBytes(node.memory_bytes)),
            backends(node).join(","),
            text(&node.endpoint),
        ]
    };
    let header = ["ID", "NAME", "STATE", "SANDBOXES", "SEATS", "QUEUED", "MEMORY", "BACKENDS", "ENDPOINT"];
    output::tabulate(header, nodes.iter().map(row))
}

pub fn to_json(node: &NodeStatus) -> Value {
    json!({
        "id": id(node),
        "name": node.name,
        "endpoint": node.endpoint,
        "state": node.state,
        "burst": node.is_burst,
        "backends": backends(node),
        "sandboxes": sandboxes(node),
        "seats": node.permits,
        "seats_taken": node.permits_taken,
        "queued": node.queued,
        "gpus": node.gpus,
        "gpus_failed": node.gpus_failed,
        "gpus_wanted": node.gpus_wanted,
        "memory_size_bytes": node.memory_bytes,
        "memory_available_bytes": node.memory_available_bytes,
    })
}

fn id(node: &NodeStatus) -> Option<String> {
    node.id.map(|id| format!("{id:08x}"))
}

fn sandboxes(node: &NodeStatus) -> u64 {
    node.projects.iter().map(|part| part.sandboxes).sum()
}

fn backends(node: &NodeStatus) -> Vec<String> {
    node.backends.iter().map(|backend| backend.variant_name().unwrap_or("other").to_lowercase()).collect()
}
