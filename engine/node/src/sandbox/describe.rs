//! A sandbox as its clients and its launcher are told of it.

use std::time::Duration;

use dsec_image::Image;
use dsec_proto::SandboxId;
use dsec_proto::message::{Backend, SandboxInfo, Seat};
use dsec_sched::{Lifecycle, State};

use super::Sandbox;
use super::container::{Role, Spec};
use super::plan::{Plan, cpu_millis};
use crate::ledger::now_unix_s;
use crate::node::Settings;

pub const CONTAINER: &str = "container";
pub const FULLVM: &str = "fullvm";

/// What does not change. The journal keeps it, and an adopted sandbox has nothing else of its create.
pub fn description(id: SandboxId, project: &str, plan: &Plan, image: &Image) -> SandboxInfo {
    let (backend, boot) = match plan.request.backend {
        Backend::MicroVm => ("microvm", None),
        Backend::FullVm => (FULLVM, Some(plan.request.boot.clone().unwrap_or_default())),
        _ => (CONTAINER, None),
    };
    SandboxInfo {
        id: id.to_string(),
        project: project.into(),
        backend: backend.into(),
        boot,
        image: image.name.clone(),
        labels: plan.request.labels.clone(),
        created_unix_s: now_unix_s(),
        memory_limit_mb: plan.limits.memory_mb,
        cpu_cores_limit: plan.limits.cpu_cores,
        pids_limit: plan.limits.pids,
        disk_limit_mb: plan.limits.disk_mb,
        ttl_running_stop_s: plan.limits.time_to_live.as_secs_f64(),
        ttl_paused_stop_s: plan.limits.time_to_live_paused.as_secs_f64(),
        latency_sensitive: plan.request.latency_sensitive,
        warnings: plan.warnings(),
        workspace: plan.request.workspace.clone(),
        toolkits: plan.request.toolkits.clone(),
        worker: plan.request.worker,
        protected_paths: super::protection::distinct(&plan.request),
        ..SandboxInfo::default()
    }
}

pub fn lifecycle(description: &SandboxInfo) -> Lifecycle {
    Lifecycle::new(Duration::from_secs_f64(description.ttl_running_stop_s))
}

pub fn state(sandbox: &Sandbox) -> &'static str {
    match sandbox.life.borrow().state() {
        State::Starting => "starting",
        State::Running if sandbox.machine.as_ref().is_some_and(|machine| machine.has_halted()) => "halted",
        State::Running => "running",
        State::Paused => "paused",
        State::Ended(_) => "stopping",
    }
}

pub fn spec(settings: &Settings, id: SandboxId, plan: &Plan, image: &Image, seat: &Seat) -> Spec {
    Spec {
        id: id.to_string(),
        role: Role::Sandbox,
        permit: seat.number,
        layers: image.layers.iter().map(|layer| layer.digest.to_string()).collect(),
        limits: dsec_container::Limits {
            memory_bytes: plan.limits.memory_mb << 20,
            cpu_millis: settings.cpu_quota(cpu_millis(plan.limits.cpu_cores)),
            pids: plan.limits.pids,
            is_best_effort: !plan.request.latency_sensitive,
        },
        disk_bytes: plan.limits.disk_mb << 20,
        cores: settings.cores_of(seat),
        worker: plan.request.worker,
    }
}
