//! A real node's service times, as its clients can measure them.
//!
//! One call at a time gives each step's latency. Enough at once to fill every core give its processor time. Where
//! the latency is the longer, the rest is a wait, and where it is the shorter, the rest happens in the background.

use std::time::Duration;

use dsec_sdk::{Metric, Sandbox};
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep};

use crate::live::{Rig, spin, timed};
use crate::scenario::Service;
use crate::{Error, Result, Scenario};

const LONE_CALLS: usize = 100;
/// Lets the last call's work in the background end.
const PACE: Duration = Duration::from_millis(20);
const SETTLE: Duration = Duration::from_millis(500);
const ROUNDS: usize = 5;
const BURST_PER_CORE: u32 = 50;
/// Enough calls at once that no core idles.
const BUSY_PER_CORE: u32 = 4;
const CHURN: Duration = Duration::from_secs(5);
const TURNS: u64 = 50_000;
/// A shard's part of a create's work, from a profile.
const SHARD_SHARE: f64 = 0.1;

#[derive(Clone, Copy, Debug)]
struct Shape {
    shards: u32,
    seats: u32,
    memory: f64,
}

/// Gives a profile, as TOML. The node should be idle, and have a shard for each core unless `cores` is given.
pub async fn calibrate(rig: &Rig<'_>, cores: Option<u32>) -> Result<String> {
    let shape = shape(&rig.client.metrics().await?)?;
    let cores = cores.unwrap_or(shape.shards);
    let service = rig.tidy(measure(rig, shape, cores).await).await?;
    let line = |key, seconds: f64, source| format!("{key} = \"{:.3} us\"  # {source}\n", seconds * 1e6);
    let times = [
        line("round_trip", service.round_trip, "measured"),
        line("shard", service.shard, "fitted"),
        line("launcher", service.launcher, "fitted"),
        line("init", service.init, "fitted"),
        line("create_background", service.create_background, "fitted"),
        line("create_wait", service.create_wait, "fitted"),
        line("command", service.command, "measured"),
        line("command_wait", service.command_wait, "fitted"),
        line("stop", service.stop, "measured"),
        line("stop_background", service.stop_background, "fitted"),
        line("shell_loop", service.shell_loop, "measured"),
    ];
    let Shape { shards, seats, memory } = shape;
    let node = format!(
        "cores = {cores}  # measured\nshards = {shards}  # measured\nseats = {seats}  # measured\nmemory = \"{memory} B\"  # measured"
    );
    Ok(format!(
        "# From `dsec sim calibrate`. Without [node], it keeps a scenario's own nodes.\n[node]\n{node}\n\n[service]\n{}",
        times.concat()
    ))
}

fn shape(metrics: &[Metric]) -> Result<Shape> {
    let value = |name: &str| {
        let samples = metrics.iter().filter(|metric| metric.name == name).flat_map(|metric| &metric.samples);
        samples
            .filter(|sample| sample.labels.get("kind").is_none_or(|kind| kind == "sandbox"))
            .map(|sample| sample.value)
            .sum::<f64>()
    };
    if value("dsec_build_info") != 1.0 {
        return Err(Error::Scenario(
            "calibration needs the endpoint of one node, and the operator's token".into(),
        ));
    }
    Ok(Shape {
        shards: value("dsec_shards") as u32,
        seats: value("dsec_seats") as u32,
        memory: value("dsec_memory_size_bytes"),
    })
}

