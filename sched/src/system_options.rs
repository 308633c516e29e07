//! The checks on how a container is to differ from the usual one.

use std::net::IpAddr;

use dsec_proto::limits::{MAX_ID, MAX_MOUNTS, within};
use dsec_proto::message::{MountPoint, Pair, ResourceLimit, Share, SystemOptions};
use dsec_proto::process::CAPABILITIES;
use dsec_proto::{Fault, Result};
use serde_json::{Value, json};

use crate::keys::sorted;

/// Of all of them as JSON, which must fit into one message to the launcher.
const MAX_BYTES: usize = 64 * 1024;
/// Of each kind of entry.
const MAX_ENTRIES: usize = 256;
const MAX_TEXT_BYTES: usize = 1024;
/// Linux's own limit.
const MAX_HOSTNAME_BYTES: usize = 64;
const MAX_NAME_BYTES: usize = 253;

pub fn check(system: &SystemOptions, is_service: bool) -> Result<()> {
    let SystemOptions { hostname, shm_size_bytes, .. } = system;
    within(
        "the size of its mounts, hosts and settings in bytes",
        for_digest(system).to_string().len(),
        0..=MAX_BYTES,
    )?;
    if let Some(name) = hostname {
        check_name("hostname", name).and(within(
            "the length of hostname",
            name.len(),
            1..=MAX_HOSTNAME_BYTES,
        ))?;
    }
    within("shm_size in bytes", shm_size_bytes.unwrap_or(1), 1..=1 << 46)?;
    for Pair { name, value } in entries("extra_hosts", &system.extra_hosts)? {
        check_name("extra_hosts", name)?;
        require(value.parse::<IpAddr>().is_ok(), "extra_hosts", value, "an IP address")?;
    }
    within("the number of mounts", system.mounts.iter().flatten().count(), 0..=MAX_MOUNTS)?;
    for MountPoint { source, target, uid, gid, share, holder, .. } in system.mounts.iter().flatten() {
        for path in source.iter().chain([target]) {
            require(path.starts_with('/') && is_short_text(path), "mounts", path, "an absolute path")?;
        }
        within("the owner of a mount", *uid.max(gid), 0..=MAX_ID)?;
        if is_service && (*share != Share::None || holder.is_some()) {
            return Err(Fault::invalid("a group's service mounts only the group's own volumes"));
        }
        if !is_service && source.is_some() != holder.is_some() {
            return Err(Fault::invalid(
                "outside a group, a mount has both a source and a holder, or neither",
            ));
        }
    }
    for ResourceLimit { name, soft, hard } in entries("ulimits", &system.ulimits)? {
        let is_sound = is_short_text(name) && (*hard < 0 || (0..=*hard).contains(soft));
        require(is_sound, "ulimits", name, "a limit whose soft value is within its hard one")?;
    }
    for Pair { name, value } in entries("sysctls", &system.sysctls)? {
        let is_own = name.starts_with("net.") && is_name(name) && is_short_text(value);
        require(is_own, "sysctls", name, "a setting below `net`, which alone are the sandbox's own")?;
    }
    for name in entries("dropped capabilities", &system.dropped_capabilities)? {
        require(CAPABILITIES.contains(&&**name), "dropped capabilities", name, "one that a sandbox has")?;
    }
    entries("group_add", &system.extra_groups)?.iter().try_for_each(|name| check_name("group_add", name))
}

/// For a name that goes into a file or a DNS message.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    require(is_name(name), what, name, "a name of up to 253 letters, digits, dots, dashes and underscores")
}

fn is_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_plain)
}

fn is_short_text(text: &str) -> bool {
    text.len() <= MAX_TEXT_BYTES && !text.contains('\0')
}

fn entries<'a, T>(what: &str, list: &'a Option<Vec<T>>) -> Result<&'a [T]> {
    let list = list.as_deref().unwrap_or_default();
    within(&format!("the number of {what}"), list.len(), 0..=MAX_ENTRIES).map(|_| list)
}

pub fn require(holds: bool, what: &str, value: &str, kind: &str) -> Result<()> {
    holds.then_some(()).ok_or_else(|| Fault::invalid(format!("{what}: '{value:.64}' is not {kind}")))
}

#[deny(unused_variables)]
pub fn for_digest(system: &SystemOptions) -> Value {
    let SystemOptions {
        allow_namespaces,
        hostname,
        extra_hosts,
        shm_size_bytes,
        mounts,
        read_only,
        ulimits,
        sysctls,
        dropped_capabilities,
        no_new_privileges,
        extra_groups,
        has_name_server,
    } = system;
    let mounts = mounts.iter().flatten().map(|mount| {
        let MountPoint { source, target, read_only, size_bytes, mode, uid, gid, no_exec, share, holder } =
            mount;
        json!([source, target, read_only, size_bytes, mode, uid, gid, no_exec, share.0, holder])
    });
    let ulimits =
        ulimits.iter().flatten().map(|ResourceLimit { name, soft, hard }| json!([name, soft, hard]));
    let [extra_hosts, sysctls] =
        [extra_hosts, sysctls].map(|pairs| sorted(pairs.as_deref().unwrap_or_default()));
    json!([
        [allow_namespaces, read_only, no_new_privileges, has_name_server],
        [hostname, extra_hosts, shm_size_bytes, sysctls, dropped_capabilities, extra_groups],
        [Value::from_iter(mounts), Value::from_iter(ulimits)],
    ])
}
