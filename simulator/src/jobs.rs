//! The offered load. It depends on the seed and the workloads alone, so clusters of any size are offered the same.

use fastrand::Rng;

use crate::scenario::{Command, MAX_NODES, MAX_SANDBOXES, Scenario, Surge, Workload};
use crate::{Error, Result};

const MAX_JOBS: usize = 20_000_000;
/// Of the peak hour, after the surge.
const AFTERMATH: f64 = 600.0;
/// A node's default, for idle and for paused sandboxes.
pub const TIME_TO_LIVE: f64 = 3600.0;

#[derive(Clone, Debug)]
pub struct Job {
    pub workload: usize,
    pub start: f64,
    pub size: u32,
    pub submitted: u32,
    /// From and until.
    pub pause: Option<(f64, f64)>,
    random: Rng,
    /// The present image, and how many more sandboxes get it.
    image: (Layers, u32),
}

/// A base, and a workspace if it has one. The numbers of different workloads' layers differ.
pub type Layers = (u32, Option<u32>);

/// One sandbox, as its trainer means it.
#[derive(Clone, Debug)]
pub struct Order {
    pub layers: Layers,
    pub lifetime: f64,
    pub memory: f64,
    random: Rng,
    trajectory: u32,
    commands_sent: u32,
}

/// In the order of their starts.
pub fn generate(scenario: &Scenario) -> Result<Vec<Job>> {
    let total: u64 = scenario.workloads.iter().map(|workload| u64::from(workload.sandboxes)).sum();
    if total > MAX_SANDBOXES.into() || scenario.cluster.nodes.max(scenario.cluster.burst_nodes) > MAX_NODES {
        return Err(Error::Scenario(format!(
            "a run has at most {MAX_SANDBOXES} sandboxes and {MAX_NODES} nodes"
        )));
    }
    let (mut random, mut jobs) = (Rng::with_seed(scenario.seed), Vec::new());
    for (index, workload) in scenario.workloads.iter().enumerate() {
        let mut left = workload.sandboxes;
        while left > 0 {
            if jobs.len() == MAX_JOBS {
                return Err(Error::Scenario(format!("a run has at most {MAX_JOBS} jobs; raise job_size")));
            }
            let size =
                (workload.job_size.draw(&mut random).round() as u32).clamp(1, workload.largest_job.min(left));
            let start = scenario.duration * random.f64();
            jobs.push(Job {
                workload: index,
                start,
                size,
                submitted: 0,
                pause: None,
                random: random.fork(),
                image: ((0, None), 0),
            });
            left -= size;
        }
    }
    random.shuffle(&mut jobs);
    let hour = peak_hour(scenario)?;
    scenario.surge.into_iter().try_for_each(|surge| gather(scenario, surge, hour, &mut jobs, &mut random))?;
    jobs.retain(|job| (hour.0..=hour.1).contains(&job.start));
    jobs.sort_by(|one, other| one.start.total_cmp(&other.start));
    for job in &mut jobs {
        let workload = &scenario.workloads[job.workload];
        let from = job.start + job.random.f64() * workload.lifetime.mean();
        job.pause = (job.random.f64() < workload.preempted)
            .then(|| (from, from + workload.pause.draw(&mut job.random)));
    }
    Ok(jobs)
}

/// When jobs may start, and the run must end.
pub fn peak_hour(scenario: &Scenario) -> Result<(f64, f64)> {
    match scenario.surge.map(|surge| (surge.start, surge.start + surge.length + AFTERMATH)) {
        _ if !scenario.is_peak_hour => Ok((0.0, f64::INFINITY)),
        Some((start, end)) => Ok((start.min(end - 3600.0).max(0.0), end)),
        None => Err(Error::Scenario("only a scenario with a [surge] has a peak hour".into())),
    }
}

/// Moves jobs into the surge, until enough of their sandboxes are expected to be alive at its end.
fn gather(
    scenario: &Scenario,
    surge: Surge,
    hour: (f64, f64),
    jobs: &mut [Job],
    random: &mut Rng,
) -> Result<()> {
    let end = surge.start + surge.length;
    let alive = |job: &Job| match (hour.0..=end).contains(&job.start) {
        true => f64::from(job.size) * scenario.workloads[job.workload].lifetime.share_above(end - job.start),
        false => 0.0,
    };
    let mut expected: f64 = jobs.iter().map(alive).sum();
    for job in jobs.iter_mut().filter(|job| !(surge.start..=end).contains(&job.start)) {
        if expected >= surge.sandboxes {
            break;
        }
        expected -= alive(job);
        job.start = surge.start + surge.length * random.f64();
        expected += alive(job);
    }
    let advice = "shorten surge.length, or give the workloads more sandboxes";
    let too_few = || {
        Error::Scenario(format!(
            "with every job in the surge, only {expected:.0} sandboxes are alive at its end; {advice}"
        ))
    };
    (expected >= surge.sandboxes).then_some(()).ok_or_else(too_few)
}

impl Job {
    pub fn next_time(&self, workload: &Workload) -> Option<f64> {
        (self.submitted < self.size).then(|| self.start + f64::from(self.submitted) / workload.submit_rate)
    }

    pub fn submit(&mut self, workload: &Workload) -> Order {
        let random = &mut self.random;
        if self.image.1 == 0 {
            let (task, first) =
                (random.u32(..workload.workspaces.max(workload.bases)), (self.workload as u32) << 26);
            let workspace = (random.f64() < workload.with_workspace)
                .then_some(first | 1 << 25 | (task % workload.workspaces));
            self.image = (
                (first | (task % workload.bases), workspace),
                (workload.sandboxes_per_image.draw(random).round() as u32).max(1),
            );
        }
        self.image.1 -= 1;
        self.submitted += 1;
        Order {
            layers: self.image.0,
            lifetime: workload.lifetime.draw(random),
            memory: workload.memory.draw(random).round(),
            trajectory: random.u32(..workload.trajectories.len().max(1) as u32),
            random: random.fork(),
            commands_sent: 0,
        }
    }
}

impl Order {
    pub fn is_at_first_command(&self) -> bool {
        self.commands_sent == 1
    }

    /// Gives nothing after the last of a script.
    pub fn next_command(&mut self, workload: &Workload) -> Option<Command> {
        let number = self.commands_sent;
        self.commands_sent += 1;
        if let Some(trajectory) = workload.trajectories.get(self.trajectory as usize) {
            return trajectory.get(number as usize).copied();
        }
        let (think, cpu) =
            (workload.think_time.draw(&mut self.random), workload.command_cpu.draw(&mut self.random));
        match workload.commands_each {
            0 => Some(Command { think, cpu }),
            count => {
                (number < count).then_some(Command { think: if number == 0 { 0.0 } else { think }, cpu })
            }
        }
    }
}
