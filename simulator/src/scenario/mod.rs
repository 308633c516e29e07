//! What is to be simulated. `paper.toml` explains each key, and has its default.

mod reader;
mod trajectories;
pub mod units;

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use dsec_proto::limits::MAX_GPUS;

use self::reader::{Layer, Reader};
use self::units::Unit::{Bandwidth, Bytes, Count, Rate, Share, Time};
use crate::spread::Spread;
use crate::{Error, Result};

pub use self::reader::Parameter;
pub(crate) use self::trajectories::Command;

pub const PAPER: &str = include_str!("../paper.toml");

pub const MAX_NODES: u32 = 20_000;
pub const MAX_SANDBOXES: u32 = 200_000_000;
const MAX_WORKLOADS: usize = 64;
const MAX_FILE_BYTES: u64 = 1 << 20;
const MONTH: f64 = 30.0 * 86_400.0;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    /// Changes all that is drawn but the offered load.
    pub noise: u64,
    pub duration: f64,
    pub simulates_each_command: bool,
    pub cluster: Cluster,
    pub node: NodeKind,
    pub service: Service,
    pub mechanisms: Mechanisms,
    pub surge: Option<Surge>,
    pub failure_every: f64,
    pub repair: f64,
    pub workloads: Vec<Workload>,
    /// Only the jobs of the hour that ends ten minutes after the surge, and nothing after it.
    pub is_peak_hour: bool,
    pub parameters: Vec<Parameter>,
}

