//! Docker's `Config`: what a container runs, and what an image has for that.

use std::collections::{BTreeMap, BTreeSet};

use dsec_proto::message::{HealthCheck, ImageConfig, Pair};
use dsec_proto::process::signal_number;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Fields;
use crate::failure::{Failure, Result};

/// How the labels begin in which an image has what only Docker's clients ask for.
pub const OWN_LABELS: &str = "dsec.docker.";

/// Docker writes a set as an object of empty objects.
pub type Set = BTreeMap<String, Map<String, Value>>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Config {
    pub hostname: String,
    pub user: String,
    pub attach_stdin: bool,
    pub attach_stdout: bool,
    pub attach_stderr: bool,
    pub exposed_ports: Set,
    pub tty: bool,
    pub open_stdin: bool,
    pub stdin_once: bool,
    /// One with no `=` takes away the image's variable of that name.
    pub env: Vec<String>,
    pub cmd: Option<Vec<String>>,
    pub entrypoint: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub healthcheck: Option<Health>,
    pub image: String,
    pub volumes: Set,
    pub working_dir: String,
    pub network_disabled: bool,
    pub on_build: Option<Vec<String>>,
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_timeout: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shell: Option<Vec<String>>,
}

/// Times are in nanoseconds, and zero stands for the default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Health {
    pub test: Vec<String>,
    pub interval: u64,
    pub timeout: u64,
    pub start_period: u64,
    pub start_interval: u64,
    pub retries: u32,
}

impl Config {
    /// Takes its own fields, and leaves the others.
    pub fn read(fields: &mut Fields) -> Result<Self> {
        fields.skip(&["ArgsEscaped"]);
        fields.only("Runtime", &["runc"], "a node has one runtime")?;
        let with_protocol = |(port, nothing): (String, _)| (super::ports::with_protocol(&port), nothing);
        let config = Self {
            hostname: fields.take("Hostname")?,
            user: fields.take("User")?,
            attach_stdin: fields.take("AttachStdin")?,
            attach_stdout: fields.take("AttachStdout")?,
            attach_stderr: fields.take("AttachStderr")?,
            exposed_ports: fields.take::<Set>("ExposedPorts")?.into_iter().map(with_protocol).collect(),
            tty: fields.take("Tty")?,
            open_stdin: fields.take("OpenStdin")?,
            stdin_once: fields.take("StdinOnce")?,
            env: fields.take("Env")?,
            cmd: fields.words("Cmd")?,
            entrypoint: fields.words("Entrypoint")?,
            healthcheck: Health::read(fields.inner("Healthcheck")?)?,
            image: fields.take("Image")?,
            volumes: fields.take("Volumes")?,
            working_dir: fields.take("WorkingDir")?,
            network_disabled: fields.take("NetworkDisabled")?,
            on_build: fields.take("OnBuild")?,
            labels: fields.take("Labels")?,
            stop_signal: fields.text("StopSignal")?,
            stop_timeout: fields.take("StopTimeout")?,
            shell: fields.words("Shell")?,
        };
        config.stop_signal.as_deref().map(signal_number).transpose().map_err(Failure::invalid)?;
        Ok(config)
    }

    /// Whether its command is one of those by which harnesses keep a container up.
    pub fn only_waits(&self) -> bool {
        let argv = self.argv();
        let words: Vec<_> = match &argv[..] {
            [_, option, script] if option == "-c" => script.split_whitespace().collect(),
            _ => argv.iter().map(String::as_str).collect(),
        };
        let words = words.strip_prefix(&["exec"]).unwrap_or(&words);
        let program = words.first().and_then(|path| path.rsplit('/').next());
        matches!((program, words), (Some("sleep"), [_, _]) | (Some("tail"), [_, "-f" | "-F", "/dev/null"]))
    }

    /// Fills in what it leaves open, by Docker's rules.
    pub fn over(mut self, base: Self) -> Self {
        let name = |variable: &String| variable.split('=').next().map(str::to_owned);
        let own: BTreeSet<_> = self.env.iter().map(name).collect();
        self.env.extend(base.env.into_iter().filter(|variable| !own.contains(&name(variable))));
        if self.entrypoint.as_ref().is_none_or(Vec::is_empty) {
            self.cmd = self.cmd.filter(|cmd| !cmd.is_empty()).or(base.cmd);
            self.entrypoint = self.entrypoint.or(base.entrypoint);
        }
        let or = |own: String, usual| if own.is_empty() { usual } else { own };
        Self {
            entrypoint: self.entrypoint.filter(|entrypoint| *entrypoint != [""]),
            user: or(self.user, base.user),
            working_dir: or(self.working_dir, base.working_dir),
            exposed_ports: base.exposed_ports.into_iter().chain(self.exposed_ports).collect(),
            volumes: base.volumes.into_iter().chain(self.volumes).collect(),
            labels: base.labels.into_iter().chain(self.labels).collect(),
            healthcheck: [self.healthcheck, base.healthcheck].into_iter().flatten().reduce(Health::over),
            stop_signal: self.stop_signal.or(base.stop_signal),
            shell: self.shell.or(base.shell),
            ..self
        }
    }

