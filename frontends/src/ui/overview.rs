//! Who is looking, and the metrics that they may see. The page keeps the history, and works out the rates.

use std::convert::identity;

use dsec_proto::message::{
    ListNodes, ListProjects, Measure, Metric, MetricKind, NodeStatus, Project, Sample,
};
use dsec_sdk::{Client, ErrorKind};
use serde_json::{Map, Value, json};

use super::describe;
use super::error::Result;

/// The calls whose times are plotted.
const TIMED: [&str; 3] = ["Create", "Exec", "FnCall"];

/// Calls that only look. The page makes them, and must not plot its own misses as faults.
const LOOKS: [&str; 14] = [
    "FindCheckpoint",
    "FollowJob",
    "Inspect",
    "List",
    "ListChanges",
    "ListImages",
    "ListNodes",
    "Measure",
    "PeekScreen",
    "ReadMarks",
    "ReadTrajectory",
    "ReadUsage",
    "Search",
    "Summarize",
];

/// A project's token is one that may not list the nodes.
pub async fn session(client: &Client) -> Result<Value> {
    let project = match nodes(client).await {
        Ok(_) => None,
        Err(error) if error.kind() == ErrorKind::Forbidden => {
            let names = client.collect(ListProjects {}, |project: Project| project.name).await?;
            names.into_iter().min_by_key(String::len)
        }
        Err(error) => return Err(error.into()),
    };
    Ok(json!({ "version": env!("CARGO_PKG_VERSION"), "project": project }))
}

/// Each sample is under its name and its labels' values, with spaces between them.
pub async fn measure(client: &Client) -> Result<Value> {
    let metrics: Vec<Metric> = client.collect(Measure {}, identity).await?;
    let mut samples = Map::new();
    for Metric { name, kind, samples: all, .. } in &metrics {
        for Sample { suffix, labels, value } in all {
            let call = labels.iter().find(|label| label.name == "call").map(|label| label.value.as_str());
            let is_wanted = |call| match *kind {
                MetricKind::Histogram => TIMED.contains(&call),
                _ => !LOOKS.contains(&call),
            };
            if call.is_none_or(is_wanted) {
                let name =
                    format!("{}{}", name.trim_start_matches("dsec_"), suffix.as_deref().unwrap_or_default());
                samples.insert(labels.iter().fold(name, |key, label| key + " " + &label.value), json!(value));
            }
        }
    }
    let sees_nodes = metrics.iter().any(|metric| matches!(&*metric.name, "dsec_nodes" | "dsec_shards"));
    let nodes = if sees_nodes { nodes(client).await? } else { Vec::new() };
    Ok(json!({ "samples": samples, "nodes": nodes }))
}

async fn nodes(client: &Client) -> dsec_sdk::Result<Vec<Value>> {
    let describe = |node: NodeStatus| {
        json!({
            "id": node.id.map(describe::node),
            "name": node.name.or(node.endpoint),
            "state": node.state,
            "seats": node.permits,
            "seats_taken": node.permits_taken,
            "queued": node.queued,
            "memory_bytes": node.memory_bytes,
            "memory_available_bytes": node.memory_available_bytes,
            "backends": node.backends.iter().map(|backend| backend.name()).collect::<Vec<_>>(),
        })
    };
    client.collect(ListNodes {}, describe).await
}
