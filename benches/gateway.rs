//! One gateway: how fast it places and routes, and what it adds to a command.
//!
//! The first two are **control plane only**. The nodes are stand-ins that speak the real protocol and run nothing.
//! The last is with the real node at `DSEC_ENDPOINT`. The gateway is `DSEC_BIN`, and all share this machine's cores.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use dsec_gateway::stand_in::StandIn;
use dsec_sdk::{Client, ContainerArgs, Sandbox};
use futures_util::future::try_join_all;
use tokio::task::{LocalSet, spawn_local};

const NODES: u32 = 160;
const NODE_CAPACITY: u32 = 3200;
const SANDBOXES: usize = 380_000;
/// Creates without and with keys take turns.
const TURNS: usize = 10;
const KEYED_TARGET: f64 = 0.7;
const IDLE: Duration = Duration::from_secs(3);
const CLIENTS: usize = 8;
const IN_FLIGHT: usize = 2048;
/// As in the report.
const SANDBOXES_PER_IMAGE: usize = 28;
const COMMANDS: usize = 2000;
const TOKEN: &str = "bench";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    latency().await?;
    control_plane().await
}

async fn control_plane() -> Result<()> {
    // The last is no member: clients reach it with no gateway, so it takes all that they send.
    let capacity = |id| if id > NODES { u32::MAX } else { NODE_CAPACITY };
    let nodes: Vec<_> = (1..=NODES + 1).map(|id| StandIn::new(id, capacity(id), Duration::ZERO)).collect();
    let endpoints = serve(&nodes)?;
    let (peer, members) = endpoints.split_last().context("there are no nodes")?;
    let gateway = Gateway::start(members).await?;
    let (clients, direct) = (connect(&[&gateway.endpoint]).await?, connect(&[peer]).await?);
    let (idle_kib, each_turn) = (gateway.resident_kib()?, SANDBOXES / TURNS);
    let (_, bare) = each(&[], SANDBOXES / 4, async |index| create(&direct, index, false).await).await?;

    let (mut sandboxes, mut turns) = (Vec::new(), [Vec::new(), Vec::new()]);
    for turn in 0..TURNS {
        let work = async |index| create(&clients, turn * each_turn + index, turn % 2 == 1).await;
        let (made, cost) = each(&[&gateway], each_turn, work).await?;
        sandboxes.extend(made);
        turns[turn % 2].push(cost);
    }
    let [unkeyed, keyed] = turns.map(|mut costs| {
        let mut median = |of: fn(&Cost) -> f64| {
            of(costs.select_nth_unstable_by(TURNS / 4, |one, other| of(one).total_cmp(&of(other))).1)
        };
        Cost { rate: median(|cost| cost.rate), cpu_us: median(|cost| cost.cpu_us) }
    });
    let loads: Vec<_> = nodes[..members.len()].iter().map(|node| node.sandboxes().len()).collect();
    // A stand-in fails a command for a sandbox that it has not made.
    let (_, commands) = each(&[&gateway], SANDBOXES, async |index| run_true(&sandboxes[index]).await).await?;
    let (full_kib, before) = (gateway.resident_kib()?, gateway.cpu()?);
    tokio::time::sleep(IDLE).await;
    let polls = (gateway.cpu()? - before).as_secs_f64() / IDLE.as_secs_f64();

    let second = Gateway::start(members).await?;
    let (both, clients) = ([&gateway, &second], connect(&[&gateway.endpoint, &second.endpoint]).await?);
    let work = async |index| create(&clients, SANDBOXES + index, index >= each_turn).await;
    let (_, both_unkeyed) = each(&both, each_turn, &work).await?;
    let (_, both_keyed) = each(&both, each_turn, async |index| work(each_turn + index).await).await?;

    println!("\nControl plane only, over {NODES} stand-in nodes\n");
    println!(
        "| | A second (measured) | Gateways' CPU for each (measured) | Ceiling of each gateway (derived) |"
    );
    println!("|---|---|---|---|");
    for (name, Cost { rate, cpu_us }) in [
        ("Creates", unkeyed),
        ("Creates with keys", keyed),
        ("Commands, one in each sandbox", commands),
        ("Creates, through two gateways", both_unkeyed),
        ("Creates with keys, through two gateways", both_keyed),
    ] {
        println!("| {name} | {rate:.0} | {cpu_us:.1} µs | {:.0} |", 1e6 / cpu_us);
    }
    let ratio = keyed.rate / unkeyed.rate;
    println!("\nCreates a second, {}", verdict(unkeyed.rate >= 10_000.0, "at least 10,000"));
    println!(
        "Straight to one stand-in: {:.0}, of which a gateway has {:.2}",
        bare.rate,
        unkeyed.rate / bare.rate
    );
    println!(
        "With keys: {ratio:.2} of the rate, and {:.2} by CPU time; {}",
        unkeyed.cpu_us / keyed.cpu_us,
        verdict(ratio >= KEYED_TARGET, &format!("at least {KEYED_TARGET}"))
    );
    println!(
        "Sandboxes on a node: {:?} to {:?}",
        loads.iter().min().unwrap_or(&0),
        loads.iter().max().unwrap_or(&0)
    );
    println!("Its memory: {} MiB, from {} when idle", full_kib >> 10, idle_kib >> 10);
    println!("Its polls: {:.1}% of a core", 100.0 * polls);
    Ok(())
}

/// The clients take the endpoints in turns.
async fn connect(endpoints: &[&String]) -> dsec_sdk::Result<Vec<Client>> {
    try_join_all(endpoints.iter().cycle().take(CLIENTS).map(|at| Client::connect(at, Some(TOKEN)))).await
}