    pub fn argv(&self) -> Vec<String> {
        self.entrypoint.iter().chain(&self.cmd).flatten().cloned().collect()
    }

    /// What its health check runs, if it has one.
    pub fn health_argv(&self) -> Option<Vec<String>> {
        let shell = || self.shell.clone().unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]);
        match self.healthcheck.as_ref()?.test.split_first()? {
            (kind, argv @ [_, ..]) if kind == "CMD" => Some(argv.to_vec()),
            (kind, script @ [_, ..]) if kind == "CMD-SHELL" => Some([shell(), script.to_vec()].concat()),
            _ => None,
        }
    }

    pub fn of_image(image: ImageConfig) -> Self {
        let set = |names: Vec<String>| names.into_iter().map(|name| (name, Map::new())).collect();
        let health = |check: Box<HealthCheck>| {
            let HealthCheck { test, interval_ns, timeout_ns, start_period_ns, start_interval_ns, retries } =
                *check;
            let (start_period, start_interval) = (start_period_ns, start_interval_ns);
            Health { test, interval: interval_ns, timeout: timeout_ns, start_period, start_interval, retries }
        };
        let labels = image.labels.into_iter().filter(|label| !label.name.starts_with(OWN_LABELS));
        Self {
            env: image.env.iter().map(|Pair { name, value }| format!("{name}={value}")).collect(),
            user: image.user.unwrap_or_default(),
            working_dir: image.workdir.unwrap_or_default(),
            cmd: image.cmd,
            entrypoint: image.entrypoint,
            shell: image.shell,
            exposed_ports: set(image.exposed_ports),
            volumes: set(image.volumes.unwrap_or_default()),
            labels: labels.map(|label| (label.name, label.value)).collect(),
            stop_signal: image.stop_signal,
            healthcheck: image.health_check.map(health),
            on_build: image.on_build,
            ..Self::default()
        }
    }

    pub fn for_image(self) -> ImageConfig {
        let check = |Health { test, interval, timeout, start_period, start_interval, retries }| {
            let (start_period_ns, start_interval_ns) = (start_period, start_interval);
            HealthCheck {
                test,
                interval_ns: interval,
                timeout_ns: timeout,
                start_period_ns,
                start_interval_ns,
                retries,
            }
            .into()
        };
        ImageConfig {
            env: variables(&self.env),
            workdir: Some(self.working_dir).filter(|path| !path.is_empty()),
            user: Some(self.user).filter(|user| !user.is_empty()),
            cmd: self.cmd,
            entrypoint: self.entrypoint,
            shell: self.shell,
            exposed_ports: self.exposed_ports.into_keys().collect(),
            labels: self.labels.into_iter().map(|(name, value)| Pair { name, value }).collect(),
            volumes: Some(self.volumes.into_keys().collect()),
            stop_signal: self.stop_signal,
            health_check: self.healthcheck.map(check),
            on_build: self.on_build,
        }
    }
}

impl Health {
    fn read(mut fields: Fields) -> Result<Option<Self>> {
        let health = Self {
            test: fields.take("Test")?,
            interval: fields.take("Interval")?,
            timeout: fields.take("Timeout")?,
            start_period: fields.take("StartPeriod")?,
            start_interval: fields.take("StartInterval")?,
            retries: fields.take("Retries")?,
        };
        let times = [health.interval, health.timeout, health.start_period, health.start_interval];
        if times.iter().any(|time| (1..1_000_000).contains(time)) {
            return Err(Failure::invalid("a time in Healthcheck cannot be less than 1ms"));
        }
        let is_set = !health.test.is_empty() || times != [0; 4] || health.retries > 0;
        fields.finish().map(|()| is_set.then_some(health))
    }

    pub fn over(self, base: Self) -> Self {
        let or = |own, usual| if own == 0 { usual } else { own };
        Self {
            test: if self.test.is_empty() { base.test } else { self.test },
            interval: or(self.interval, base.interval),
            timeout: or(self.timeout, base.timeout),
            start_period: or(self.start_period, base.start_period),
            start_interval: or(self.start_interval, base.start_interval),
            retries: if self.retries == 0 { base.retries } else { self.retries },
        }
    }
}

/// Those that have a value.
pub fn variables(env: &[String]) -> Vec<Pair> {
    env.iter()
        .filter_map(|variable| variable.split_once('='))
        .map(|(name, value)| Pair::new(name, value))
        .collect()
}
