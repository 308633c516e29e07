//! The agent's start in a container. It is already running while the launcher builds the root.

use std::os::fd::OwnedFd;

use dsec_linux::cgroup::Delegate;
use dsec_linux::channel::Channel;
use dsec_linux::{Context, Error, Result};

use crate::session;

/// Waits for the launcher, and enters the root. Gives the container's `/dev/null`, and its cgroups as
/// commands and as sessions use them.
pub fn take_over(launcher: OwnedFd) -> Result<(OwnedFd, Delegate, session::Cgroups)> {
    let mut descriptors =
        Channel::from(launcher).receive_descriptors().step("hear from the launcher")?.into_iter();
    let (root, null) = descriptors
        .next()
        .zip(descriptors.next())
        .ok_or_else(|| Error::new("enter the root", "none was sent"))?;
    rustix::process::fchdir(root).and_then(|()| rustix::process::chroot(".")).step("enter the root")?;
    let copies = descriptors.as_slice().iter().map(OwnedFd::try_clone).collect::<Result<_, _>>();
    let for_sessions = session::Cgroups::new(copies.step("copy the cgroups' descriptors")?);
    Ok((null, Delegate::from_descriptors(descriptors)?, for_sessions))
}
