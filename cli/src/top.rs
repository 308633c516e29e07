//! `dsec top`.

use std::collections::HashMap;
use std::io::{IsTerminal, stdout};
use std::time::{Duration, Instant};

use anyhow::Result;
use dsec_proto::message::NodeStatus;
use dsec_sdk::{Client, Metric, Usage};
use indicatif::HumanBytes;
use rustix::termios;
use serde_json::{Value, json};

use crate::options::{Labels, seconds};
use crate::ps::{labels_of, origin_of, short_id};
use crate::{nodes, output};

const DEFAULT_ROWS: usize = 20;
/// Of a cluster. `dsec node ls` has them all.
const NODE_ROWS: usize = 8;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    labels: Labels,
    /// What makes a sandbox busy
    #[arg(long, value_enum, default_value_t = Order::Cpu)]
    sort: Order,
    /// How many sandboxes to show [default: as many as fit the terminal, or 20; all in JSON]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    /// The time between measurements, over which CPU use is taken
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "1")]
    interval: Duration,
    /// Print once, even on a terminal
    #[arg(long, visible_alias = "no-stream")]
    once: bool,
    /// Print JSON, once
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Order {
    Cpu,
    Memory,
}

/// One measurement.
struct Sample {
    began: Instant,
    usage: Vec<Usage>,
}

/// A sandbox between two looks.
struct Row<'a> {
    usage: &'a Usage,
    cpu_cores: f64,
}

pub async fn run(args: Args) -> Result<()> {
    let client = Client::from_env().await?;
    let labels = args.labels.pairs();
    let sample = async || anyhow::Ok(Sample { began: Instant::now(), usage: client.usage(&labels).await? });
    let mut before = sample().await?;
    loop {
        // A full node takes a while to measure, and so gets at least as long a rest.
        tokio::time::sleep(args.interval.max(before.began.elapsed())).await;
        let (now, node) = (sample().await?, Node(client.metrics().await?));
        let members = if node.has("dsec_nodes") { nodes::list(&client).await? } else { Vec::new() };
        let rows = busiest_first(&before, &now, args.sort);
        if args.json {
            let sandboxes: Value =
                rows.iter().take(args.limit.unwrap_or(usize::MAX)).map(Row::to_json).collect();
            let mut all = json!({ "node": node.to_json(), "sandboxes": sandboxes });
            if node.has("dsec_nodes") {
                all["nodes"] = members.iter().map(nodes::to_json).collect();
            }
            return output::lines([format!("{all:#}")]);
        }
        if args.once || !stdout().is_terminal() {
            return output::print(&page(&node, members, &rows, args.limit.unwrap_or(DEFAULT_ROWS))?);
        }
        redraw(&page(&node, members, &rows, args.limit.unwrap_or(usize::MAX).min(terminal_rows()))?)?;
        before = now;
    }
}

fn busiest_first<'a>(before: &Sample, now: &'a Sample, order: Order) -> Vec<Row<'a>> {
    let earlier: HashMap<_, _> = before.usage.iter().map(|usage| (&usage.sandbox.id, usage.cpu)).collect();
    let row = |usage: &'a Usage| {
        let cpu = usage.cpu.saturating_sub(earlier.get(&usage.sandbox.id).copied().unwrap_or_default());
        Row { usage, cpu_cores: cpu.div_duration_f64(now.began - before.began) }
    };
    let mut rows: Vec<_> = now.usage.iter().map(row).collect();
    rows.sort_by(|a, b| {
        let (cpu, memory) =
            (b.cpu_cores.total_cmp(&a.cpu_cores), b.usage.memory_bytes.cmp(&a.usage.memory_bytes));
        let busier = match order {
            Order::Cpu => cpu.then(memory),
            Order::Memory => memory.then(cpu),
        };
        busier.then_with(|| a.usage.sandbox.id.cmp(&b.usage.sandbox.id))
    });
    rows
}

fn page(node: &Node, mut members: Vec<NodeStatus>, rows: &[Row], limit: usize) -> Result<String> {
    let header = ["ID", "STATE", "CPU", "MEMORY", "LIMIT", "SWAP", "PIDS", "CALLS", "IMAGE", "LABELS"];
    let table = output::tabulate(header, rows.iter().take(limit).map(Row::to_cells))?;
    let cpu_cores = rows.iter().fold(0.0, |sum, row| sum + row.cpu_cores);
    let memory = HumanBytes(rows.iter().map(|row| row.usage.memory_bytes).sum());
    let (count, shown) = (rows.len(), rows.len().min(limit));
    // A project's token sees its sandboxes, and nothing of the nodes.
    let mut head = if node.has("dsec_seats") { format!("{}\n\n", node.summary()) } else { String::new() };
    if !members.is_empty() {
        let is_ready = |member: &NodeStatus| member.state.as_deref() == Some("ready");
        let (count, ready) = (members.len(), members.iter().filter(|member| is_ready(member)).count());
        members.sort_by_key(|member| {
            (is_ready(member), std::cmp::Reverse(member.permits_taken + member.queued))
        });
        head += &format!(
            "{ready} of {count} nodes are ready:\n{}\n",
            nodes::table(&members[..count.min(NODE_ROWS)])?
        );
    }
    Ok(format!(
        "{head}{count} sandboxes use {cpu_cores:.2} cores and {memory}; the busiest {shown}:\n{table}"
    ))
}

fn terminal_rows() -> usize {
    let rows = termios::tcgetwinsize(stdout()).ok().map(|size| size.ws_row).filter(|rows| *rows > 0);
    rows.unwrap_or(24).into()
}

