//! The host's user and group ids that sandboxes use.
//!
//! They lie in spans that neither `useradd`'s subordinate ranges nor systemd hand out.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use dsec_linux::mount::{Attributes, Mount};
use dsec_linux::namespace::{self, Kinds};
use dsec_linux::process::SingleThreaded;
use dsec_linux::{Context, Result, machine};
use rustix::process::Pid;

/// The name of the file that [`make_mapping`] makes.
pub const IDS: &str = "ids";

/// Root in every sandbox. All share one range, so that a layer is id-mapped once and not per sandbox.
pub const ROOT: u32 = 0x7000_0000;
const COUNT: u32 = 65_536;
pub const TTY_GROUP: u32 = ROOT + 5;

/// The agents' ids follow the first [`COUNT`]. So each larger id is itself plus this, in the half of all ids that hosts
/// leave alone.
const HIGH: u32 = 1 << 31;
pub const MAX: u32 = HIGH - 2;

/// Agents are outside both ranges, so no process in a sandbox can ever be the same user as its agent.
pub const AGENT_GROUP: u32 = ROOT + COUNT;

/// The agent's user also owns the user namespace. The kernel counts inotify instances, pending signals
/// and the like against that owner, so with one each no sandbox can use up another's.
pub const AGENT_USERS: Range<u32> = ROOT + COUNT..ROOT + 3 * COUNT;

/// Who owns what is made for a sandbox. One that has the whole machine has its ids as they are.
pub fn root() -> u32 {
    if machine::is_claimed() { 0 } else { ROOT }
}

/// What a sandbox calls the host's `id`. Like the kernel, it gives `nobody` for one that is not mapped.
pub fn inside(id: u32) -> u32 {
    const NOBODY: u32 = 65_534;
    if machine::is_claimed() {
        return id;
    }
    let high = id.checked_sub(HIGH).filter(|id| (COUNT..=MAX).contains(id));
    id.checked_sub(ROOT).filter(|id| *id < COUNT).or(high).unwrap_or(NOBODY)
}

/// Gives them to the user namespace of `pid`.
pub fn map(pid: Pid) -> Result<()> {
    namespace::map_ids(pid, &[[0, ROOT, COUNT], [COUNT, HIGH + COUNT, MAX - COUNT + 1]])
}

/// Puts at `path` a user namespace that stands for the range, for layers to be id-mapped with.
pub fn make_mapping(alone: SingleThreaded, path: &Path) -> Result<()> {
    File::create(path).step("create mount points")?;
    let hold = |pid| {
        map(pid)?;
        Mount::bind(Path::new(&format!("/proc/{pid}/ns/user")), Attributes::empty())?.attach(path)
    };
    namespace::make(alone, Kinds::NEWUSER, hold, || Ok(()))
}
