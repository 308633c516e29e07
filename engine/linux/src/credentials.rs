//! Users and capabilities. These calls change the calling thread alone, so they are for processes with one.

use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySets};

use crate::error::checked;
use crate::{Context, Result};

pub use rustix::thread::CapabilitySet;

/// What root holds in a sandbox: enough to install packages, manage users and run services.
pub const WORKLOAD: CapabilitySet = CapabilitySet::AUDIT_WRITE
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::MKNOD)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_CHROOT);

/// The agent also gives each command a cgroup namespace, and tries its large allocations. Holding more than the
/// workload is, besides, what keeps the workload from changing its priority.
pub const AGENT: CapabilitySet = WORKLOAD.union(CapabilitySet::SYS_ADMIN).union(CapabilitySet::SYS_PTRACE);

/// A fork server makes namespaces, and brings up each call container's loopback.
pub const FORK_SERVER: CapabilitySet =
    WORKLOAD.union(CapabilitySet::SYS_ADMIN).union(CapabilitySet::NET_ADMIN);

/// What it takes to enter a call container's namespaces.
pub const ZYGOTE: CapabilitySet = CapabilitySet::SYS_ADMIN.union(CapabilitySet::SYS_CHROOT);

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

/// Chooses the owner of the files that the caller makes, and changes no other id.
pub fn own_new_files_as(uid: u32, gid: u32) {
    // SAFETY: both calls take a number and touch no memory.
    unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
    }
}

/// Keeps the agent's capabilities, `kept`, across the next `exec`, though it is not root, and bounds all that
/// descends from it to the workload's.
pub fn prepare_for_agent(kept: CapabilitySet) -> Result<()> {
    let prepare = || {
        thread::set_capabilities(
            None,
            CapabilitySets { effective: kept, permitted: kept, inheritable: kept },
        )?;
        for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
            if kept.contains(capability) {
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

/// Gives up all but `kept`, which [`prepare_for_agent`] has given the caller.
pub fn keep_only(kept: CapabilitySet) -> Result<()> {
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: kept };
    thread::set_capabilities(None, sets).step("reduce capabilities")
}

/// Keeps every capability that the caller has in its user namespace across the next `exec`, though it is not root.
pub fn keep_all_across_exec() -> Result<()> {
    let keep = || {
        let held = thread::capabilities(None)?;
        thread::set_capabilities(None, CapabilitySets { inheritable: held.permitted, ..held })?;
        let bits = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
        bits.filter(|it| held.permitted.contains(*it))
            .try_for_each(|it| thread::configure_capability_in_ambient_set(it, true))
    };
    keep().step("keep capabilities")
}

/// Makes all threads of the process `nobody`. The caller, and the threads that it starts, keep only `kept`.
pub fn become_nobody(kept: CapabilitySet) -> Result<()> {
    const NOBODY: u32 = 65_534;
    let drop_all = || {
        thread::set_keep_capabilities(true)?;
        // SAFETY: these take numbers and an empty list. The C library has every thread make each call.
        unsafe {
            checked(libc::setgroups(0, std::ptr::null()))?;
            checked(libc::setresgid(NOBODY, NOBODY, NOBODY))?;
            checked(libc::setresuid(NOBODY, NOBODY, NOBODY))?;
        }
        let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
        thread::set_capabilities(None, sets)?;
        std::io::Result::Ok(thread::set_no_new_privs(true)?)
    };
    drop_all().step("give up root")
}

/// What a user of the sandbox holds.
pub fn held_by(uid: u32) -> CapabilitySet {
    if uid == 0 { WORKLOAD } else { CapabilitySet::empty() }
}

/// Turns a child of the agent into a user of the sandbox. It keeps `extra`, across `exec` too.
pub fn become_user(uid: u32, gid: u32, groups: &[u32], extra: CapabilitySet) -> Result<()> {
    set_groups(groups)?;
    if crate::machine::is_claimed() {
        // The agent is never killed for memory, and its commands must be. One may have unmounted `/proc`.
        let _ = std::fs::write("/proc/self/oom_score_adj", "0");
        return set_ids(uid, gid);
    }
    set_ids(uid, gid)?;
    // It has a copy of the agent's memory, which a host with `fs.suid_dumpable=1` would now let the user read.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).step("forbid tracing")?;
    let held = held_by(uid) | extra;
    let sets = CapabilitySets { effective: held, permitted: held, inheritable: extra };
    thread::set_capabilities(None, sets).step("drop capabilities")
}

/// The same for a child that has borrowed the agent's memory, and is about to execute a program.
pub fn become_user_while_borrowing(uid: u32, gid: u32, groups: &[Gid]) -> rustix::io::Result<()> {
    let (user, group) = (Uid::from_raw_unchecked(uid), Gid::from_raw_unchecked(gid));
    thread::set_thread_groups(groups)?;
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_res_uid(user, user, user)?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // Nobody may trace a process that is permitted more than they are. The `exec` takes this one away.
    let (effective, inheritable) = (held_by(uid), CapabilitySet::empty());
    let permitted = effective | CapabilitySet::SYS_ADMIN;
    thread::set_capabilities(None, CapabilitySets { effective, permitted, inheritable })
}
