//! The stages that all of a node's work passes through: the CPU time of each for one operation, and the ceiling that
//! follows. First the engine alone, on the stand-in backend, and then the real node at `DSEC_ENDPOINT`, if that is set.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use dsec_sdk::{Client, Command, ContainerArgs, Sandbox};
use futures_util::future::try_join_all;

const SHARDS: u16 = 64;
/// Those of a node of the report.
const CORES: f64 = 190.0;
const LIVE: usize = 3200;

/// Longer than any idle thread of a node stays.
const SETTLING: Duration = Duration::from_secs(4);
/// With [`SETTLING`], until each shard has removed its spare container.
const SPARES_LAST: Duration = Duration::from_secs(8);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if std::env::args().all(|argument| argument != "--real-only") {
        stand_in().await?;
    }
    match std::env::var("DSEC_ENDPOINT") {
        Ok(endpoint) => real(&endpoint).await,
        Err(_) => Ok(()),
    }
}

async fn stand_in() -> Result<()> {
    let root = tempfile::tempdir_in("/var/tmp")?;
    let socket = root.path().join("sock");
    dsec_engine::stand_in::serve(root.path(), UnixListener::bind(&socket)?, SHARDS, (2 * LIVE).try_into()?)?;
    let (endpoint, engine) = (format!("unix://{}", socket.display()), std::process::id());
    // Shard 0 admits, so the client takes the next.
    drop(Client::connect(&endpoint, None).await?);
    let client = Client::connect(&endpoint, None).await?;
    let live: Arc<[Sandbox]> = try_join_all((0..LIVE).map(|_| client.run_container(debian()))).await?.into();

    println!(
        "| Stand-in, {SHARDS} shards | For each | CPU time (measured) | Ceiling a second (derived) |\n|---|---|---|---|"
    );
    let row = |stage: &str, each: &str, us: f64, cores: f64| {
        println!("| {stage} | {each} | {us:.2} µs | {} |", rounded(cores * 1e6 / us));
    };
    let cycle = |_| {
        let client = client.clone();
        async move { Ok(client.run_container(debian()).await?.stop().await?) }
    };
    let cycles = load(engine, 30_000, 2048, cycle).await?;
    let command = |number: usize| {
        let sandbox = live[number % LIVE].clone();
        async move { Ok(sandbox.run(Command::new(["true"])).await.map(drop)?) }
    };
    let commands = load(engine, 200_000, LIVE, command).await?;
    let connect = |_| {
        let endpoint = endpoint.clone();
        async move { Ok(Client::connect(&endpoint, None).await.map(drop)?) }
    };
    let connections = load(engine, 5000, 64, connect).await?;

    row("Shard 0, which accepts", "connection", connections[0], 1.0);
    row("Shard 0, which admits", "create and stop", cycles[0], 1.0);
    for (each, shards) in [("create and stop", &cycles), ("command", &commands)] {
        row("The shard of one client's connection", each, shards[1], 1.0);
    }
    for (each, shards) in [("create and stop", &cycles), ("command", &commands)] {
        let own_us = shards[2..].iter().sum::<f64>() * f64::from(SHARDS) / f64::from(SHARDS - 2);
        row(&format!("A sandbox's own shard, of {CORES}"), each, own_us, CORES);
    }
    Ok(())
}

