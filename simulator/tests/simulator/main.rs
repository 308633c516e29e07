//! The simulator against queueing theory, against itself, and on bad input.

mod faults;
mod mechanisms;
mod planning;
mod scenarios;
mod theory;

use std::path::Path;

use dsec_simulator::{Outcome, Result, Scenario};

/// One node on which nothing takes time or room, and jobs of one sandbox.
const IDEAL: &str = r#"
duration = "10 h"
[cluster]
nodes = 1
gateways = 1
[service]
gateway = "0 s"
round_trip = "0 s"
shard = "0 s"
launcher = "0 s"
init = "0 s"
create_ahead = "0 s"
create_background = "0 s"
create_wait = "0 s"
command = "0 s"
first_command = "0 s"
command_wait = "0 s"
stop = "0 s"
stop_background = "0 s"
best_effort_share = "0%"
[workload.w]
sandboxes = 1000
job_size = 1
timeout = "30 d"
lifetime = "1 min"
memory = "0 B"
shared_memory = "0 B"
base_size = "0 B"
with_workspace = 0
preempted = 0
"#;

/// `settings` are separated by `;`, and `w.` stands for `workload.w.`.
fn load(text: &str, settings: &str) -> Result<Scenario> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let settings = settings.split(';').map(str::trim).filter(|setting| !setting.is_empty());
    let expand = |setting: &str| {
        setting.strip_prefix("w.").map_or(setting.into(), |rest| format!("workload.w.{rest}"))
    };
    Scenario::load(
        if text == "paper" { Path::new(text) } else { file.path() },
        None,
        &settings.map(expand).collect::<Vec<_>>(),
    )
}

fn run(scenario: &Scenario) -> Outcome {
    dsec_simulator::run(scenario, |_, _| ()).unwrap_or_else(|error| panic!("{error}"))
}

fn ideal(settings: &str) -> Outcome {
    run(&load(IDEAL, settings).unwrap())
}

#[track_caller]
fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!((value / expected - 1.0).abs() <= tolerance, "{value} is not within {tolerance} of {expected}");
}
