//! The agent's start in a container. It is already running while the launcher builds the root.

use std::os::fd::OwnedFd;

use dsec_linux::cgroup::Delegate;
use dsec_linux::channel::Channel;
use dsec_linux::{Context, Error, Result};

use crate::session_cgroups::SessionCgroups;

/// Waits for the launcher, and enters the root. Gives the container's `/dev/null` and its cgroups.
pub fn take_over(launcher: OwnedFd) -> Result<(OwnedFd, Delegate)> {
    let (null, cgroups) = enter(&launcher.into())?;
    Ok((null, Delegate::from_descriptors(cgroups.into_iter())?))
}

/// `/dev/null`, the cgroups, and those as sessions use them.
pub type Parts = (OwnedFd, &'static Delegate, SessionCgroups);

pub fn take_over_with_sessions(launcher: &Channel) -> Result<Parts> {
    enter(launcher).and_then(|(null, cgroups)| with_sessions(null, cgroups))
}

pub fn with_sessions(null: OwnedFd, cgroups: Vec<OwnedFd>) -> Result<Parts> {
    let delegate = Box::leak(Box::new(Delegate::from_descriptors(cgroups.into_iter())?));
    Ok((null, delegate, SessionCgroups::new(delegate)))
}

fn enter(launcher: &Channel) -> Result<(OwnedFd, Vec<OwnedFd>)> {
    let mut descriptors = launcher.receive_descriptors().step("hear from the launcher")?.into_iter();
    let (root, null) = descriptors
        .next()
        .zip(descriptors.next())
        .ok_or_else(|| Error::new("enter the root", "none was sent"))?;
    dsec_linux::mount::enter_root(root)?;
    Ok((null, descriptors.collect()))
}
