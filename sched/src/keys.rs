//! Keys, which make a create or a command happen once however often it is sent.

use dsec_proto::limits::{MAX_KEY_BYTES, MAX_TYPED_BYTES, within};
use dsec_proto::message::{Action, Exec, Pair};
use dsec_proto::{Code, Fault, Result};
use serde_json::{Value, json};

pub use dsec_journal::{KeyHashes, key_hash};

/// Linux takes no longer one.
const MAX_PATH_BYTES: usize = 4095;

pub fn check(key: Option<&str>) -> Result<()> {
    within("the length of a key in bytes", key.map_or(1, str::len), 1..=MAX_KEY_BYTES).map(drop)
}

/// Checks the parts of a command that its record holds whole.
pub fn check_command(exec: &Exec) -> Result<()> {
    let path_bytes = exec.destination.as_ref().map_or(0, |to| to.path.len());
    within("the length of a path in bytes", path_bytes, 0..=MAX_PATH_BYTES).map_err(Fault::by_workload)?;
    if !exec.streamed && (exec.mounts.is_some() || exec.env_files.is_some()) {
        return Err(Fault::invalid("only a streamed command can have mounts or env_files"));
    }
    check_action(exec)?;
    let digest_bytes = exec.stdin_digest.as_ref().map_or(0, Vec::len);
    within("the length of stdin_digest", digest_bytes, 0..=blake3::OUT_LEN).and(check(exec.key.as_deref()))
}

fn check_action(exec: &Exec) -> Result<()> {
    let action = exec.action;
    if action == Action::Run {
        return Ok(());
    }
    if action.variant_name().is_none() {
        return Err(Fault::new(
            Code::Unsupported,
            format!("this node does not know the action {}", action.0),
        ));
    }
    if exec.session.is_none() || exec.stdin || exec.destination.is_some() || exec.job.is_some() {
        return Err(Fault::invalid(format!("{} needs a session, and takes no stdin", action.label())));
    }
    let typed_bytes = exec.script.as_ref().filter(|_| action == Action::Send).map_or(0, String::len);
    within("the length of what is sent in bytes", typed_bytes, 0..=MAX_TYPED_BYTES)
        .map_err(Fault::by_workload)?;
    Ok(())
}

pub(crate) fn conflict(key: &str, what: &str) -> Fault {
    Fault::new(Code::KeyConflict, format!("the key '{}' was used for another {what}", key.escape_debug()))
}

/// Whether the command has a key that its user chose.
pub(crate) fn is_users(exec: &Exec) -> bool {
    exec.key.is_some() && !exec.key_is_transient
}

/// Goes into the id of the sandbox that a key makes, so that key and id lead to the same shard of any number.
pub fn home(key: &str) -> u16 {
    home_of_hash(key_hash(key))
}

pub fn home_of_hash(hash: u64) -> u16 {
    let [low, high, ..] = hash.to_le_bytes();
    u16::from_le_bytes([low, high])
}

/// As [`create_digest`](crate::spec::create_digest), and under the same rules.
#[deny(unused_variables)]
pub(crate) fn command_digest(exec: &Exec) -> Option<Vec<u8>> {
    let Exec {
        argv,
        script,
        env,
        cwd,
        user,
        session,
        stdin,
        stdin_digest,
        destination,
        merge_output,
        action,
        // It goes in with its default filled in.
        max_output_bytes: _,
        // A command that has a key is never streamed, and so has none of these.
        streamed: _,
        terminal: _,
        mounts: _,
        env_files: _,
        job: _,
        sandbox: _,
        key: _,
        key_is_transient: _,
        step: _,
        timeout_s: _,
    } = exec;
    is_users(exec).then(|| {
        let cap_bytes = exec.output_cap_bytes().ok();
        match destination {
            Some(to) => digest(&json!([to.path, to.mode, to.is_archive, user, stdin_digest])),
            None => {
                let plain =
                    json!([argv, script, sorted(env), cwd, user, session, stdin, stdin_digest, cap_bytes]);
                // A command that sets neither has the digest that earlier releases stored.
                digest(&if exec.revision() == 0 { plain } else { json!([plain, merge_output, action.0]) })
            }
        }
    })
}

pub(crate) fn sorted(pairs: &[Pair]) -> Vec<(&str, &str)> {
    let mut pairs: Vec<_> = pairs.iter().map(|pair| (pair.name.as_str(), pair.value.as_str())).collect();
    pairs.sort_by_key(|(name, _)| *name);
    pairs
}

pub(crate) fn digest(fields: &Value) -> Vec<u8> {
    blake3::hash(fields.to_string().as_bytes()).as_bytes()[..16].to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_field_changes_the_stored_digest_only_when_it_is_set() {
        let plain = Exec { script: Some("ls".into()), key: Some("k".into()), ..Exec::default() };
        let stored = blake3::hash(br#"[null,"ls",[],null,null,null,false,null,10485760]"#);
        assert_eq!(command_digest(&plain).unwrap(), stored.as_bytes()[..16]);

        let merged = command_digest(&Exec { merge_output: true, ..plain.clone() });
        let sent = command_digest(&Exec { action: Action::Send, ..plain.clone() });
        assert!(merged != sent && ![merged, sent].contains(&command_digest(&plain)));
    }
}
