//! `Measure`: the sum of the nodes' metrics, and the gateway's own. A project gets only those of its quotas.

use std::time::Duration;

use dsec_proto::message::{Done, Measure, Metric};
use dsec_proto::sheet::Sheet;
use dsec_proto::{Call, Result};
use dsec_sched::quota::{Resource, lineage};
use futures_util::future::join_all;
use tokio::time::timeout;

use crate::nodes::Connection;
use crate::state::Gateway;

/// A node that takes longer is left out, so that a scrape still shows the others.
const NODE_TIMEOUT: Duration = Duration::from_secs(5);

/// A time has no sum.
const START_TIME: &str = "dsec_engine_start_time_seconds";

pub async fn answer(gateway: &Gateway, call: &Call) -> Result<Done> {
    let mut sheet = Sheet::default();
    if call.project.is_none() {
        sum_nodes(gateway, &mut sheet).await;
        describe_nodes(gateway, &mut sheet);
        describe_gateway(gateway, &mut sheet);
    }
    describe_projects(gateway, call.project.as_deref(), &mut sheet);
    for metric in sheet.into_metrics() {
        call.send(metric).await?;
    }
    Ok(Done {})
}

async fn sum_nodes(gateway: &Gateway, sheet: &mut Sheet) {
    let measure = async |connection: &Connection| {
        let (call, mut metrics) = (connection.link.call(Measure {}).await?, Vec::<Metric>::new());
        while let Some(metric) = call.next_item().await? {
            metrics.push(metric);
        }
        Ok::<_, dsec_proto::Fault>(metrics)
    };
    let connections = gateway.nodes.connections().await.unwrap_or_default();
    let parts =
        join_all(connections.iter().map(|connection| timeout(NODE_TIMEOUT, measure(connection)))).await;
    let (starts, others): (Vec<_>, _) =
        parts.into_iter().flatten().flatten().flatten().partition(|metric| metric.name == START_TIME);
    let time = |metric: &Metric| metric.samples.first().map_or(0.0, |sample| sample.value);
    let latest = starts.into_iter().max_by(|one, other| time(one).total_cmp(&time(other)));
    others.into_iter().chain(latest).for_each(|metric| sheet.merge(metric));
}

fn describe_nodes(gateway: &Gateway, sheet: &mut Sheet) {
    let nodes = gateway.nodes.all();
    let states = sheet.gauge("dsec_nodes", "Nodes by state, as this gateway sees them.");
    for state in ["ready", "draining", "slow", "unreachable"] {
        states.add(&[("state", state)], nodes.iter().filter(|node| node.state() == state).count() as f64);
    }
    let utilisation = gateway.nodes.fleet.borrow().utilisation();
    sheet.gauge("dsec_cluster_utilisation", "From 0 to 1, without the burst nodes.").add(&[], utilisation);
}

fn describe_gateway(Gateway { counters, clients, .. }: &Gateway, sheet: &mut Sheet) {
    for ((call, code), (count, time)) in counters.calls.borrow().iter() {
        let labels = [("call", *call), ("code", *code)];
        sheet
            .counter("dsec_gateway_calls_total", "Clients' calls that have ended.")
            .add(&labels, *count as f64);
        sheet
            .counter("dsec_gateway_call_seconds_total", "The time that they took.")
            .add(&labels, time.as_secs_f64());
    }
    for (outcome, count) in counters.tries.borrow().iter() {
        let tries = sheet.counter("dsec_gateway_tries_total", "Times that a node was asked for a sandbox.");
        tries.add(&[("outcome", outcome)], *count as f64);
    }
    sheet.gauge("dsec_gateway_connections", "Clients' connections.").add(&[], clients.count.get() as f64);
    sheet
        .gauge("dsec_gateway_buffered_bytes", "What their calls hold.")
        .add(&[], clients.held_bytes() as f64);
    let shed = sheet
        .counter("dsec_gateway_shed_clients_total", "Connections that were dropped for holding too much.");
    shed.add(&[], counters.shed_clients.get() as f64);
    sheet
        .counter("dsec_gateway_shed_calls_total", "Calls that were refused for lack of buffer.")
        .add(&[], counters.shed_calls.get() as f64);
    if let Some(hears) = counters.follows_etcd.get() {
        sheet.gauge("dsec_gateway_etcd_up", "Whether the gateway follows etcd.").add(&[], hears.into());
    }
}

fn describe_projects(gateway: &Gateway, own: Option<&str>, sheet: &mut Sheet) {
    let is_visible = |project: &str| own.is_none_or(|own| lineage(project).any(|above| above == own));
    let mut add = |name, help, project, resource, value: u64| {
        let (unit, scale) = match resource {
            Resource::Sandboxes => ("sandboxes", 1.0),
            Resource::CpuMillis => ("cpu_cores", 1e-3),
            Resource::MemoryMb => ("memory_bytes", f64::from(1 << 20)),
            Resource::CheckpointsMb => ("checkpoint_bytes", f64::from(1 << 20)),
            Resource::Gpus => ("gpus", 1.0),
            Resource::CreatesPer1000S => ("creates_per_second", 1e-3),
        };
        sheet.gauge(name, help).add(&[("project", project), ("resource", unit)], value as f64 * scale);
    };
    let (accounts, state) = (gateway.quotas.accounts.borrow(), gateway.iam.state.borrow());
    for (project, used) in accounts.all_used().filter(|(project, _)| is_visible(project)) {
        for resource in Resource::HELD {
            add("dsec_project_used", "With the projects beneath it.", project, resource, used[resource]);
        }
    }
    for (project, quota) in state.tree.0.iter().filter(|(project, _)| is_visible(project)) {
        for (resource, limit) in
            Resource::ALL.into_iter().filter_map(|resource| Some((resource, quota[resource]?)))
        {
            add("dsec_project_quota", "A project's own limits.", project, resource, limit);
        }
    }
}
