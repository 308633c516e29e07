//! Users and capabilities. These calls change the calling thread alone, so they are for processes with one.

use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets};

use crate::{Context, Result};

/// What root holds in a sandbox: enough to install packages, manage users and run services.
pub const WORKLOAD: CapabilitySet = CapabilitySet::AUDIT_WRITE
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_CHROOT);

/// The agent also gives each command a cgroup namespace. Holding more than the workload is, besides,
/// what keeps the workload from changing its priority.
const AGENT: CapabilitySet = WORKLOAD.union(CapabilitySet::SYS_ADMIN);

/// From now on, [`set_ids`] leaves the caller's capabilities alone.
pub fn keep_capabilities_across_ids() -> Result<()> {
    thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP).step("set secure bits")
}

pub fn set_groups(groups: &[u32]) -> Result<()> {
    thread::set_thread_groups(&groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())
        .step("set groups")
}

/// Sets the real, effective and saved ids.
pub fn set_ids(uid: u32, gid: u32) -> Result<()> {
    let (user, group) = (Uid::from_raw(uid), Gid::from_raw(gid));
    thread::set_thread_res_gid(group, group, group)
        .and_then(|()| thread::set_thread_res_uid(user, user, user))
        .step(format_args!("become {uid}:{gid}"))
}

/// Keeps the agent's capabilities across the next `exec`, though it is not root, and bounds all that
/// descends from it to the workload's.
pub fn prepare_for_agent() -> Result<()> {
    let prepare = || {
        thread::set_capabilities(
            None,
            CapabilitySets { effective: AGENT, permitted: AGENT, inheritable: AGENT },
        )?;
        for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
            if AGENT.contains(capability) {
                thread::configure_capability_in_ambient_set(capability, true)?;
            }
            if !WORKLOAD.contains(capability) {
                match thread::remove_capability_from_bounding_set(capability) {
                    Err(rustix::io::Errno::INVAL) => break, // Past the last that this kernel knows.
                    outcome => outcome?,
                }
            }
        }
        rustix::io::Result::Ok(())
    };
    prepare().step("reduce capabilities")
}

/// Turns a child of the agent into a user of the sandbox.
pub fn become_user(uid: u32, gid: u32, groups: &[u32]) -> Result<()> {
    set_groups(groups)?;
    set_ids(uid, gid)?;
    let held = if uid == 0 { WORKLOAD } else { CapabilitySet::empty() };
    let sets = CapabilitySets { effective: held, permitted: held, inheritable: CapabilitySet::empty() };
    thread::set_capabilities(None, sets).step("drop capabilities")
}
