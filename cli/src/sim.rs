//! `dsec sim`.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use dsec_sdk::Client;
use dsec_simulator::live::{Figures, Rig, predict};
use dsec_simulator::plan::{Planner, Saturation, Targets};
use dsec_simulator::report::Report;
use dsec_simulator::scenario::units::Unit;
use dsec_simulator::scenario::{MAX_NODES, PAPER};
use dsec_simulator::{Outcome, Scenario, calibrate, faults};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use crate::{examples, output};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Simulate a scenario
    #[command(after_help = examples::SIM_RUN)]
    Run(RunArgs),
    /// Find the fewest nodes that meet some targets
    #[command(after_help = examples::SIM_PLAN)]
    Plan(PlanArgs),
    /// Print the built-in scenario, which explains every key
    #[command(after_help = examples::SIM_SHOW)]
    Show {
        /// Its name
        #[arg(value_parser = ["paper"], default_value = "paper")]
        scenario: String,
    },
    /// Measure an idle node's service times, and print them as a profile
    #[command(after_help = examples::SIM_CALIBRATE)]
    Calibrate {
        /// Any image with `sh`
        image: String,
        /// The node's cores [default: its shards]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
        cores: Option<u32>,
    },
    /// Run a small scenario on a real node, and print that beside the prediction
    #[command(after_help = examples::SIM_CHECK)]
    Check {
        #[command(flatten)]
        source: Source,
        /// Any image with `sh`
        #[arg(long)]
        image: String,
    },
    /// Run the engine's state machine through seeded faults, for work on dsec itself
    #[command(hide = true)]
    Faults {
        /// How many seeds to run
        #[arg(long, value_name = "N", default_value_t = 10_000)]
        seeds: u64,
        /// The first of them
        #[arg(long, value_name = "SEED", default_value_t = 0)]
        from: u64,
    },
}

#[derive(Debug, clap::Args)]
pub struct Source {
    /// A TOML file, or `paper`
    scenario: PathBuf,
    /// A file from `dsec sim calibrate`, whose keys go over the scenario's
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Change one key, as in node.memory=512GB
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The seed, in place of the scenario's
    #[arg(long)]
    seed: Option<u32>,
    /// The number of nodes, in place of the scenario's
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_NODES)))]
    nodes: Option<u32>,
    /// Offer so many times the sandboxes
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = factor)]
    load: f64,
    /// So many times the load, the nodes, the store and the images
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = factor)]
    scale: f64,
    /// Only the hour around the surge
    #[arg(long)]
    peak_hour: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    source: Source,
    /// Also write a page with plots
    #[arg(long, value_name = "FILE", visible_alias = "report")]
    html: Option<PathBuf>,
    /// Also find the most load under which the cluster meets the targets
    #[arg(long)]
    saturation: bool,
    #[command(flatten)]
    targets: TargetArgs,
}

#[derive(Debug, clap::Args)]
pub struct PlanArgs {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    targets: TargetArgs,
    /// How many seeds must meet the targets
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=100))]
    seeds: u32,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Targets")]
struct TargetArgs {
    /// The 99th percentile of creates
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = time)]
    create_p99: f64,
    /// The 99th percentile of commands, their own work included [default: any]
    #[arg(long, value_name = "TIME", value_parser = time)]
    command_p99: Option<f64>,
    /// The share of creates that may be refused, or find no memory
    #[arg(long, value_name = "SHARE", default_value = "0.1%", value_parser = share)]
    refused: f64,
}

fn factor(text: &str) -> Result<f64> {
    text.parse()
        .ok()
        .filter(|factor| (0.001..=100.0).contains(factor))
        .context("expected a number from 0.001 to 100")
}

fn time(text: &str) -> Result<f64, String> {
    Unit::Time
        .parse(text)
        .and_then(|time| (time > 0.0).then_some(time).ok_or("it must be more than 0".into()))
}

fn share(text: &str) -> Result<f64, String> {
    Unit::Share.parse(text).and_then(|share| {
        (0.0..=1.0).contains(&share).then_some(share).ok_or("it must be from 0% to 100%".into())
    })
}

impl Source {
    fn load(&self) -> Result<Scenario> {
        let own = [("seed", self.seed), ("cluster.nodes", self.nodes)];
        let settings: Vec<_> = self
            .set
            .iter()
            .cloned()
            .chain(own.iter().filter_map(|(key, value)| Some(format!("{key}={}", (*value)?))))
            .collect();
        let scenario = Scenario::load(&self.scenario, self.profile.as_deref(), &settings)?;
        Ok(Scenario { is_peak_hour: self.peak_hour, ..scenario.with_scale(self.scale).with_load(self.load) })
    }
}

