//! Messages that several calls answer with, as `frontends/web/src/api/types.ts` has them.

use dsec_proto::message::{Mark, Pair, SandboxInfo, Summary};
use dsec_proto::{Fault, SandboxId};
use serde_json::{Value, json};

/// The states of a sandbox that has not ended.
pub const LIVE_STATES: [&str; 6] = ["starting", "running", "paused", "halted", "moving", "stopping"];

pub fn summary(summary: &Summary) -> Value {
    let Summary { info, ended_unix_s, end_reason, outcome, commands, cpu_s, stalled_s, .. } = summary;
    json!({
        "id": info.id,
        "project": info.project,
        "backend": info.backend,
        "image": info.image,
        "state": info.state,
        "labels": pairs(&info.labels),
        "parent": info.parent,
        "service": info.service,
        "created": info.created_unix_s,
        "ended": ended_unix_s,
        "end_reason": end_reason.as_deref().map(fault),
        "outcome": outcome.label(),
        "commands": commands,
        "cpu_s": cpu_s,
        "stalled_s": stalled_s,
    })
}

/// What a list has no room for.
pub fn settings(info: &SandboxInfo) -> Value {
    let rules = info.network_rules.iter().flatten().map(|rule| (&rule.target, rule.allow));
    let services = info.services().iter().map(|service| (&service.name, &service.sandbox));
    json!({
        "node": info.id.parse().ok().map(|id: SandboxId| node(id.node())),
        "layers": info.workspace.iter().chain(info.toolkits.iter().flatten()).collect::<Vec<_>>(),
        "memory_limit_bytes": info.memory_limit_mb.saturating_mul(1 << 20),
        "cpu_cores_limit": info.cpu_cores_limit,
        "network_rules": rules.collect::<Vec<_>>(),
        "warnings": info.warnings,
        "group": info.group,
        "services": services.collect::<Vec<_>>(),
        "main_exit_code": info.main_exit_code,
    })
}

pub fn mark(mark: &Mark) -> Value {
    json!({
        "kind": mark.kind.label(),
        "after_step": mark.after_step,
        "time": mark.unix_s,
        "checkpoint": mark.checkpoint,
        "parent": mark.parent,
        "node": mark.node.map(node),
    })
}

pub fn fault(fault: &Fault) -> Value {
    json!({ "message": fault.message, "blame": fault.blamed().label() })
}

pub fn node(id: u32) -> String {
    format!("{id:08x}")
}

/// Not an object, in which a name such as `__proto__` would mean something.
pub fn pairs(pairs: &[Pair]) -> Vec<(&str, &str)> {
    pairs.iter().map(|Pair { name, value }| (name.as_str(), value.as_str())).collect()
}

/// A byte that is no part of a character becomes `\xNN`, so that no two names look the same.
pub fn text(bytes: &[u8]) -> String {
    bytes.utf8_chunks().map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}