async fn real(endpoint: &str) -> Result<()> {
    let socket = UnixStream::connect(endpoint.trim_start_matches("unix://"))?;
    let supervisor =
        rustix::net::sockopt::socket_peercred(&socket)?.pid.as_raw_nonzero().get().cast_unsigned();
    let client = Client::connect(endpoint, None).await?;
    let engine = with_role(supervisor, "engine")?;
    let shards = shard_times_us(engine)?.len();
    let census = async |when: &str| {
        tokio::time::sleep(SETTLING).await;
        let all = family(supervisor);
        let sum = |file, name| all.iter().filter_map(|pid| figure(*pid, file, name)).sum::<f64>();
        let (threads, mib) = (sum("status", "Threads:"), sum("smaps_rollup", "Pss:") / 1024.0);
        format!("| {when} | {threads} | {:.1} | {} | {mib:.0} MiB |", threads / shards as f64, all.len())
    };
    let fresh = census("Just started").await;

    println!(
        "\n| Containers, {shards} shards | For each | CPU time (measured) | Ceiling a second (derived) |\n|---|---|---|---|"
    );
    let row = |stage: &str, each: &str, us: f64, cores: f64| {
        println!("| {stage} | {each} | {us:.0} µs | {} |", rounded(cores * 1e6 / us));
    };
    // A rule that allows nothing gives a sandbox a link, and sends no packet.
    for (args, has_link) in [(debian(), false), (debian().network_rule("pypi", false), true)] {
        let live: Arc<[Sandbox]> =
            try_join_all((0..128).map(|_| client.run_container(args.clone()))).await?.into();
        let router_us = || if has_link { with_role(supervisor, "router").and_then(cpu_us) } else { Ok(0.0) };
        let cycle = |_| {
            let (client, args) = (client.clone(), args.clone());
            async move { Ok(client.run_container(args).await?.stop().await?) }
        };
        let command = |number: usize| {
            let sandbox = live[number % live.len()].clone();
            async move { Ok(sandbox.run(Command::new(["true"])).await.map(drop)?) }
        };
        let (start, cycles, between) = (router_us()?, load(engine, 512, 64, cycle).await?, router_us()?);
        let (commands, end) = (load(engine, 4096, 128, command).await?, router_us()?);
        for (each, shards, router_us) in [
            ("create and stop", cycles, (between - start) / 512.0),
            ("command", commands, (end - between) / 4096.0),
        ] {
            if has_link {
                row("The router, were all its work serial", each, router_us, 1.0);
            } else {
                row("The busiest shard", each, shards.iter().copied().fold(0.0, f64::max), 1.0);
                row(&format!("All shards, on {CORES} cores"), each, shards.iter().sum(), CORES);
            }
        }
        try_join_all(live.iter().map(Sandbox::stop)).await?;
    }

    println!(
        "\n| An idle node of {shards} shards (measured) | Threads | For each shard | Processes | Memory (PSS) |"
    );
    tokio::time::sleep(SPARES_LAST).await;
    println!("|---|---|---|---|---|\n{fresh}\n{}", census("After that work").await);
    Ok(())
}

fn debian() -> ContainerArgs {
    ContainerArgs::new("debian")
}

/// Does `count` operations, `at_once` at a time. Gives each shard's CPU time, divided by the count.
async fn load<F>(
    engine: u32,
    count: usize,
    at_once: usize,
    operation: impl Fn(usize) -> F,
) -> Result<Vec<f64>>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (before, mut running) = (shard_times_us(engine)?, tokio::task::JoinSet::new());
    for number in 0..count {
        if running.len() == at_once {
            running.join_next().await.context("some are running")???;
        }
        running.spawn(operation(number));
    }
    running.join_all().await.into_iter().collect::<Result<()>>()?;
    let after = shard_times_us(engine)?;
    Ok(after.iter().zip(before).map(|(after, before)| (after - before) / count as f64).collect())
}

/// By shard, in the kernel too.
fn shard_times_us(engine: u32) -> Result<Vec<f64>> {
    let mut times = BTreeMap::new();
    for thread in fs::read_dir(format!("/proc/{engine}/task"))?.flatten() {
        let read = |file| fs::read_to_string(thread.path().join(file)).unwrap_or_default();
        if let Some(index) =
            read("comm").strip_prefix("shard-").and_then(|rest| rest.split(['-', '\n']).next())
        {
            let time_ns: f64 = read("schedstat").split(' ').next().unwrap_or_default().parse().unwrap_or(0.0);
            // A thread that a shard has only just started still has its name.
            times.entry(index.parse::<u16>()?).or_insert(time_ns / 1e3);
        }
    }
    Ok(times.into_values().collect())
}

/// The fields of `/proc/PID/stat` from the state on.
fn stat(pid: u32) -> Option<Vec<String>> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(text.rsplit_once(") ")?.1.split(' ').map(str::to_owned).collect())
}

/// With the threads that have ended. The kernel gives it in hundredths of a second.
fn cpu_us(pid: u32) -> Result<f64> {
    let fields = stat(pid).context("the process has gone")?;
    Ok((fields[11].parse::<f64>()? + fields[12].parse::<f64>()?) * 1e4)
}

fn figure(pid: u32, file: &str, name: &str) -> Option<f64> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

/// A process and all its descendants.
fn family(head: u32) -> Vec<u32> {
    let pids = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    let parents: Vec<(u32, u32)> = pids.filter_map(|pid| Some((pid, stat(pid)?[1].parse().ok()?))).collect();
    let (mut all, mut next) = (vec![head], 0);
    while let Some(&member) = all.get(next) {
        all.extend(parents.iter().filter(|(_, parent)| *parent == member).map(|(pid, _)| *pid));
        next += 1;
    }
    all
}

fn with_role(supervisor: u32, role: &str) -> Result<u32> {
    let has_role = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|it| it.contains(&format!("internal\0{role}")))
    };
    family(supervisor).into_iter().find(has_role).with_context(|| format!("the node has no {role}"))
}

/// To two digits, with commas.
fn rounded(value: f64) -> String {
    let unit = 10_f64.powf((value.log10().floor() - 1.0).max(0.0));
    let digits = format!("{:.0}", (value / unit).floor() * unit);
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}
