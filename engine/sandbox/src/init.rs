//! A container's first process, from its birth until it becomes the agent. It works while the launcher
//! builds the root file system, and does the half of a create that needs none.

use std::fs;
use std::os::fd::BorrowedFd;

use dsec_linux::namespace::{self, Kinds};
use dsec_linux::process::{Forked, Program};
use dsec_linux::{Context, Result, credentials, net, signal};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit};

use crate::rootfs::{self, HOSTNAME};

/// Programs that close every possible descriptor crawl when there are a million.
const MAX_OPEN_FILES: u64 = 65_536;

const SETTINGS: [(&str, &str); 2] = [
    // A nested user namespace would give back the capabilities that open up most of the kernel.
    ("/proc/sys/user/max_user_namespaces", "0"),
    // As systemd sets it, so that `ping` needs no privilege.
    ("/proc/sys/net/ipv4/ping_group_range", "0 65535"),
];

/// What the agent's program is to be, which it tells by its name.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    Sandbox,
    ForkServer,
    /// A sandbox in a microVM.
    Guest,
}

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
        Role::ForkServer => (c"dsec-nursery", credentials::FORK_SERVER),
        Role::Guest => (c"dsec-guest", credentials::AGENT),
    };
    credentials::prepare_for_agent(capabilities)?;
    forked.renumber(descriptors).step("hand descriptors to the agent")?;
    agent.execute(name).map(drop)
}

/// Sandboxes inherit these, and must not depend on how the node was started.
pub fn reset_inheritance() -> Result<()> {
    signal::restore_defaults();
    credentials::set_groups(&[])?;
    // If the host runs out of memory, a workload goes before the engine does.
    std::fs::write("/proc/self/oom_score_adj", "500").step("set the out-of-memory score")?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let most = rustix::process::getrlimit(Resource::Nofile)
        .maximum
        .map_or(MAX_OPEN_FILES, |most| most.min(MAX_OPEN_FILES));
    // The host's core handler runs as the host's root, and must not be fed by sandboxes.
    [(Resource::Nofile, most), (Resource::Core, 0)]
        .into_iter()
        .try_for_each(|(resource, limit)| {
            rustix::process::setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })
        })
        .step("set resource limits")
}
