//! Taking a sandbox's memory away, and giving it back.
//!
//! A sandbox may swap only while memory is being taken from it, so that reaching its limit means the same
//! on every host.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::Pid;

use super::usage::{field, number, read};
use super::{Paths, Tree, set, tree};
use crate::interrupt::Interruptions;
use crate::{Context, Result, prefetch, swap};

/// How often a reclaim looks whether it is still wanted.
const LOOK_PERIOD: Duration = Duration::from_millis(20);

/// A reclaim ends after this long without progress, and as long again for each 512 MiB. The kernel must see
/// every page go unused a few times before it frees the first.
const TIMEOUT: Duration = Duration::from_secs(2);

/// How often in a row the kernel must find nothing to free, for the same reason.
const FRUITLESS_TRIES: u32 = 3;

/// Growth by this much shows that a service wants its pages back.
const REGAINED_BYTES: u64 = 4 << 20;

/// The kernel counts a cgroup's memory in batches of this size, so less is no progress.
const BATCH_BYTES: u64 = 256 << 10;

/// Anonymous memory and cached files alike.
const SWAPPINESS: u32 = 100;

impl Tree {
    /// Drops a sandbox's cached files and swaps out the rest, for as long as that `is_wanted`.
    /// Gives the memory that it held before and after.
    pub fn reclaim(&self, name: &str, is_wanted: impl Fn() -> bool) -> Result<(u64, u64)> {
        let paths = self.sandbox(name);
        let before = paths.memory_bytes()?;
        if before <= BATCH_BYTES || !is_wanted() {
            return Ok((before, before));
        }
        let emptied = paths.allow_swap().and_then(|()| paths.empty(before, is_wanted));
        paths.forbid_swap().and(emptied)?;
        Ok((before, paths.memory_bytes()?))
    }

    /// Undoes what a reclaim leaves if its process is killed.
    pub fn forbid_swap(&self, name: &str) -> Result<()> {
        self.sandbox(name).forbid_swap()
    }

    /// Reads back what a sandbox's processes have in swap, for as long as that `is_wanted`.
    pub fn prefetch(&self, name: &str, is_wanted: impl Fn() -> bool) {
        for pid in processes(&self.sandbox(name).unified).into_iter().take_while(|_| is_wanted()) {
            // A process may end meanwhile, and what is not read now comes back when it is touched.
            let _ = prefetch::swap_in(pid, &is_wanted);
        }
    }
}

impl Paths {
    pub(super) fn forbid_swap(&self) -> Result<()> {
        match &self.legacy {
            Some(legacy) => set(&legacy.memory, "memory.swappiness", 0),
            None => set_if_kernel_swaps(&self.unified, "memory.swap.max", 0),
        }
    }

    fn allow_swap(&self) -> Result<()> {
        let Some(legacy) = &self.legacy else {
            return set_if_kernel_swaps(&self.unified, "memory.swap.max", "max");
        };
        // From now on, what is in swap counts toward the limit too.
        let limit = number(&legacy.memory, "memory.limit_in_bytes")?;
        set_if_kernel_swaps(&legacy.memory, "memory.memsw.limit_in_bytes", limit)?;
        set(&legacy.memory, "memory.swappiness", SWAPPINESS)
    }

    fn empty(&self, mut least: u64, is_wanted: impl Fn() -> bool) -> Result<()> {
        // Only a signal ends the kernel's loop early, and beside a busy service it would never end.
        let _interruptions = Interruptions::every(LOOK_PERIOD)?;
        let timeout = TIMEOUT.saturating_mul(u32::try_from(least >> 29).unwrap_or(0) + 1);
        let (mut progressed, mut fruitless) = (Instant::now(), 0);
        while is_wanted() && progressed.elapsed() < timeout {
            match self.ask_kernel_to_reclaim(least) {
                Err(error) if error.errno() == Some(Errno::INTR) => {}
                // Version 2 fails so when it finds less than was asked for, as it always does.
                Err(error) if error.errno() != Some(Errno::AGAIN) => return Err(error),
                _ => fruitless += 1,
            }
            let held = self.memory_bytes()?;
            if held + BATCH_BYTES <= least {
                (least, progressed, fruitless) = (held, Instant::now(), 0);
            } else if held > least + REGAINED_BYTES {
                break;
            } else if fruitless >= FRUITLESS_TRIES {
                if !self.has_more_to_give()? {
                    break;
                }
                std::thread::sleep(LOOK_PERIOD);
            }
        }
        Ok(())
    }

    fn ask_kernel_to_reclaim(&self, bytes: u64) -> Result<()> {
        match &self.legacy {
            Some(legacy) => set_unless_interrupted(&legacy.memory, "memory.force_empty", 1),
            None => {
                match set_unless_interrupted(
                    &self.unified,
                    "memory.reclaim",
                    format_args!("{bytes} swappiness={SWAPPINESS}"),
                ) {
                    // Before Linux 6.11, it goes by the host's swappiness.
                    Err(error) if error.errno() == Some(Errno::INVAL) => {
                        set_unless_interrupted(&self.unified, "memory.reclaim", bytes)
                    }
                    outcome => outcome,
                }
            }
        }
    }

    /// A page that is on its way to the disk can be freed only once it has arrived.
    fn has_more_to_give(&self) -> Result<bool> {
        let (stat, writeback) = match &self.legacy {
            Some(legacy) => (read(&legacy.memory, "memory.stat")?, "writeback "),
            None => (read(&self.unified, "memory.stat")?, "file_writeback "),
        };
        let anonymous = field(&stat, "active_anon ")? + field(&stat, "inactive_anon ")?;
        Ok(field(&stat, writeback)? > 0 || anonymous.min(swap::free_bytes()) > 4 * BATCH_BYTES)
    }
}

/// `set` would try again.
fn set_unless_interrupted(cgroup: &Path, file: &str, value: impl Display) -> Result<()> {
    let path = cgroup.join(file);
    let written =
        File::options().write(true).open(&path).and_then(|mut file| file.write(value.to_string().as_bytes()));
    written.map(drop).step(format_args!("write {value} to {path:?}"))
}

fn set_if_kernel_swaps(cgroup: &Path, file: &str, value: impl Display) -> Result<()> {
    match set(cgroup, file, value) {
        Err(error) if error.errno() == Some(Errno::NOENT) => Ok(()),
        outcome => outcome,
    }
}

/// Those in a cgroup and beneath it. A command's cgroup may be removed meanwhile.
fn processes(cgroup: &Path) -> Vec<Pid> {
    let listed = read(cgroup, "cgroup.procs").unwrap_or_default();
    let own = listed.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?));
    own.chain(tree::children(cgroup).unwrap_or_default().iter().flat_map(|child| processes(child))).collect()
}
