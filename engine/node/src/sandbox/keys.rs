//! Keys, and the digests that tell a repeat of a request from another one with the same key.
//!
//! Digests are stored, so what goes into one must never change. A field that is added later goes in only
//! when it is set. Timeouts are left out: a trainer may work them out anew from the time that it has left.

use dsec_proto::limits::MAX_KEY_BYTES;
use dsec_proto::message::{Backend, Create, Exec, Pair};
use dsec_proto::{Code, Fault, Result};
use serde_json::{Value, json};

use super::plan::within;

pub fn check(key: Option<&str>) -> Result<()> {
    within("the length of a key in bytes", key.map_or(1, str::len), 1..=MAX_KEY_BYTES).map(drop)
}

/// Checks the parts of a command that its record holds whole.
pub fn check_command(exec: &Exec) -> Result<()> {
    let digest_bytes = exec.stdin_digest.as_ref().map_or(0, Vec::len);
    within("the length of stdin_digest", digest_bytes, 0..=blake3::OUT_LEN).and(check(exec.key.as_deref()))
}

pub fn conflict(key: &str, what: &str) -> Fault {
    Fault::new(Code::KeyConflict, format!("the key '{}' was used for another {what}", key.escape_debug()))
}

/// Whether the command has a key that its user chose.
pub fn is_users(exec: &Exec) -> bool {
    exec.key.is_some() && !exec.key_is_transient
}

/// Goes into the id of the sandbox that a key makes, so that key and id lead to the same shard of any number.
pub fn home(key: &str) -> u16 {
    let [low, high, ..] = *blake3::hash(key.as_bytes()).as_bytes();
    u16::from_le_bytes([low, high])
}

pub fn command_digest(exec: &Exec) -> Option<Vec<u8>> {
    is_users(exec).then(|| {
        let Exec { argv, script, env, cwd, user, session, stdin, stdin_digest, .. } = exec;
        let cap_bytes = exec.output_cap_bytes().ok();
        digest(&json!([argv, script, sorted(env), cwd, user, session, stdin, stdin_digest, cap_bytes]))
    })
}

pub fn create_digest(create: &Create) -> Option<Vec<u8>> {
    create.key.as_ref()?;
    let mut rules: Vec<_> = create.network_rules.iter().map(|rule| (&rule.target, rule.allow)).collect();
    rules.sort();
    let toolkits = create.toolkits.as_deref().unwrap_or_default();
    let mut fields = json!([
        [create.image, create.workspace, toolkits, create.user, create.workdir],
        [sorted(&create.env), sorted(&create.labels), rules],
        [create.memory_limit_mb, create.cpu_cores_limit, create.pids_limit, create.disk_limit_mb],
        [create.ttl_running_stop_s, create.ttl_paused_stop_s, create.latency_sensitive, create.worker],
    ]);
    if let Some(paths) = super::protection::distinct(create) {
        let paths: Vec<_> = paths.iter().map(|wanted| (&wanted.path, wanted.protection.0)).collect();
        fields = json!([fields, {"protected_paths": paths}]);
    }
    if create.backend != Backend::Container {
        fields = json!([fields, {"backend": create.backend.0}]);
    }
    if let Some(boot) = &create.boot {
        fields = json!([fields, {"boot": [boot.without_agent, boot.uefi, boot.ready_port, boot.ready_text]}]);
    }
    Some(digest(&fields))
}

fn sorted(pairs: &[Pair]) -> Vec<(&str, &str)> {
    let mut pairs: Vec<_> = pairs.iter().map(|pair| (pair.name.as_str(), pair.value.as_str())).collect();
    pairs.sort_by_key(|(name, _)| *name);
    pairs
}

fn digest(fields: &Value) -> Vec<u8> {
    blake3::hash(fields.to_string().as_bytes()).as_bytes()[..16].to_vec()
}
