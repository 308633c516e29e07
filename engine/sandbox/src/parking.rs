//! How an agent is dumped. CRIU cannot save descriptors that lead out of the sandbox, so the agent parks them first.
//!
//! ```text
//! helper:  PARK ─▶                         (CRIU dumps it)   each descriptor, RESUME ─▶
//! agent:           each descriptor, PARKED ─▶ waits here                                takes them back
//! ```
//!
//! A restored agent wakes in that wait. It gets the descriptors that the new sandbox's first agent has parked, and
//! `RESTORED`. That one may be of a later release, so the labels are part of a checkpoint's format.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use dsec_linux::channel::Channel;

pub const PARK: &str = "park";
pub const PARKED: &str = "parked";
/// In place of that, if a file call would not end. Nothing has been parked.
pub const BUSY: &str = "busy";
pub const RESUME: &str = "resume";
pub const RESTORED: &str = "restored";

/// The label of the system call filter's listener.
pub const LISTENER: &str = "listener";

/// That of the agent's own end of the socket that all this goes over, which it keeps.
pub const CHANNEL: &str = "channel";

/// Where the agent mounts the files of sessions.
pub const SESSIONS: &str = "/dev/dsec";

pub type Labelled = Vec<(String, OwnedFd)>;

/// Sends them, closes them, and then says `last`.
pub fn send(channel: &Channel, descriptors: Labelled, last: &str) -> io::Result<()> {
    descriptors.into_iter().try_for_each(|(label, fd)| channel.send_labelled(&label, Some(fd.as_fd())))?;
    channel.send_labelled(last, None)
}

/// Each goes through `keep` as it comes. Also gives the last word.
pub fn receive(
    channel: &Channel,
    keep: impl Fn(OwnedFd) -> io::Result<OwnedFd>,
) -> io::Result<(Labelled, String)> {
    let mut descriptors = Vec::new();
    loop {
        match channel.receive_labelled()? {
            (label, Some(fd)) => descriptors.push((label, keep(fd)?)),
            (last, None) => return Ok((descriptors, last)),
        }
    }
}
