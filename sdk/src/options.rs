//! A sandbox's options: how a create sets them, and how its info reads them back.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use dsec_proto::message::{self, Create, NetworkRule, Pair, SystemOptions};

use crate::args::{context_setters, create_setters};
use crate::info::{after_epoch, by_name, seconds};

/// The sandbox to make. What is not set takes the node's default.
#[derive(Clone, Debug)]
#[must_use]
pub struct ContainerArgs {
    pub(crate) request: Create,
}

impl ContainerArgs {
    pub fn new(image: impl Into<String>) -> Self {
        Self { request: Create { image: image.into(), ..Create::default() } }
    }

    context_setters!(workdir);
    create_setters!();

    /// An image whose layers go over those of the base.
    pub fn workspace(mut self, image: impl Into<String>) -> Self {
        self.request.workspace = Some(image.into());
        self
    }

    /// An image whose layers go over those of the workspace and of earlier toolkits.
    pub fn toolkit(mut self, image: impl Into<String>) -> Self {
        self.request.toolkits.get_or_insert_default().push(image.into());
        self
    }

    pub fn memory_limit_mb(mut self, limit: u32) -> Self {
        self.request.memory_limit_mb = Some(limit.into());
        self
    }

    pub fn cpu_cores_limit(mut self, limit: f64) -> Self {
        self.request.cpu_cores_limit = Some(limit);
        self
    }

    pub fn pids_limit(mut self, limit: u32) -> Self {
        self.request.pids_limit = Some(limit.into());
        self
    }

    pub fn disk_limit_mb(mut self, limit: u32) -> Self {
        self.request.disk_limit_mb = Some(limit.into());
        self
    }

    /// Its processes run ahead of those of other sandboxes, which are best effort.
    pub fn latency_sensitive(mut self, is_sensitive: bool) -> Self {
        self.request.latency_sensitive = is_sensitive;
        self
    }

    /// Gives it a socket to the node, in its `DSEC_ENDPOINT`, that reaches only the sandboxes labelled
    /// `dsec.worker=<its id>`. Those that it creates get that label.
    pub fn worker(mut self, is_worker: bool) -> Self {
        self.request.worker = is_worker;
        self
    }

    /// Keeps every command, root's too, from changing `path` or from reading it. Calls on files still reach it.
    pub fn protected_path(mut self, path: impl Into<String>, protection: Protection) -> Self {
        let protection = match protection {
            Protection::ReadOnly => message::Protection::ReadOnly,
            Protection::Unreadable => message::Protection::Unreadable,
        };
        self.request
            .protected_paths
            .get_or_insert_default()
            .push(message::ProtectedPath { path: path.into(), protection });
        self
    }

    /// Makes root in a microVM its guest's real root, so that Docker runs there.
    pub fn privileged(mut self, is_privileged: bool) -> Self {
        self.request.privileged = is_privileged;
        self
    }

    /// It has them alone, for as long as it lives. It is for containers.
    pub fn gpus(mut self, count: u32) -> Self {
        self.request.gpus = count;
        self
    }

    /// Lets programs make user namespaces, as browsers do. It is for containers.
    pub fn allow_namespaces(mut self, allow: bool) -> Self {
        self.request.system =
            allow.then(|| SystemOptions { allow_namespaces: true, ..SystemOptions::default() }.into());
        self
    }
}

/// What commands are kept from doing with a path. Neither kind can be changed, renamed or removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protection {
    ReadOnly,
    Unreadable,
}

/// How a full VM starts. It has booted once its agent has answered, and all that is named here has happened.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Boot(pub(crate) message::Boot);

impl Boot {
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the disk has dsec's agent, as by default. Without it there are no commands and no files.
    pub fn agent(self, has_agent: bool) -> Self {
        Self(message::Boot { without_agent: !has_agent, ..self.0 })
    }

    /// In place of a BIOS.
    pub fn uefi(self, uefi: bool) -> Self {
        Self(message::Boot { uefi, ..self.0 })
    }

    /// This port of its network card takes a connection.
    pub fn ready_port(self, port: u16) -> Self {
        Self(message::Boot { ready_port: Some(port), ..self.0 })
    }

