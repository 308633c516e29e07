//! A container's first process, from its birth until it becomes the agent. It works while the launcher
//! builds the root file system, and does the half of a create that needs none.

use std::fs;
use std::os::fd::BorrowedFd;

use dsec_linux::namespace::{self, Kinds};
use dsec_linux::process::{Forked, Program};
use dsec_linux::{Context, Result, credentials, net, signal};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit};
use serde::{Deserialize, Serialize};

use crate::ids;
use crate::rootfs::{self, HOSTNAME};

/// Programs that close every possible descriptor crawl when there are a million.
const MAX_OPEN_FILES: u64 = 65_536;

/// For a sandbox that may make namespaces. A browser has some for each tab, and a network costs the host the most.
const MAX_USER_NAMESPACES: u32 = 1024;
const MAX_NETWORKS: u32 = 64;

/// What only init is in a position to do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    pub allows_namespaces: bool,
    /// It was born in another container's network, and keeps that.
    pub shares_network: bool,
    /// Files below `/proc/sys`, with their values. The agent checks that they took them.
    pub sysctls: Vec<(String, String)>,
}

/// What the agent's program is to be, which it tells by its name.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    Sandbox,
    ForkServer,
    /// A sandbox in a microVM.
    Guest,
}

/// Returns only if it fails.
pub fn become_agent(
    forked: &Forked,
    agent: &Program,
    role: Role,
    options: &Options,
    descriptors: &[BorrowedFd],
) -> Result<()> {
    let network = if options.shares_network { Kinds::empty() } else { Kinds::NEWNET };
    namespace::unshare(network | Kinds::NEWIPC | Kinds::NEWUTS)?;
    rustix::process::setsid().step("start a session")?;
    rustix::system::sethostname(HOSTNAME.as_bytes()).step("set the host name")?;
    rootfs::mount_masked_proc()?;
    if options.allows_namespaces {
        set("user/max_user_namespaces", MAX_USER_NAMESPACES)?;
        set("user/max_net_namespaces", MAX_NETWORKS)?;
    } else {
        // A nested user namespace gives back the capabilities that open up much of the kernel.
        set("user/max_user_namespaces", 0)?;
    }
    if !options.shares_network {
        net::raise_loopback()?;
        // As under Docker, any user may ping, and listen on any port.
        set("net/ipv4/ping_group_range", format_args!("0 {}", ids::MAX))?;
        set("net/ipv4/ip_unprivileged_port_start", 0)?;
    }
    options.sysctls.iter().for_each(|(name, value)| _ = set(name, value));

    let (name, capabilities) = match role {
        Role::Sandbox => (c"dsec-agent", credentials::AGENT),
        Role::ForkServer => (c"dsec-nursery", credentials::FORK_SERVER),
        Role::Guest => (c"dsec-guest", credentials::AGENT),
    };
    credentials::prepare_for_agent(capabilities)?;
    forked.renumber(descriptors).step("hand descriptors to the agent")?;
    agent.execute(name).map(drop)
}

fn set(name: &str, value: impl std::fmt::Display) -> Result<()> {
    fs::write(format!("/proc/sys/{name}"), value.to_string()).step(format_args!("set {name}"))
}

/// Sandboxes inherit these, and must not depend on how the node was started.
pub fn reset_inheritance() -> Result<()> {
    signal::restore_defaults();
    credentials::set_groups(&[])?;
    // If the host runs out of memory, a workload goes before the engine does.
    std::fs::write("/proc/self/oom_score_adj", "500").step("set the out-of-memory score")?;
    // A node that may not raise its priority keeps it.
    let _ = rustix::process::setpriority_process(None, 0);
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