async fn create(clients: &[Client], index: usize, has_key: bool) -> dsec_sdk::Result<Sandbox> {
    let args = ContainerArgs::new(format!("image-{}", index / SANDBOXES_PER_IMAGE));
    clients[index % CLIENTS].run_container(if has_key { args.key(index.to_string()) } else { args }).await
}

/// Gives each node a port. All are served by one thread.
fn serve(nodes: &[Arc<StandIn>]) -> Result<Vec<String>> {
    async fn accept(node: Arc<StandIn>, socket: TcpListener) -> std::io::Result<()> {
        socket.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(socket)?;
        loop {
            let (stream, _) = listener.accept().await?;
            stream.set_nodelay(true)?;
            spawn_local(node.clone().serve(stream, Some(TOKEN.into())));
        }
    }
    let (mut endpoints, mut servers) = (Vec::new(), Vec::new());
    for node in nodes {
        let socket = TcpListener::bind("127.0.0.1:0")?;
        endpoints.push(format!("tcp://{}", socket.local_addr()?));
        servers.push((node.clone(), socket));
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::spawn(move || {
        let tasks = LocalSet::new();
        for (node, socket) in servers {
            tasks.spawn_local(accept(node, socket));
        }
        runtime.block_on(tasks);
    });
    Ok(endpoints)
}

async fn latency() -> Result<()> {
    let node = std::env::var("DSEC_ENDPOINT").context("DSEC_ENDPOINT must name a real node")?;
    let gateway = Gateway::start(std::slice::from_ref(&node)).await?;
    let direct = Client::connect(&node, None).await?.run_container(ContainerArgs::new("debian")).await?;
    let through = Client::connect(&gateway.endpoint, Some(TOKEN)).await?.attach(direct.id()).await?;
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..COMMANDS {
        for (sandbox, times) in [&direct, &through].into_iter().zip(&mut times) {
            let start = Instant::now();
            run_true(sandbox).await?;
            times.push(start.elapsed());
        }
    }
    direct.stop().await?;
    let [direct_ms, through_ms] =
        times.map(|mut times| times.select_nth_unstable(COMMANDS / 2).1.as_secs_f64() * 1e3);
    let added_ms = through_ms - direct_ms;
    println!("`true` in a real sandbox, p50 of {COMMANDS} taken in turns (measured)");
    println!("  on the node's socket  {direct_ms:8.3} ms");
    println!("  through a gateway     {through_ms:8.3} ms, or {:.2}x", through_ms / direct_ms);
    println!(
        "  added                 {added_ms:8.3} ms  {}",
        verdict(added_ms <= (0.3 * direct_ms).max(0.3), "at most 0.3 ms or 30%")
    );
    Ok(())
}

async fn run_true(sandbox: &Sandbox) -> dsec_sdk::Result<()> {
    sandbox.run(dsec_sdk::Command::new(["true"])).await.map(drop)
}

#[derive(Clone, Copy)]
struct Cost {
    /// A second.
    rate: f64,
    /// Of the gateways, for each.
    cpu_us: f64,
}

/// Does `count` pieces of work, many at a time.
async fn each<T>(
    gateways: &[&Gateway],
    count: usize,
    work: impl AsyncFn(usize) -> dsec_sdk::Result<T>,
) -> Result<(Vec<T>, Cost)> {
    let cpu = || gateways.iter().map(|gateway| gateway.cpu()).sum::<Result<Duration>>();
    let (before, start) = (cpu()?, Instant::now());
    let lane = async |first: usize| {
        let mut results = Vec::new();
        for index in (first..count).step_by(IN_FLIGHT) {
            results.push(work(index).await?);
        }
        anyhow::Ok(results)
    };
    let results = try_join_all((0..IN_FLIGHT).map(lane)).await?.into_iter().flatten().collect();
    let rate = count as f64 / start.elapsed().as_secs_f64();
    Ok((results, Cost { rate, cpu_us: (cpu()? - before).as_secs_f64() * 1e6 / count as f64 }))
}

fn verdict(is_met: bool, target: &str) -> String {
    format!("{target}: {}", if is_met { "met" } else { "MISSED" })
}

struct Gateway {
    process: Child,
    endpoint: String,
}

impl Gateway {
    async fn start(nodes: &[String]) -> Result<Self> {
        let endpoint = format!("tcp://{}", TcpListener::bind("127.0.0.1:0")?.local_addr()?);
        let mut command = Command::new(std::env::var("DSEC_BIN").context("DSEC_BIN must name the binary")?);
        command.args(["gateway", "--listen", &endpoint, "--node"]).args(nodes);
        let process =
            command.env("DSEC_TOKEN", TOKEN).env("DSEC_LOG", "error").stdin(Stdio::null()).spawn()?;
        let mut gateway = Self { process, endpoint };
        while Client::connect(&gateway.endpoint, Some(TOKEN)).await.is_err() {
            anyhow::ensure!(gateway.process.try_wait()?.is_none(), "the gateway has exited");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(gateway)
    }

    fn resident_kib(&self) -> Result<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
        Ok(line.context("the gateway has no memory")?.parse()?)
    }

    fn cpu(&self) -> Result<Duration> {
        let figures = std::fs::read_to_string(format!("/proc/{}/schedstat", self.process.id()))?;
        Ok(Duration::from_nanos(figures.split(' ').next().unwrap_or_default().parse()?))
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}
