//! A sandbox's part of a checkpoint, on the scratch disk.
//!
//! ```text
//! scratch/.checkpoints/<name>/
//!     files/     a read-only snapshot of a container's volume
//!     state/     all else: its agent's remains, its folders in memory, and CRIU's images. Or a microVM's snapshot
//! ```
//!
//! | Module | Runs in | Does |
//! |---|---|---|
//! | [`helper`] | the engine, and a process for each job | Starts the two below, where they may fork and trace |
//! | `dump`, `restore` | that process | Have CRIU save the processes, agent included, or bring them back |
//! | `memory` | that process | Copies `/dev/shm` and other folders in memory |
//! | `hard_links` | the engine, and that process | Keeps the names of a file together through the store |
//! | `ipc_limits` | that process | Gives CRIU files to write a restored IPC namespace's limits to |
//! | `criu`, `images`, `processes` | that process | Speak CRIU's protocol, edit its images, and list what it works on |
//! | `checksums` | the engine | Tell a damaged state |

mod checksums;
mod criu;
mod dump;
mod hard_links;
pub mod helper;
mod images;
mod ipc_limits;
mod memory;
mod processes;
mod restore;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use dsec_linux::{Context, Result, btrfs, unless_absent};
use dsec_sandbox::changes::{self, Selection};
use dsec_sandbox::rootfs::LAYERS;

pub use self::checksums::{seal, verify};
pub use self::criu::{check as check_criu, find as find_criu};
pub use self::hard_links::LIST as HARD_LINKS;
pub use self::images::Image as CriuImage;
pub use dsec_sandbox::parking::SESSIONS;

use crate::{Containers, scratch};

const CHECKPOINTS: &str = ".checkpoints";
const FILES: &str = "files";
const STATE: &str = "state";

/// How long a new engine waits for the dumps that the last one had begun.
const DUMP_TIMEOUT: Duration = Duration::from_secs(120);

/// It is only a name, and removes nothing when it is dropped.
#[derive(Clone, Debug)]
pub struct Folder(PathBuf);

impl Containers {
    pub fn checkpoint(&self, name: &str) -> Folder {
        Folder(self.checkpoints().join(name))
    }

    /// Where the files of a layer that is held are.
    pub fn layer_files(&self, digest: &str) -> PathBuf {
        self.run().join(LAYERS).join(digest)
    }

    /// Blocks that a snapshot shares stay charged to the container, whatever it deletes. So from here on it may write
    /// `limit_bytes` more.
    pub fn save_volume(&self, id: &str, to: &Folder, limit_bytes: u64) -> Result<()> {
        let volume = scratch::open(&self.scratch().join(id))?;
        btrfs::snapshot_subvolume(&volume, scratch::open(&to.0)?, FILES, false)?;
        btrfs::limit_subvolume(&volume, limit_bytes + self.disk_used_bytes(id)?)
    }

    pub fn restore_volume(&self, id: &str, from: &Folder, limit_bytes: u64) -> Result<()> {
        btrfs::snapshot_subvolume(
            scratch::open(&from.0.join(FILES))?,
            scratch::open(&self.scratch())?,
            id,
            true,
        )?;
        let volume = self.scratch().join(id);
        // Overlayfs refuses the work folder of a volatile mount.
        fs::remove_dir_all(volume.join("work/work")).step("clear a writable layer")?;
        btrfs::limit_subvolume(scratch::open(&volume)?, limit_bytes)
    }

    /// CRIU leaves a process that it is killed in the middle of in pieces, so a dump outlives its engine.
    pub fn await_dumps(&self) {
        let Ok(folder) = File::open(self.checkpoints()) else { return };
        let start = Instant::now();
        while folder.try_lock().is_err() && start.elapsed() < DUMP_TIMEOUT {
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn sweep_checkpoints(&self, keep: impl Fn(&str) -> bool) -> Result<()> {
        let names =
            self.checkpoints().read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
        let strays = names.filter_map(|name| name.into_string().ok()).filter(|name| !keep(name));
        strays.map(|name| self.checkpoint(&name).remove()).fold(Ok(()), Result::and)
    }

    /// For volumes that checkpoints have outlived, and on an old kernel for all that are deleted.
    pub fn remove_stale_quota_groups(&self) -> Result<()> {
        btrfs::remove_stale_quota_groups(&scratch::open(&self.scratch())?).step("remove old quota groups")
    }

    fn checkpoints(&self) -> PathBuf {
        self.scratch().join(CHECKPOINTS)
    }
}

impl Folder {
    pub fn create(&self) -> Result<()> {
        fs::create_dir_all(self.state()).step("make a checkpoint's folder")
    }

    pub fn state(&self) -> PathBuf {
        self.0.join(STATE)
    }

    pub fn has_files(&self) -> bool {
        self.0.join(FILES).exists()
    }

    pub fn remove(&self) -> Result<()> {
        if self.has_files() {
            scratch::remove_volume(&self.0, FILES)?;
        }
        unless_absent(fs::remove_dir_all(&self.0)).step("remove a checkpoint")
    }

    /// What the container had changed, as a layer. With an `earlier` checkpoint of the same volume, and the time just
    /// before that was taken, it goes over that one's. `None` if there is nothing.
    pub fn changes(
        &self,
        earlier: Option<(&Self, SystemTime)>,
        max_bytes: u64,
    ) -> io::Result<Option<Box<dyn Read>>> {
        let upper = |folder: &Self| File::open(folder.0.join(FILES).join("upper")).map(Into::into);
        Ok(match earlier {
            Some((earlier, taken)) => {
                changes::since(upper(self)?, upper(earlier)?, taken, max_bytes)?.map(boxed)
            }
            None => changes::of_upper(upper(self)?, max_bytes)?.map(boxed),
        })
    }

    /// Its state as one layer or, `by_file`, as one for each file. The store then keeps those once that others share.
    pub fn state_layers(&self, by_file: bool) -> io::Result<Vec<Box<dyn Read>>> {
        if self.has_files() {
            hard_links::list(&self.0.join(FILES).join("upper"), &self.state())?;
        }
        let (state, names) = (File::open(self.state())?, names_in(&self.state())?);
        let layer = |names: &[String]| {
            let selection = Selection::new(names, "/").map_err(io::Error::other)?;
            Ok(boxed(changes::of_paths(state.try_clone()?.into(), selection, u64::MAX)))
        };
        match by_file {
            true => names.chunks(1).map(layer).collect(),
            false => Ok(changes::of_upper(state.into(), u64::MAX)?.map(boxed).into_iter().collect()),
        }
    }
}

fn boxed(tar: impl Read + 'static) -> Box<dyn Read> {
    Box::new(tar)
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    folder.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}
