//! Service times under which the simulator gives what the probes have seen.

use super::probes::{Seen, Sizes};
use crate::live::{Figures, predict};
use crate::outcome::Percentiles;
use crate::scenario::Service;
use crate::spread::Spread;
use crate::{Result, Scenario};

/// A shard's part of a create's work, from a profile.
const SHARD_SHARE: f64 = 0.1;
/// Of the cores, for the light load.
const LIGHT_SHARE: f64 = 0.2;
const LIGHT_SECONDS: f64 = 8.0;
const LIGHT_COMMAND: f64 = 2e-3;
const MAX_LIGHT_SANDBOXES: f64 = 10_000.0;
const SHORTEST_WAIT: f64 = 1e-5;
/// A wait's p99 over its median.
const LONGEST_TAIL: f64 = 200.0;

/// `node` is the table of that name.
fn scenario(node: &str, seconds: f64, workload: &str) -> Result<Scenario> {
    Scenario::parse(&format!(
        "duration = '{seconds} s'\ncluster.nodes = 1\n{node}\n[workload.probe]\n{workload}\nbase_size = '0 B'\n\
         with_workspace = 0\nmemory = '0 B'\nshared_memory = '0 B'\npreempted = 0"
    ))
}

/// All but the waits.
///
/// A create's work is split between the launcher, which takes one at a time, and the new agents, which share the cores
/// with it. The more the launcher has, the sooner the first half of a burst is done. The burst's end gives the sum.
pub fn work(node: &str, Sizes { cores, burst: size, .. }: Sizes, seen: &Seen) -> Result<Service> {
    let all_at_once =
        format!("sandboxes = {size}\njob_size = {size}\nsubmit_rate = '1e6/s'\nlifetime = '1 min'");
    let burst = scenario(node, 0.0, &all_at_once)?;
    let with = |create: f64, launcher_share: f64| {
        let own = create.min(seen.lone_create - seen.round_trip).max(0.0);
        let stop = (seen.life - create - seen.first_command.max(seen.command)).max(0.0);
        Service {
            round_trip: seen.round_trip,
            shard: SHARD_SHARE * own,
            launcher: (1.0 - SHARD_SHARE) * own * launcher_share,
            init: (1.0 - SHARD_SHARE) * own * (1.0 - launcher_share),
            create_ahead: create - own,
            command: seen.command,
            first_command: (seen.first_command - seen.command).max(0.0),
            stop: stop.min(seen.lone_stop),
            stop_background: (stop - seen.lone_stop).max(0.0),
            best_effort_share: (1.0 - 1.0 / seen.burst_slowdown).clamp(0.0, Service::MAX_BEST_EFFORT_SHARE),
            shell_loop: seen.turn,
            variation: burst.service.variation,
            ..Service::default()
        }
    };
    let (mut create, mut best) = (seen.burst_max * f64::from(cores) / f64::from(size), (f64::INFINITY, None));
    for share in (1..=19).map(|step| f64::from(step) / 20.0) {
        let latency = |create| {
            let service = Service { best_effort_share: 0.0, ..with(create, share) };
            predict(&Scenario { service, ..burst.clone() }).map(|run| run.create_latency_s)
        };
        create *= seen.burst_max / latency(create)?.max;
        let error = (latency(create)?.p50 - seen.burst_p50).abs();
        if error < best.0 {
            best = (error, Some(with(create, share)));
        }
    }
    Ok(best.1.unwrap_or(with(create, 0.5)))
}

/// Lone sandboxes at random times, whose commands all have the same work.
pub fn light_load(node: &str, cores: u32, service: Service, life: f64) -> Result<Scenario> {
    let each = life + service.command + 2.0 * LIGHT_COMMAND;
    let count = (LIGHT_SHARE * f64::from(cores) * LIGHT_SECONDS / each).ceil().min(MAX_LIGHT_SANDBOXES);
    let workload = format!(
        "sandboxes = {count}\njob_size = 1\ncommands_each = 2\nthink_time = '50 ms'\ncommand_cpu = '{LIGHT_COMMAND} s'"
    );
    Ok(Scenario { service, seed: 1000, ..scenario(node, LIGHT_SECONDS, &workload)? })
}

/// What the light load's latencies have beyond work and queues: wake-ups, cold caches and the host's own pauses.
pub fn waits(mut light: Scenario, measured: &Figures) -> Result<Service> {
    let mut waits = [(SHORTEST_WAIT, SHORTEST_WAIT); 2];
    let both = |run: &Figures| [run.create_latency_s, run.command_latency_s];
    for _ in 0..16 {
        let simulated = both(&predict(&light)?);
        for ((median, tail), (real, Percentiles { p50, p99, .. })) in
            waits.iter_mut().zip(both(measured).into_iter().zip(simulated))
        {
            // In small steps, since each of the two moves both percentiles.
            *median = (*median + 0.6 * (real.p50 - p50)).max(SHORTEST_WAIT);
            *tail = (*tail + 0.6 * (real.p99 - p99)).clamp(*median, *median * LONGEST_TAIL);
        }
        [light.service.create_wait, light.service.command_wait] =
            waits.map(|(median, p99)| Spread::with_p99(median, p99));
    }
    Ok(light.service)
}
