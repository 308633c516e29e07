//! A container's first process, from its birth until it becomes the agent. It works while the launcher
//! builds the root file system, and does the half of a create that needs none.

use std::fs;
use std::os::fd::BorrowedFd;

use dsec_linux::namespace::{self, Kinds};
use dsec_linux::process::{Forked, Program};
use dsec_linux::{Context, Result, credentials, net};

use crate::launcher::Role;
use crate::rootfs::{self, HOSTNAME};

const SETTINGS: [(&str, &str); 2] = [
    // A nested user namespace would give back the capabilities that open up most of the kernel.
    ("/proc/sys/user/max_user_namespaces", "0"),
    // As systemd sets it, so that `ping` needs no privilege.
    ("/proc/sys/net/ipv4/ping_group_range", "0 65535"),
];

/// Returns only if it fails.
pub fn become_agent(forked: &Forked, agent: &Program, role: Role, descriptors: &[BorrowedFd]) -> Result<()> {
    namespace::unshare(Kinds::NEWNET | Kinds::NEWIPC | Kinds::NEWUTS)?;
    rustix::process::setsid().step("start a session")?;
    rustix::system::sethostname(HOSTNAME.as_bytes()).step("set the host name")?;
    net::raise_loopback()?;
    rootfs::mount_proc()?;
    rootfs::mask_proc()?;
    SETTINGS
        .iter()
        .try_for_each(|(path, value)| fs::write(path, value).step(format_args!("write {path}")))?;

    let (name, capabilities) = match role {
        Role::Sandbox => (c"dsec-agent", credentials::AGENT),
        Role::Nursery => (c"dsec-nursery", credentials::NURSERY),
    };
    credentials::prepare_for_agent(capabilities)?;
    forked.renumber(descriptors).step("hand descriptors to the agent")?;
    agent.execute(name).map(drop)
}