    /// Its serial console has shown this.
    pub fn ready_text(self, text: impl Into<String>) -> Self {
        Self(message::Boot { ready_text: Some(text.into()), ..self.0 })
    }
}

/// A sandbox as the node sees it, with the limits that are in force.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SandboxInfo {
    pub id: String,
    pub project: String,
    /// `container`, `microvm` or `fullvm`.
    pub backend: String,
    /// Whether it is a VM on an emulated processor.
    pub emulated: bool,
    pub image: String,
    pub workspace: Option<String>,
    pub toolkits: Vec<String>,
    /// `starting`, `running`, `paused`, `moving` or `stopping`.
    pub state: String,
    pub labels: BTreeMap<String, String>,
    pub created: SystemTime,
    pub memory_limit_mb: u64,
    pub cpu_cores_limit: f64,
    pub pids_limit: u64,
    pub disk_limit_mb: u64,
    pub ttl_running_stop: Duration,
    pub ttl_paused_stop: Duration,
    pub latency_sensitive: bool,
    pub worker: bool,
    pub network_rules: BTreeMap<String, bool>,
    /// By which another sandbox's rules can name it, once it has had a rule of its own.
    pub address: Option<IpAddr>,
    pub protected_paths: BTreeMap<String, Protection>,
    pub allow_namespaces: bool,
    pub privileged: bool,
    pub gpus: u32,
    /// All that its main process runs, with the entrypoint. It is empty if it has none.
    pub command: Vec<String>,
    /// Once that has ended. In a list it may be missing.
    pub main_exit_code: Option<i32>,
    /// The id of the group that it is, or is in.
    pub group: Option<String>,
    /// Its name in that group.
    pub service: Option<String>,
    /// Of a fork or a restore, the id of the sandbox that it is a copy of.
    pub parent: Option<String>,
    pub annotations: BTreeMap<String, String>,
    /// When it will be stopped or paused.
    pub deadline: Option<SystemTime>,
    pub running_calls: u32,
    /// What was asked for and is not in force.
    pub warnings: Vec<String>,
}

impl SandboxInfo {
    pub(crate) fn from_wire(info: message::SandboxInfo) -> Self {
        Self {
            id: info.id,
            project: info.project,
            backend: info.backend,
            emulated: info.emulated,
            image: info.image,
            workspace: info.workspace,
            toolkits: info.toolkits.unwrap_or_default(),
            state: info.state,
            labels: by_name(info.labels),
            created: after_epoch(seconds(info.created_unix_s)),
            memory_limit_mb: info.memory_limit_mb,
            cpu_cores_limit: info.cpu_cores_limit,
            pids_limit: info.pids_limit,
            disk_limit_mb: info.disk_limit_mb,
            ttl_running_stop: seconds(info.ttl_running_stop_s),
            ttl_paused_stop: seconds(info.ttl_paused_stop_s),
            latency_sensitive: info.latency_sensitive,
            worker: info.worker,
            privileged: info.privileged,
            gpus: info.gpus,
            network_rules: info
                .network_rules
                .into_iter()
                .flatten()
                .map(|rule| (rule.target, rule.allow))
                .collect(),
            address: info.address.and_then(|address| address.parse().ok()),
            protected_paths: info.protected_paths.into_iter().flatten().map(protected_path).collect(),
            allow_namespaces: info.system.is_some_and(|system| system.allow_namespaces),
            command: info.main.and_then(|main| main.command).unwrap_or_default(),
            main_exit_code: info.main_exit_code,
            group: info.group,
            service: info.service,
            parent: info.parent,
            annotations: by_name(info.annotations.unwrap_or_default()),
            deadline: info.deadline_unix_s.map(|time| after_epoch(seconds(time))),
            running_calls: info.running_calls,
            warnings: info.warnings,
        }
    }
}

fn protected_path(wanted: message::ProtectedPath) -> (String, Protection) {
    let is_readable = wanted.protection == message::Protection::ReadOnly;
    (wanted.path, if is_readable { Protection::ReadOnly } else { Protection::Unreadable })
}
