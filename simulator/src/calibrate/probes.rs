//! The loads that a calibration puts on a node, and what it sees of them. Times are seconds.

use std::cell::Cell;
use std::time::Duration;

use dsec_sdk::Sandbox;
use futures_util::future::{try_join, try_join_all};
use tokio::time::{Instant, sleep};

use crate::Result;
use crate::live::{Rig, median, spin, timed};

const ROUNDS: usize = 5;
/// Lets work in the background end.
const SETTLE: Duration = Duration::from_millis(250);
const COMMANDS: Duration = Duration::from_millis(400);
/// Long enough for the kernel's late cleaning up to count.
const LIVES: Duration = Duration::from_secs(5);
const TURNS: u64 = 10_000;

/// How many sandboxes the probes have at once.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub cores: u32,
    /// Enough that no core idles.
    pub busy: u32,
    pub burst: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Seen {
    /// The latencies of calls on an idle node. That of a create is among the quickest.
    pub round_trip: f64,
    pub lone_create: f64,
    pub lone_stop: f64,
    /// The latencies of creates that come at once.
    pub burst_p50: f64,
    pub burst_max: f64,
    /// How much longer they take while best-effort commands want every core.
    pub burst_slowdown: f64,
    /// Processor times. A life is a create, a first command that does nothing, and a stop.
    pub command: f64,
    pub first_command: f64,
    pub turn: f64,
    pub life: f64,
}

/// The probes take turns, so that a slow moment of the host's spoils one round of each at most.
pub async fn run(rig: &Rig<'_>, sizes: Sizes) -> Result<Seen> {
    let (mut rounds, mut lone) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        for _ in 0..8 {
            sleep(SETTLE / 10).await;
            let (sandbox, create) = timed(rig.client.run_container(rig.args())).await?;
            let (_, round_trip) = timed(sandbox.info()).await?;
            spin(&sandbox, 0).await?;
            lone.push([round_trip, create, timed(sandbox.stop()).await?.1]);
        }
        rounds.push(round(rig, sizes).await?);
    }
    let [round_trip, _, lone_stop] = medians(&lone);
    lone.sort_by(|one, other| one[1].total_cmp(&other[1]));
    let [burst_p50, burst_max, burst_slowdown, command, first_command, turn] = medians(&rounds);
    // The commands fill the gaps in which creates and stops only wait, so that this is processor time.
    let live = async |_| {
        let sandbox = rig.client.run_container(rig.args()).await?;
        spin(&sandbox, TURNS).await?;
        sandbox.stop().await
    };
    let life = processor_time(Sizes { busy: sizes.busy + sizes.burst, ..sizes }, LIVES, live).await?;
    sleep(SETTLE).await;
    Ok(Seen {
        round_trip,
        lone_create: lone[lone.len() / 10][1],
        lone_stop,
        burst_p50,
        burst_max,
        burst_slowdown,
        command,
        first_command,
        turn,
        life: (life - turn * TURNS as f64).max(0.0),
    })
}

async fn round(rig: &Rig<'_>, sizes: Sizes) -> Result<[f64; 6]> {
    let (busy, _) = burst(rig, sizes.busy).await?;
    try_join_all(busy.iter().map(|sandbox| spin(sandbox, 0))).await?;
    let command = processor_time(sizes, COMMANDS, async |lane| spin(&busy[lane], 0).await).await?;
    let long = processor_time(sizes, 2 * COMMANDS, async |lane| spin(&busy[lane], TURNS).await).await?;

    let (made, alone) = burst(rig, sizes.burst).await?;
    // What a create leaves to the background must not count here.
    sleep(SETTLE / 4).await;
    let (_, first_commands) = timed(try_join_all(made.iter().map(|sandbox| spin(sandbox, 0)))).await?;
    stop(&made).await?;

    let is_over = Cell::new(false);
    let keep_busy = async |sandbox| {
        while !is_over.get() {
            spin(sandbox, 3 * TURNS).await?;
        }
        Ok(())
    };
    let beside = async { burst(rig, sizes.burst).await.inspect(|_| is_over.set(true)) };
    let (_, (made, beside)) = try_join(try_join_all(busy.iter().map(keep_busy)), beside).await?;
    try_join(stop(&made), stop(&busy)).await?;
    Ok([
        median(alone.iter().copied()),
        alone.iter().copied().fold(0.0, f64::max),
        beside.iter().sum::<f64>() / alone.iter().sum::<f64>(),
        command,
        first_commands * f64::from(sizes.cores) / f64::from(sizes.burst),
        (long - command).max(1e-6) / TURNS as f64,
    ])
}

/// With the latency of each.
async fn burst(rig: &Rig<'_>, size: u32) -> Result<(Vec<Sandbox>, Vec<f64>)> {
    let creates = (0..size).map(|_| timed(rig.client.run_container(rig.args())));
    Ok(try_join_all(creates).await?.into_iter().unzip())
}

async fn stop(sandboxes: &[Sandbox]) -> Result<()> {
    try_join_all(sandboxes.iter().map(Sandbox::stop)).await?;
    sleep(SETTLE).await;
    Ok(())
}

/// Of one piece of `work`, which all busy lanes repeat for a `time`. It includes what no call waits for.
async fn processor_time(
    sizes: Sizes,
    time: Duration,
    work: impl AsyncFn(usize) -> dsec_sdk::Result<()>,
) -> Result<f64> {
    let end = Instant::now() + time;
    let repeat = async |lane| {
        let mut count = 0;
        while count == 0 || Instant::now() < end {
            work(lane).await?;
            count += 1;
        }
        Ok(count)
    };
    let (counts, elapsed) = timed(try_join_all((0..sizes.busy as usize).map(repeat))).await?;
    Ok(elapsed * f64::from(sizes.cores) / f64::from(counts.into_iter().sum::<u32>()))
}

fn medians<const N: usize>(rows: &[[f64; N]]) -> [f64; N] {
    std::array::from_fn(|column| median(rows.iter().map(|row| row[column])))
}
