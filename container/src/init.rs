//! A container's first process, from its birth in new namespaces until it becomes the agent.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};

use dsec_linux::process::{Forked, Program};
use dsec_linux::seccomp::Filter;
use dsec_linux::{Context, Result, credentials, net};

use crate::rootfs::{HOSTNAME, Rootfs};

const SETTINGS: [(&str, &str); 2] = [
    // A nested user namespace would give back the capabilities that open up most of the kernel.
    ("/proc/sys/user/max_user_namespaces", "0"),
    // As systemd sets it, so that `ping` needs no privilege.
    ("/proc/sys/net/ipv4/ping_group_range", "0 65535"),
];

/// Returns only if it fails. The agent gets `descriptors` after its standard three.
pub fn become_agent(
    forked: &Forked,
    rootfs: &Rootfs,
    descriptors: &[OwnedFd],
    filter: &Filter,
    agent: &Program,
) -> Result<()> {
    rustix::process::setsid().step("start a session")?;
    rustix::system::sethostname(HOSTNAME.as_bytes()).step("set the host name")?;
    net::raise_loopback()?;
    rootfs.enter()?;
    SETTINGS
        .iter()
        .try_for_each(|(path, value)| fs::write(path, value).step(format_args!("write {path}")))?;

    let null = File::options().read(true).write(true).open("/dev/null").step("open /dev/null")?;
    let descriptors: Vec<_> =
        [null.as_fd(); 3].into_iter().chain(descriptors.iter().map(AsFd::as_fd)).collect();
    filter.install()?;
    credentials::prepare_for_agent()?;
    forked.renumber(&descriptors).step("hand descriptors to the agent")?;
    agent.execute().map(drop)
}
