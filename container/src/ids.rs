//! The host's user and group ids that sandboxes use.
//!
//! They lie in a span that neither `useradd`'s subordinate ranges nor systemd hand out.

/// Root in every sandbox. All share one range, so that a layer is id-mapped once and not per sandbox.
pub const ROOT: u32 = 0x7000_0000;
pub const COUNT: u32 = 65_536;
pub const TTY_GROUP: u32 = ROOT + 5;

/// Agents are outside the range, so no process in a sandbox can ever be the same user as its agent.
pub const AGENT_GROUP: u32 = ROOT + COUNT;

/// The agent's user also owns the user namespace. The kernel counts inotify instances, pending signals
/// and the like against that owner, so with one each no sandbox can use up another's.
pub fn agent_user(seat: u32) -> u32 {
    ROOT + COUNT + seat
}

/// What a sandbox calls the host's `id`. Like the kernel, it gives `nobody` for one that is not mapped.
pub fn inside(id: u32) -> u32 {
    const NOBODY: u32 = 65_534;
    id.checked_sub(ROOT).filter(|id| *id < COUNT).unwrap_or(NOBODY)
}
