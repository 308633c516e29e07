//! A scenario's jobs on a real node, to hold a prediction against.

use std::cell::RefCell;
use std::time::Duration;

use dsec_sdk::{Client, Command, ContainerArgs, ErrorKind, Sandbox};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::Serialize;
use tokio::time::{Instant, sleep, sleep_until};

use crate::jobs::{self, Order};
use crate::outcome::{Latencies, Percentiles};
use crate::scenario::Workload;
use crate::{Error, Outcome, Result, Scenario};

const MAX_SANDBOXES: u32 = 30_000;
const MAX_DURATION: f64 = 3600.0;
/// A small scenario's p99 is one of its few slowest calls, and so differs from run to run.
const SIMULATIONS: u64 = 9;

/// What a simulation and a real run both have.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Figures {
    pub sandboxes_created: u64,
    pub completion_s: f64,
    pub create_latency_s: Percentiles,
    pub command_latency_s: Percentiles,
}

impl From<&Outcome> for Figures {
    fn from(
        &Outcome { sandboxes_created, completion_s, create_latency_s, command_latency_s, .. }: &Outcome,
    ) -> Self {
        Self { sandboxes_created, completion_s, create_latency_s, command_latency_s }
    }
}

/// The median of each figure, over several simulations of the same jobs.
pub fn predict(scenario: &Scenario) -> Result<Figures> {
    let run =
        |noise| crate::run(&Scenario { noise, ..scenario.clone() }, |_, _| ()).map(|run| Figures::from(&run));
    let runs = (0..SIMULATIONS).map(run).collect::<Result<Vec<_>>>()?;
    let percentiles = |of: fn(&Figures) -> Percentiles| {
        let each = |part: fn(Percentiles) -> f64| median(runs.iter().map(of).map(part));
        Percentiles {
            count: each(|it| it.count as f64) as u64,
            mean: each(|it| it.mean),
            p50: each(|it| it.p50),
            p90: each(|it| it.p90),
            p99: each(|it| it.p99),
            p999: each(|it| it.p999),
            max: each(|it| it.max),
        }
    };
    Ok(Figures {
        sandboxes_created: median(runs.iter().map(|run| run.sandboxes_created as f64)) as u64,
        completion_s: median(runs.iter().map(|run| run.completion_s)),
        create_latency_s: percentiles(|run| run.create_latency_s),
        command_latency_s: percentiles(|run| run.command_latency_s),
    })
}

/// There must be a value.
pub(crate) fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// Makes sandboxes of one image, and removes them all.
#[derive(Debug)]
pub struct Rig<'a> {
    pub client: &'a Client,
    image: &'a str,
    label: String,
}

impl<'a> Rig<'a> {
    const LABEL: &'static str = "dsec.sim";

    pub fn new(client: &'a Client, image: &'a str) -> Self {
        Self { client, image, label: fastrand::u64(..).to_string() }
    }

    /// If this process is killed, they expire within minutes.
    pub fn args(&self) -> ContainerArgs {
        ContainerArgs::new(self.image)
            .label(Self::LABEL, &self.label)
            .ttl_running_stop(Duration::from_secs(600))
    }

    pub async fn tidy<T>(&self, outcome: Result<T>) -> Result<T> {
        let stopped = self.client.stop(&[(Self::LABEL, &self.label)]).await;
        outcome.and_then(|value| Ok(stopped.map(|_| value)?))
    }

    /// Only the times and the sizes of jobs are real: all have one image, and use no memory.
    pub async fn replay(&self, scenario: &Scenario) -> Result<Figures> {
        let sandboxes: u32 =
            scenario.workloads.iter().map(|workload| workload.sandboxes).fold(0, u32::saturating_add);
        if sandboxes > MAX_SANDBOXES
            || scenario.duration > MAX_DURATION
            || !scenario.workloads.iter().all(Workload::has_script)
        {
            let limits = format!(
                "at most {MAX_SANDBOXES} sandboxes in an hour, and each workload needs commands_each or trajectories"
            );
            return Err(Error::Scenario(format!("a real run has {limits}")));
        }
        let (jobs, times, runs) = (jobs::generate(scenario)?, RefCell::default(), FuturesUnordered::new());
        let (first, start) = (jobs[0].start, Instant::now());
        for mut job in jobs {
            let workload = &scenario.workloads[job.workload];
            while let Some(time) = job.next_time(workload) {
                let due = start + Duration::from_secs_f64(time - first);
                runs.push(self.roll_out(scenario, workload, job.submit(workload), due, &times));
            }
        }
        let outcomes: Vec<_> = runs.collect().await;
        let completion_s = start.elapsed().as_secs_f64();
        self.tidy(outcomes.into_iter().collect::<Result<()>>()).await?;
        let [create_latency_s, command_latency_s] = times.into_inner().map(|times| times.percentiles());
        Ok(Figures {
            sandboxes_created: create_latency_s.count,
            completion_s,
            create_latency_s,
            command_latency_s,
        })
    }

    async fn roll_out(
        &self,
        scenario: &Scenario,
        workload: &Workload,
        mut order: Order,
        due: Instant,
        times: &RefCell<[Latencies; 2]>,
    ) -> Result<()> {
        sleep_until(due).await;
        let args = self
            .args()
            .timeout(Duration::from_secs_f64(workload.timeout))
            .latency_sensitive(workload.latency_sensitive);
        let (sandbox, time) = match timed(self.client.run_container(args)).await {
            Err(error) if error.kind() == ErrorKind::Overloaded => return Ok(()),
            created => created?,
        };
        times.borrow_mut()[0].record(time, 1);
        while let Some(command) = order.next_command(workload) {
            if command.think > 0.0 {
                sleep(Duration::from_secs_f64(command.think)).await;
            }
            let ((), time) =
                timed(spin(&sandbox, (command.cpu / scenario.service.shell_loop.max(1e-9)) as u64)).await?;
            times.borrow_mut()[1].record(time, 1);
        }
        Ok(sandbox.stop().await?)
    }
}

/// A command that only keeps a core busy.
pub async fn spin(sandbox: &Sandbox, turns: u64) -> dsec_sdk::Result<()> {
    let script = format!("i=0; while [ $i -lt {turns} ]; do i=$((i + 1)); done");
    sandbox.run(Command::new(["sh", "-c", &script])).await.map(drop)
}

pub async fn timed<T>(work: impl Future<Output = dsec_sdk::Result<T>>) -> dsec_sdk::Result<(T, f64)> {
    let start = Instant::now();
    Ok((work.await?, start.elapsed().as_secs_f64()))
}
