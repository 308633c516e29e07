//! A container's first process, from its birth until it serves as the agent. It works while the launcher builds the
//! root file system, and does the half of a create that needs none.
//!
//! ```text
//! launcher   start ─▶ release ─▶ ... ─▶ await_set_up
//! init         └─▶ set_up: waits ┴─▶ makes namespaces and /proc ─▶ answers ─▶ serves
//! ```

use std::ffi::CStr;
use std::fs;
use std::os::fd::BorrowedFd;

use dsec_linux::channel::Channel;
use dsec_linux::credentials::CapabilitySet;
use dsec_linux::mount::{Filesystem, INERT};
use dsec_linux::namespace::{self, Kinds};
use dsec_linux::process::{Fork, SingleThreaded};
use dsec_linux::program::Program;
use dsec_linux::{Context, Error, Result, credentials, net, signal};
use rustix::fs::Mode;
use rustix::process::{Pid, Resource, Rlimit};
use serde::{Deserialize, Serialize};

use crate::ids;
use crate::rootfs::{self, HOSTNAME};

/// Programs that close every possible descriptor crawl when there are a million.
const MAX_OPEN_FILES: u64 = 65_536;

/// For a sandbox that may make namespaces. A browser has some for each tab, and a network costs the host the most.
const MAX_USER_NAMESPACES: u32 = 1024;
const MAX_NETWORKS: u32 = 64;

/// For its network's and its user namespace's settings. It gives them up before it has a root.
const SET_UP_CAPABILITIES: CapabilitySet = CapabilitySet::NET_ADMIN.union(CapabilitySet::SYS_RESOURCE);

const READY: &str = "ready";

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

impl Role {
    pub fn named(name: &[u8]) -> Option<Self> {
        [Self::Sandbox, Self::ForkServer, Self::Guest].into_iter().find(|role| role.name().to_bytes() == name)
    }

    fn name(self) -> &'static CStr {
        match self {
            Self::Sandbox => c"dsec-agent",
            Self::ForkServer => c"dsec-nursery",
            Self::Guest => c"dsec-guest",
        }
    }

    fn capabilities(self) -> CapabilitySet {
        match self {
            Self::Sandbox | Self::Guest => credentials::AGENT,
            Self::ForkServer => credentials::FORK_SERVER,
        }
    }
}

/// It takes its user, and the mounts that it starts with, from the caller. The fifth of `descriptors` is its end of the
/// channel that the next two functions take. The outcome is as [`Program::start`] gives it.
pub fn start(
    alone: SingleThreaded,
    agent: &Program,
    role: Role,
    cgroup: BorrowedFd,
    descriptors: &[BorrowedFd],
) -> Result<(Pid, Result<()>)> {
    let namespaces = Kinds::NEWUSER | Kinds::NEWNS | Kinds::NEWPID;
    // A launcher's are its engine's children.
    let how = Fork { namespaces, cgroup: Some(cgroup), sibling: !matches!(role, Role::Guest) };
    agent.start(alone, how, role.name(), descriptors, role.capabilities() | SET_UP_CAPABILITIES)
}

/// Maps its ids, and lets it go on.
pub fn release(pid: Pid, channel: &Channel, options: &Options) -> Result<()> {
    ids::map(pid)?;
    let Options { allows_namespaces, shares_network, sysctls } = options;
    let sysctls = sysctls.iter().map(|(name, value)| format!("{name}={value}"));
    let mut texts = sysctls.chain([format!("{allows_namespaces} {shares_network}")]);
    texts.try_for_each(|text| channel.send_text(&text)).step("start a new process")
}

pub fn await_set_up(channel: &Channel) -> Result<()> {
    match channel.receive_text().step("hear from a new process")? {
        answer if answer == READY => Ok(()),
        complaint => Err(Error::new("set up a process", complaint)),
    }
}

/// Runs in init, and tells the launcher how it went.
pub fn set_up(role: Role, launcher: &Channel) -> Result<()> {
    let outcome = receive_options(launcher).and_then(|options| make_namespaces(&options));
    answer(launcher, outcome.and_then(|()| credentials::keep_only(role.capabilities())))
}

/// The same in one that is the real root, and was born in all its namespaces.
pub fn set_up_privileged(launcher: &Channel) -> Result<()> {
    let set_up = || {
        detach_from_host()?;
        rootfs::mount_proc()?;
        Filesystem::pseudo("sysfs")?.mount(INERT)?.attach("sys")?;
        // Nothing else protects it, and its commands undo this.
        fs::write("/proc/self/oom_score_adj", "-1000").step("set the out-of-memory score")?;
        set_up_network()
    };
    answer(launcher, set_up())
}

fn answer(launcher: &Channel, outcome: Result<()>) -> Result<()> {
    let answer = outcome.as_ref().map_or_else(Error::to_string, |()| READY.into());
    launcher.send_text(&answer).step("answer the launcher").and(outcome)
}

fn receive_options(launcher: &Channel) -> Result<Options> {
    let mut sysctls = Vec::new();
    loop {
        let (text, _) = launcher.receive_labelled().step("hear from the launcher")?;
        match text.split_once('=') {
            Some((name, value)) => sysctls.push((name.into(), value.into())),
            None => {
                let (allows_namespaces, shares_network) = (text.starts_with("true"), text.ends_with("true"));
                return Ok(Options { allows_namespaces, shares_network, sysctls });
            }
        }
    }
}

fn make_namespaces(options: &Options) -> Result<()> {
    let network = if options.shares_network { Kinds::empty() } else { Kinds::NEWNET };
    namespace::unshare(network | Kinds::NEWIPC | Kinds::NEWUTS)?;
    detach_from_host()?;
    rootfs::mount_masked_proc()?;
    if options.allows_namespaces {
        set("user/max_user_namespaces", MAX_USER_NAMESPACES)?;
        set("user/max_net_namespaces", MAX_NETWORKS)?;
    } else {
        // A nested user namespace gives back the capabilities that open up much of the kernel.
        set("user/max_user_namespaces", 0)?;
    }
    if !options.shares_network {
        set_up_network()?;
    }
    options.sysctls.iter().for_each(|(name, value)| _ = set(name, value));
    Ok(())
}

fn detach_from_host() -> Result<()> {
    rustix::process::setsid().step("start a session")?;
    rustix::system::sethostname(HOSTNAME.as_bytes()).step("set the host name")
}

fn set_up_network() -> Result<()> {
    net::raise_loopback()?;
    // As under Docker, any user may ping, and listen on any port.
    set("net/ipv4/ping_group_range", format_args!("0 {}", ids::MAX))?;
    set("net/ipv4/ip_unprivileged_port_start", 0)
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