#[derive(Clone, Copy, Debug)]
pub struct Cluster {
    pub nodes: u32,
    pub burst_nodes: u32,
    /// The first so many have GPUs.
    pub gpu_nodes: u32,
    pub burst_above: f64,
    pub gateways: u32,
    pub sample: u32,
    pub poll_period: f64,
    pub node_timeout: f64,
    pub store_bandwidth: f64,
    pub store_latency: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct NodeKind {
    pub cores: u32,
    pub shards: u32,
    pub memory: f64,
    pub spares: u32,
    pub seats: u32,
    pub queue: u32,
    pub cache: f64,
    pub fetch_rate: f64,
    pub gpus: u32,
    pub max_sharing_a_gpu: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Service {
    pub gateway: f64,
    pub round_trip: f64,
    pub shard: f64,
    pub launcher: f64,
    pub init: f64,
    pub create_ahead: f64,
    pub create_background: f64,
    pub(crate) create_wait: Spread,
    pub command: f64,
    pub first_command: f64,
    pub(crate) command_wait: Spread,
    pub stop: f64,
    pub stop_background: f64,
    pub best_effort_share: f64,
    pub variation: f64,
    pub shell_loop: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Mechanisms {
    pub lazy_loading: bool,
    pub memory_sharing: bool,
    pub reclaim: bool,
    pub prefer_cached: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Surge {
    pub sandboxes: f64,
    pub start: f64,
    pub length: f64,
}

#[derive(Clone, Debug)]
pub struct Workload {
    pub name: String,
    pub sandboxes: u32,
    pub(crate) job_size: Spread,
    pub largest_job: u32,
    pub submit_rate: f64,
    pub timeout: f64,
    pub(crate) lifetime: Spread,
    pub commands_each: u32,
    pub(crate) trajectories: Arc<[Vec<Command>]>,
    pub(crate) think_time: Spread,
    pub(crate) command_cpu: Spread,
    pub boot_cpu: f64,
    pub latency_sensitive: bool,
    pub may_burst: bool,
    pub gpus: u32,
    pub shares_gpus: bool,
    pub quota: u32,
    pub(crate) memory: Spread,
    pub cold_memory: f64,
    pub shared_memory: f64,
    pub bases: u32,
    pub workspaces: u32,
    pub with_workspace: f64,
    pub(crate) sandboxes_per_image: Spread,
    pub base_size: f64,
    pub workspace_size: f64,
    pub read_share: f64,
    pub start_share: f64,
    pub preempted: f64,
    pub(crate) pause: Spread,
}

impl Scenario {
    /// `name` is a file, or `paper`. A `profile` goes over it, and `settings` of `KEY=VALUE` over both.
    pub fn load(name: &Path, profile: Option<&Path>, settings: &[String]) -> Result<Self> {
        let layer =
            |path: &Path| Layer::parse(&path.display().to_string(), &read_text(path, MAX_FILE_BYTES)?);
        let mut layers =
            settings.iter().rev().map(|setting| Layer::of_setting(setting)).collect::<Result<Vec<_>>>()?;
        layers.extend(profile.map(layer).transpose()?);
        layers.push(if name == "paper" { Layer::parse("paper", PAPER)? } else { layer(name)? });
        Self::from_layers(layers, name.parent().unwrap_or(name))
    }

    pub fn parse(text: &str) -> Result<Self> {
        Self::from_layers(vec![Layer::parse("the scenario", text)?], Path::new(""))
    }

    /// So many times the sandboxes, in jobs of the same sizes.
    #[must_use]
    pub fn with_load(mut self, factor: f64) -> Self {
        self.workloads
            .iter_mut()
            .for_each(|workload| workload.sandboxes = scaled(workload.sandboxes, factor));
        self.surge.iter_mut().for_each(|surge| surge.sandboxes *= factor);
        self
    }

    /// So many times the load, the nodes, the store and the images.
    #[must_use]
    pub fn with_scale(mut self, factor: f64) -> Self {
        let Cluster { nodes, burst_nodes, gpu_nodes, store_bandwidth, .. } = &mut self.cluster;
        [nodes, burst_nodes, gpu_nodes].into_iter().for_each(|count| *count = scaled(*count, factor));
        *store_bandwidth *= factor;
        for Workload { bases, workspaces, quota, .. } in &mut self.workloads {
            [bases, workspaces, quota].into_iter().for_each(|count| *count = scaled(*count, factor));
        }
        self.with_load(factor)
    }

    fn from_layers(layers: Vec<Layer>, folder: &Path) -> Result<Self> {
        let own = layers.last().expect("the scenario itself is one");
        let names: BTreeSet<_> = own.workloads().map(str::to_owned).collect();
        // The report's surge is no default for another workload.
        let calm = Layer::parse("the defaults", "surge.sandboxes = 0")?;
        let layers = layers.into_iter().chain([calm]).collect();
        let reader =
            &mut Reader::new(layers, Layer::parse("the defaults", PAPER)?.without("workload.microvm"));
        let scenario = Self::read(reader, &names, folder)?;
        reader.check_all_are_known()?;
        if !(1..=MAX_WORKLOADS).contains(&names.len()) {
            let advice = "each is a table such as [workload.mine], with `sandboxes`";
            return Err(Error::Scenario(format!(
                "a scenario needs from 1 to {MAX_WORKLOADS} workloads; {advice}"
            )));
        }
        if let Some(key) = names
            .iter()
            .map(|name| format!("workload.{name}"))
            .find(|key| !reader.is_given(&format!("{key}.sandboxes")))
        {
            return Err(reader.refusal(&key, "it needs `sandboxes`, the number that it makes"));
        }
        let most_gpus = if scenario.cluster.gpu_nodes > 0 { scenario.node.gpus } else { 0 };
        if let Some(workload) = scenario.workloads.iter().find(|workload| workload.gpus > most_gpus) {
            let advice = "no node has so many; see `cluster.gpu_nodes` and `node.gpus`";
            return Err(reader.refusal(&format!("workload.{}.gpus", workload.name), advice));
        }
        let total: f64 = scenario.workloads.iter().map(|workload| f64::from(workload.sandboxes)).sum();
        match scenario.surge {
            Some(surge) if surge.start + surge.length > scenario.duration => {
                Err(reader.refusal("surge.start", "the surge must end within `duration`"))
            }
            Some(surge) if surge.sandboxes > total => {
                Err(reader.refusal("surge.sandboxes", "it is more than all workloads make"))
            }
            _ => Ok(Self { parameters: std::mem::take(&mut reader.parameters), ..scenario }),
        }
    }

    fn read(reader: &mut Reader, workloads: &BTreeSet<String>, folder: &Path) -> Result<Self> {
        let cores = reader.count("node.cores", 1..=4096)?;
        let shards = reader.count("node.shards", 1..=1024)?;
        Ok(Self {
            seed: reader.count("seed", 0..=u32::MAX)?.into(),
            noise: 0,
            duration: reader.figure("duration", Time, 0.0..=MONTH)?,
            simulates_each_command: reader.choice("commands", ["each", "sampled"])?,
            cluster: Cluster {
                nodes: reader.count("cluster.nodes", 1..=MAX_NODES)?,
                burst_nodes: reader.count("cluster.burst_nodes", 0..=MAX_NODES)?,
                gpu_nodes: reader.count("cluster.gpu_nodes", 0..=MAX_NODES)?,
                burst_above: reader.figure("cluster.burst_above", Share, 0.0..=1.0)?,
                gateways: reader.count("cluster.gateways", 1..=64)?,
                sample: reader.count("cluster.sample", 1..=64)?,
                poll_period: reader.figure("cluster.poll_period", Time, 0.01..=3600.0)?,
                node_timeout: reader.figure("cluster.node_timeout", Time, 0.01..=3600.0)?,
                store_bandwidth: reader.figure("cluster.store_bandwidth", Bandwidth, 1e6..=1e18)?,
                store_latency: reader.figure("cluster.store_latency", Time, 0.0..=60.0)?,
            },
            node: NodeKind {
                cores,
                shards: if reader.is_given("node.shards") { shards } else { cores },
                memory: reader.figure("node.memory", Bytes, 1e8..=1e15)?,
                spares: reader.count("node.spares", 0..=1024)?,
                seats: reader.count("node.seats", 1..=30_000)?,
                queue: reader.count("node.queue", 0..=35_000)?,
                cache: reader.figure("node.cache", Bytes, 0.0..=1e18)?,
                fetch_rate: reader.figure("node.fetch_rate", Bandwidth, 1e6..=1e15)?,
                gpus: reader.count("node.gpus", 0..=MAX_GPUS)?,
                max_sharing_a_gpu: reader.count("node.max_sharing_a_gpu", 1..=64)?,
            },
            service: Service::read(reader)?,
            mechanisms: Mechanisms {
                lazy_loading: reader.flag("mechanisms.lazy_loading")?,
                memory_sharing: reader.flag("mechanisms.memory_sharing")?,
                reclaim: reader.flag("mechanisms.reclaim")?,
                prefer_cached: reader.flag("mechanisms.prefer_cached")?,
            },
            surge: Some(Surge {
                sandboxes: reader.count("surge.sandboxes", 0..=MAX_SANDBOXES)?.into(),
                start: reader.figure("surge.start", Time, 0.0..=MONTH)?,
                length: reader.figure("surge.length", Time, 0.0..=MONTH)?,
            })
            .filter(|surge| surge.sandboxes > 0.0),
            failure_every: match reader.figure("failures.every", Time, 0.0..=1e9)? {
                every if every > 0.0 && every < 0.1 => {
                    return Err(reader.refusal("failures.every", "it must be 0 s, or at least 0.1 s"));
                }
                every => every,
            },
            repair: reader.figure("failures.repair", Time, 0.0..=MONTH)?,
            workloads: workloads
                .iter()
                .map(|name| Workload::read(reader, name, folder))
                .collect::<Result<_>>()?,
            is_peak_hour: false,
            parameters: Vec::new(),
        })
    }
}

impl Service {
    pub(crate) const MAX_BEST_EFFORT_SHARE: f64 = 0.9;

    fn read(reader: &mut Reader) -> Result<Self> {
        let variation = reader.figure("service.variation", Share, 0.0..=1.0)?;
        let best_effort_share =
            reader.figure("service.best_effort_share", Share, 0.0..=Self::MAX_BEST_EFFORT_SHARE)?;
        let create_wait = reader.spread("service.create_wait", Time, 0.0..=600.0)?;
        let command_wait = reader.spread("service.command_wait", Time, 0.0..=600.0)?;
        let mut time = |key: &str| reader.figure(&format!("service.{key}"), Time, 0.0..=600.0);
        Ok(Self {
            gateway: time("gateway")?,
            round_trip: time("round_trip")?,
            shard: time("shard")?,
            launcher: time("launcher")?,
            init: time("init")?,
            create_ahead: time("create_ahead")?,
            create_background: time("create_background")?,
            create_wait,
            command: time("command")?,
            first_command: time("first_command")?,
            command_wait,
            stop: time("stop")?,
            stop_background: time("stop_background")?,
            shell_loop: time("shell_loop")?,
            best_effort_share,
            variation,
        })
    }
}

impl Workload {
    /// Whether a sandbox ends with its last command, and not with its lifetime.
    pub fn has_script(&self) -> bool {
        self.commands_each > 0 || !self.trajectories.is_empty()
    }

    fn read(reader: &mut Reader, name: &str, folder: &Path) -> Result<Self> {
        let key = |field: &str| format!("workload.{name}.{field}");
        let trajectories = match reader.text(&key("trajectories"))? {
            path if path.is_empty() => Vec::new(),
            path => match trajectories::read(&folder.join(path)) {
                Ok(none) if none.is_empty() => {
                    return Err(reader.refusal(&key("trajectories"), "it has no commands"));
                }
                read => read.map_err(|error| reader.refusal(&key("trajectories"), error))?,
            },
        };
        let workload = Self {
            name: name.into(),
            sandboxes: reader.count(&key("sandboxes"), 1..=MAX_SANDBOXES)?,
            job_size: reader.spread(&key("job_size"), Count, 1.0..=1e7)?,
            largest_job: reader.count(&key("largest_job"), 1..=10_000_000)?,
            submit_rate: reader.figure(&key("submit_rate"), Rate, 1e-3..=1e9)?,
            timeout: reader.figure(&key("timeout"), Time, 1e-3..=MONTH)?,
            lifetime: reader.spread(&key("lifetime"), Time, 1e-3..=MONTH)?,
            commands_each: reader.count(&key("commands_each"), 0..=1_000_000)?,
            trajectories: trajectories.into(),
            think_time: reader.spread(&key("think_time"), Time, 0.0..=MONTH)?,
            command_cpu: reader.spread(&key("command_cpu"), Time, 0.0..=86_400.0)?,
            boot_cpu: reader.figure(&key("boot_cpu"), Time, 0.0..=3600.0)?,
            latency_sensitive: reader.flag(&key("latency_sensitive"))?,
            may_burst: reader.flag(&key("may_burst"))?,
            gpus: reader.count(&key("gpus"), 0..=MAX_GPUS)?,
            shares_gpus: reader.flag(&key("shares_gpus"))?,
            quota: reader.count(&key("quota"), 0..=MAX_SANDBOXES)?,
            memory: reader.spread(&key("memory"), Bytes, 0.0..=1e15)?,
            cold_memory: reader.figure(&key("cold_memory"), Share, 0.0..=1.0)?,
            shared_memory: reader.figure(&key("shared_memory"), Bytes, 0.0..=1e15)?,
            bases: reader.count(&key("bases"), 1..=1_000_000)?,
            workspaces: reader.count(&key("workspaces"), 1..=2_000_000)?,
            with_workspace: reader.figure(&key("with_workspace"), Share, 0.0..=1.0)?,
            sandboxes_per_image: reader.spread(&key("sandboxes_per_image"), Count, 1.0..=1e7)?,
            base_size: reader.figure(&key("base_size"), Bytes, 0.0..=1e13)?,
            workspace_size: reader.figure(&key("workspace_size"), Bytes, 0.0..=1e13)?,
            read_share: reader.figure(&key("read_share"), Share, 0.0..=1.0)?,
            start_share: reader.figure(&key("start_share"), Share, 0.0..=1.0)?,
            preempted: reader.figure(&key("preempted"), Share, 0.0..=1.0)?,
            pause: reader.spread(&key("pause"), Time, 0.0..=MONTH)?,
        };
        if !workload.has_script() && workload.think_time.mean() + workload.command_cpu.mean() < 1e-3 {
            return Err(reader.refusal(
                &key("think_time"),
                "with no time between commands, they need `commands_each` or some `command_cpu`",
            ));
        }
        Ok(workload)
    }
}

fn scaled(count: u32, factor: f64) -> u32 {
    (f64::from(count) * factor).ceil() as u32
}

fn read_text(path: &Path, most_bytes: u64) -> Result<String> {
    let text = std::fs::File::open(path).and_then(|file| std::io::read_to_string(file.take(most_bytes + 1)));
    let failure = |problem: String| Error::Scenario(format!("cannot read {}: {problem}", path.display()));
    match text.map_err(|error| failure(error.to_string()))? {
        text if text.len() as u64 > most_bytes => Err(failure(format!("it is over {most_bytes} bytes"))),
        text => Ok(text),
    }
}