async fn measure(rig: &Rig<'_>, shape: Shape, cores: u32) -> Result<Service> {
    let mut lone = Vec::new();
    for _ in 0..LONE_CALLS {
        sleep(PACE).await;
        let (sandbox, create) = timed(rig.client.run_container(rig.args())).await?;
        let (_, round_trip) = timed(sandbox.info()).await?;
        let ((), command) = timed(spin(&sandbox, 0)).await?;
        lone.push([create, round_trip, command, timed(sandbox.stop()).await?.1]);
    }
    let [create, round_trip, command, stop] = medians(&lone);

    let size = (BURST_PER_CORE * cores).min(shape.seats);
    let at_once = (BUSY_PER_CORE * cores).min(size);
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        sleep(SETTLE).await;
        rounds.push(crowd(rig, size, at_once, cores).await?);
    }
    let [create_cpu, crowded_p50, command_cpu, turn] = medians(&rounds);
    let cycle_cpu = churn(rig, at_once).await? * f64::from(cores);

    let foreground = create_cpu.min(create - round_trip);
    let stop_cpu = (cycle_cpu - create_cpu).max(0.0);
    let service = Service {
        round_trip,
        shard: SHARD_SHARE * foreground,
        create_background: create_cpu - foreground,
        create_wait: create - round_trip - foreground,
        command: command_cpu,
        command_wait: (command - round_trip - command_cpu).max(0.0),
        stop: stop_cpu.min(stop),
        stop_background: (stop_cpu - stop).max(0.0),
        shell_loop: turn,
        ..Service::default()
    };
    fit_launcher(service, foreground, shape, cores, size, crowded_p50)
}

/// The processor time of a create, the median latency of a burst of them, and the processor time of an empty command
/// and of a turn of its loop.
async fn crowd(rig: &Rig<'_>, size: u32, spinners: u32, cores: u32) -> Result<[f64; 4]> {
    let each = |seconds: f64, count: u32| seconds * f64::from(cores) / f64::from(count);
    let (made, burst) =
        timed(try_join_all((0..size).map(|_| timed(rig.client.run_container(rig.args()))))).await?;
    let (sandboxes, latencies): (Vec<Sandbox>, Vec<_>) =
        made.into_iter().map(|(sandbox, time)| (sandbox, [time])).unzip();
    let spin_in = async |count: u32, turns| {
        timed(try_join_all(sandboxes[..count as usize].iter().map(|sandbox| spin(sandbox, turns)))).await
    };
    let command = each(spin_in(size, 0).await?.1, size);
    let turn = (each(spin_in(spinners, TURNS).await?.1, spinners) - command).max(1e-6) / TURNS as f64;
    try_join_all(sandboxes.iter().map(Sandbox::stop)).await?;
    Ok([each(burst, size), medians(&latencies)[0], command, turn])
}

/// The time for each create with its stop, over long enough for the kernel's late cleaning up to count.
async fn churn(rig: &Rig<'_>, at_once: u32) -> Result<f64> {
    let end = Instant::now() + CHURN;
    let cycles = async |_| {
        let mut count = 0;
        while Instant::now() < end {
            rig.client.run_container(rig.args()).await?.stop().await?;
            count += 1;
        }
        Ok(count)
    };
    let (counts, time) = timed(try_join_all((0..at_once).map(cycles))).await?;
    Ok(time / f64::from(counts.into_iter().sum::<u32>()))
}

/// Splits a create's work between the launcher, which takes one at a time, and the new agents, which share the
/// cores with it. The more the launcher has, the sooner the first half of a burst is done.
fn fit_launcher(
    service: Service,
    foreground: f64,
    shape: Shape,
    cores: u32,
    size: u32,
    p50: f64,
) -> Result<Service> {
    let burst = Scenario::parse(&format!(
        "duration = '0 s'\ncluster.nodes = 1\nnode = {{ cores = {cores}, shards = {} }}\n[workload.burst]\nsandboxes = {size}\n\
         job_size = {size}\nsubmit_rate = '1e6/s'\nlifetime = '1 min'\nbase_size = '0 B'\nwith_workspace = 0\nmemory = '0 B'",
        shape.shards
    ))?;
    let mut best = (f64::INFINITY, service);
    for share in (1..=19).map(|step| f64::from(step) / 20.0) {
        let rest = foreground - service.shard;
        let service = Service {
            launcher: share * rest,
            init: (1.0 - share) * rest,
            variation: burst.service.variation,
            ..service
        };
        let error =
            (crate::run(&Scenario { service, ..burst.clone() }, |_, _| ())?.create_latency_s.p50 - p50).abs();
        if error < best.0 {
            best = (error, service);
        }
    }
    Ok(best.1)
}

fn medians<const N: usize>(rows: &[[f64; N]]) -> [f64; N] {
    std::array::from_fn(|column| {
        let mut values: Vec<_> = rows.iter().map(|row| row[column]).collect();
        *values.select_nth_unstable_by(rows.len() / 2, f64::total_cmp).1
    })
}