impl TargetArgs {
    /// Shows each trial on a terminal while `work` goes on.
    fn search<T>(&self, seeds: u32, work: impl FnOnce(&Planner) -> dsec_simulator::Result<T>) -> Result<T> {
        let bar = ProgressBar::new_spinner().with_message("simulating");
        bar.enable_steady_tick(std::time::Duration::from_millis(200));
        let progress = |nodes, load: f64, is_met| {
            bar.set_message(format!(
                "{nodes} nodes at {load:.2} times the load: {}",
                if is_met { "enough" } else { "too few" }
            ));
        };
        let targets = Targets {
            create_p99_s: self.create_p99,
            command_p99_s: self.command_p99,
            refused_share: self.refused,
        };
        let found = work(&Planner { targets, seeds, progress: &progress });
        bar.finish_and_clear();
        Ok(found?)
    }
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Run(args) => simulate(&args),
        Command::Plan(args) => plan(&args),
        Command::Show { .. } => output::print(PAPER),
        Command::Calibrate { image, cores } => crate::block_on(async {
            output::print(&calibrate::calibrate(&Rig::new(&Client::from_env().await?, &image), cores).await?)
        }),
        Command::Check { source, image } => crate::block_on(check(&source, &image)),
        Command::Faults { seeds, from } => run_faults(from..from.saturating_add(seeds)),
    }
}

fn run_faults(seeds: Range<u64>) -> Result<()> {
    let (start, count) = (Instant::now(), seeds.end - seeds.start);
    match faults::run_all(seeds, None) {
        Ok(coverage) => {
            let met: String = coverage.0.iter().map(|(what, times)| format!("{times:>9} {what}\n")).collect();
            output::print(&format!("{met}{count} seeds kept every promise, in {:.1?}\n", start.elapsed()))
        }
        Err(broken) => {
            output::print(&format!("{}\n", broken.trace.join("\n")))?;
            bail!("{broken}; `dsec sim faults --seeds 1 --from {}` repeats it", broken.seed)
        }
    }
}

fn simulate(RunArgs { source, html, saturation, targets }: &RunArgs) -> Result<()> {
    let scenario = source.load()?;
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{wide_bar} {human_pos} of {human_len} sandboxes")?);
    let outcome = dsec_simulator::run(&scenario, |offered, total| {
        bar.set_length(total);
        bar.set_position(offered);
    });
    bar.finish_and_clear();
    let outcome = outcome?;
    let saturation =
        saturation.then(|| targets.search(1, |planner| planner.saturation(&scenario))).transpose()?;
    if source.json {
        let mut all = serde_json::to_value(&outcome)?;
        saturation.iter().for_each(|saturation| all["saturation"] = json!(saturation));
        output::lines([format!("{all:#}")])?;
    } else {
        summarize(&outcome, saturation.iter().map(describe_saturation).map(|figure| ("Saturates", figure)))?;
    }
    let Some(path) = html else { return Ok(()) };
    let report = Report { title: &source.scenario.display().to_string(), outcome: &outcome };
    std::fs::write(path, report.to_string()).with_context(|| format!("cannot write {path:?}"))
}

fn describe_saturation(Saturation { load, peak_concurrency, binding_resource }: &Saturation) -> String {
    let peak = Unit::Count.show(*peak_concurrency as f64);
    match binding_resource {
        Some(resource) if *load == 0.0 => format!("under any load that was tried, on {resource}"),
        Some(resource) => format!("past {load:.2} times this load, with {peak} at once, on {resource}"),
        None => format!("not even at {load} times this load"),
    }
}

fn plan(PlanArgs { source, targets, seeds }: &PlanArgs) -> Result<()> {
    let scenario = source.load()?;
    let plan = targets.search(*seeds, |planner| planner.plan(&scenario))?;
    if source.json {
        return output::lines([format!("{:#}", json!(plan))]);
    }
    let headroom = Unit::Share.show(plan.headroom_with_a_node_down - 1.0);
    output::lines([
        format!("Nodes needed: {}, for each of {seeds} seeds (simulated).", plan.nodes),
        plan.binding_resource.map_or("One node is enough.".into(), |resource| {
            format!("With fewer, what binds is {resource}.")
        }),
        format!(
            "With a spare, {} nodes have room for {headroom} more load while one is down.\n",
            plan.nodes_with_a_spare
        ),
    ])?;
    summarize(&plan.worst, [])
}

fn summarize(outcome: &Outcome, more: impl IntoIterator<Item = (&'static str, String)>) -> Result<()> {
    let rows = outcome.summary().into_iter().chain(more).map(|(name, figure)| [name.into(), figure]);
    output::table(["Simulated", &format!("with seed {}", outcome.seed)], rows)
}

async fn check(source: &Source, image: &str) -> Result<()> {
    let scenario = source.load()?;
    let measured = Rig::new(&Client::from_env().await?, image).replay(&scenario).await?;
    let simulated = predict(&scenario)?;
    if source.json {
        return output::lines([format!("{:#}", json!({ "measured": measured, "simulated": simulated }))]);
    }
    let row = |name: &str, unit: Unit, figure: fn(&Figures) -> f64| {
        let error = format!("{:+.0}%", 100.0 * (figure(&simulated) / figure(&measured) - 1.0));
        [name.into(), unit.show(figure(&measured)), unit.show(figure(&simulated)), error]
    };
    let rows = [
        row("Created", Unit::Count, |run| run.sandboxes_created as f64),
        row("Completion", Unit::Time, |run| run.completion_s),
        row("Create, p50", Unit::Time, |run| run.create_latency_s.p50),
        row("Create, p99", Unit::Time, |run| run.create_latency_s.p99),
        row("Command, p50", Unit::Time, |run| run.command_latency_s.p50),
        row("Command, p99", Unit::Time, |run| run.command_latency_s.p99),
    ];
    output::table(["", "MEASURED", "SIMULATED", "ERROR"], rows.into_iter())
}