/// Writes over the last page, in one write that leaves the terminal's modes as they were. So Ctrl-C needs no handler.
fn redraw(page: &str) -> Result<()> {
    const HOME_AND_NO_WRAP: &str = "\x1b[H\x1b[?7l";
    const CLEAR_LINE: &str = "\x1b[2K";
    const WRAP_AND_CLEAR_BELOW: &str = "\x1b[?7h\x1b[J";
    let lines: String =
        page.lines().take(terminal_rows() - 1).flat_map(|line| [CLEAR_LINE, line, "\n"]).collect();
    output::print(&[HOME_AND_NO_WRAP, &lines, WRAP_AND_CLEAR_BELOW].concat())
}

impl Row<'_> {
    fn to_cells(&self) -> [String; 10] {
        let Usage { sandbox, memory_bytes, swap_bytes, pids, .. } = self.usage;
        [
            short_id(sandbox),
            sandbox.state.clone(),
            format!("{:.1}%", 100.0 * self.cpu_cores),
            HumanBytes(*memory_bytes).to_string(),
            HumanBytes(sandbox.memory_limit_mb << 20).to_string(),
            HumanBytes(*swap_bytes).to_string(),
            pids.to_string(),
            sandbox.running_calls.to_string(),
            origin_of(sandbox),
            labels_of(sandbox),
        ]
    }

    fn to_json(&self) -> Value {
        let Usage { sandbox, cpu, memory_bytes, swap_bytes, pids, .. } = self.usage;
        json!({
            "id": sandbox.id,
            "image": sandbox.image,
            "parent": sandbox.parent,
            "state": sandbox.state,
            "labels": sandbox.labels,
            "cpu_cores": self.cpu_cores,
            "cpu_s": cpu.as_secs_f64(),
            "memory_bytes": memory_bytes,
            "memory_limit_mb": sandbox.memory_limit_mb,
            "swap_bytes": swap_bytes,
            "pids": pids,
            "running_calls": sandbox.running_calls,
        })
    }
}

/// The node, or all of a cluster's together, as the metrics have it.
struct Node(Vec<Metric>);

impl Node {
    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|metric| metric.name == name)
    }

    /// The sum of a metric's samples that have a label of each of these values.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "these are whole counts")]
    fn count(&self, name: &str, values: &[&str]) -> u64 {
        let samples = self.0.iter().filter(|metric| metric.name == name).flat_map(|metric| &metric.samples);
        let chosen = samples
            .filter(|sample| values.iter().all(|wanted| sample.labels.values().any(|value| value == wanted)));
        chosen.map(|sample| sample.value as u64).sum()
    }

    fn summary(&self) -> String {
        let sandboxes = |state| self.count("dsec_sandboxes", &[state]);
        let seats = |kind| {
            let count = |name| self.count(name, &[kind]);
            format!(
                "{} of {} seats, {} queued",
                count("dsec_seats_taken"),
                count("dsec_seats"),
                count("dsec_queued")
            )
        };
        let used = |size, available, labels: &[&str]| {
            let (size, available) = (self.count(size, labels), self.count(available, labels));
            format!("{} of {}", HumanBytes(size.saturating_sub(available)), HumanBytes(size))
        };
        let journal_state = if self.count("dsec_journal_failing", &[]) > 0 { ", FAILING" } else { "" };
        [
            format!(
                "Sandboxes       {} running, {} paused, {} starting; {}",
                sandboxes("running"),
                sandboxes("paused"),
                sandboxes("starting"),
                seats("sandbox")
            ),
            format!("Function calls  {}", seats("fncall")),
            format!(
                "Memory          {}; swap {}",
                used("dsec_memory_size_bytes", "dsec_memory_available_bytes", &[]),
                used("dsec_swap_size_bytes", "dsec_swap_available_bytes", &[])
            ),
            format!(
                "Disk            {}; journal {}{journal_state}",
                used("dsec_disk_size_bytes", "dsec_disk_available_bytes", &["scratch"]),
                HumanBytes(self.count("dsec_journal_bytes", &[]))
            ),
        ]
        .join("\n")
    }

    fn to_json(&self) -> Value {
        json!({
            "running": self.count("dsec_sandboxes", &["running"]),
            "paused": self.count("dsec_sandboxes", &["paused"]),
            "starting": self.count("dsec_sandboxes", &["starting"]),
            "seats": self.count("dsec_seats", &["sandbox"]),
            "seats_taken": self.count("dsec_seats_taken", &["sandbox"]),
            "queued": self.count("dsec_queued", &["sandbox"]),
            "fncalls_running": self.count("dsec_seats_taken", &["fncall"]),
            "fncalls_queued": self.count("dsec_queued", &["fncall"]),
            "memory_size_bytes": self.count("dsec_memory_size_bytes", &[]),
            "memory_available_bytes": self.count("dsec_memory_available_bytes", &[]),
            "swap_size_bytes": self.count("dsec_swap_size_bytes", &[]),
            "swap_available_bytes": self.count("dsec_swap_available_bytes", &[]),
            "disk_size_bytes": self.count("dsec_disk_size_bytes", &["scratch"]),
            "disk_available_bytes": self.count("dsec_disk_available_bytes", &["scratch"]),
            "journal_bytes": self.count("dsec_journal_bytes", &[]),
            "journal_failing": self.count("dsec_journal_failing", &[]) > 0,
        })
    }
}
