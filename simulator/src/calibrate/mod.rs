//! A real node's service times, as its clients can measure them.
//!
//! Enough calls at once to fill every core give each step's processor time. One at a time gives the part of that
//! which the call waits for, and the rest happens before it or after it. A light load gives the waits, with their tails.

mod fit;
mod probes;

use dsec_sdk::Metric;

use self::probes::Sizes;
use crate::live::Rig;
use crate::scenario::Service;
use crate::spread::Spread;
use crate::{Error, Result};

const BUSY_PER_CORE: u32 = 4;
const BURST_PER_CORE: u32 = 16;

#[derive(Clone, Copy, Debug)]
struct Shape {
    shards: u32,
    seats: u32,
    memory: f64,
}

/// Gives a profile, as TOML. The node should be idle, and have a shard for each core unless `cores` is given.
pub async fn calibrate(rig: &Rig<'_>, cores: Option<u32>) -> Result<String> {
    let Shape { shards, seats, memory } = shape(&rig.client.metrics().await?)?;
    if seats < 2 {
        return Err(Error::Scenario("calibration needs a node that admits two sandboxes or more".into()));
    }
    let cores = cores.unwrap_or(shards);
    let node = format!(
        "[node]\ncores = {cores}  # measured\nshards = {shards}  # measured\nseats = {seats}  # measured\nmemory = \"{memory} B\"  # measured"
    );
    let busy = (BUSY_PER_CORE * cores).min(seats / 2);
    let sizes = Sizes { cores, busy, burst: (BURST_PER_CORE * cores).min(seats - busy) };
    let seen = rig.tidy(probes::run(rig, sizes).await).await?;
    let light = fit::light_load(&node, cores, fit::work(&node, sizes, &seen)?, seen.life)?;
    let measured = rig.replay(&light).await?;
    let service = describe(&fit::waits(light, &measured)?);
    Ok(format!(
        "# From `dsec sim calibrate`. Without [node], it keeps a scenario's own nodes.\n{node}\n\n[service]\n{service}"
    ))
}

fn describe(service: &Service) -> String {
    let time = |seconds: f64| format!("\"{:.3} us\"", seconds * 1e6);
    let spread = |spread: Spread| {
        let [median, p99] = spread.median_and_p99().map(time);
        format!("{{ median = {median}, p99 = {p99} }}")
    };
    let lines = [
        ("round_trip", time(service.round_trip), "measured"),
        ("shard", time(service.shard), "fitted"),
        ("launcher", time(service.launcher), "fitted"),
        ("init", time(service.init), "fitted"),
        ("create_ahead", time(service.create_ahead), "fitted"),
        ("create_background", time(service.create_background), "fitted"),
        ("create_wait", spread(service.create_wait), "fitted"),
        ("command", time(service.command), "measured"),
        ("first_command", time(service.first_command), "measured"),
        ("command_wait", spread(service.command_wait), "fitted"),
        ("stop", time(service.stop), "measured"),
        ("stop_background", time(service.stop_background), "fitted"),
        ("best_effort_share", format!("\"{:.1}%\"", 100.0 * service.best_effort_share), "measured"),
        ("shell_loop", time(service.shell_loop), "measured"),
    ];
    lines.map(|(key, value, source)| format!("{key} = {value}  # {source}\n")).concat()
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
