//! The mounts that protect paths. What they are made of lies beneath a cover of its own, out of commands' reach.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use dsec_linux::mount::{Attributes, Filesystem, INERT, Mount, READ_ONLY};
use dsec_linux::{Context, Result};
use dsec_proto::message::Protection;
use rustix::fs::{self, AtFlags, FileType, Mode};

use crate::outside;
use crate::owner::with_known_ids;
use crate::resolve::relative;

/// The folders of sessions later go on top.
const PLACE: &str = "/dev/dsec";

/// A second view of the root.
const TREE: &str = "tree";
/// Belongs to the agent, whose id has no number in the sandbox. Root's capabilities do not extend to such a one.
const CLOSED_FOLDER: &str = "folder";
/// A device on a mount that allows none, which nobody can open.
const CLOSED_FILE: &str = "file";
const CURTAIN: &str = "curtain";

#[derive(Debug)]
pub struct Stage(Mount);

impl Stage {
    /// Also keeps each of `routes` that exists from being renamed, replaced or removed.
    ///
    /// The kernel refuses that for a name that is a mount point anywhere in the caller's namespace. So the mounts
    /// go on a hidden view of the tree. On the commands' own, each would be a border that `rename` cannot cross.
    pub fn build(routes: &BTreeSet<PathBuf>) -> Result<Self> {
        let stage = Filesystem::pseudo("tmpfs")?.set("uid", 0)?.set("gid", 0)?.mount(INERT)?;
        let set_up = || {
            for name in [TREE, CLOSED_FOLDER, CURTAIN] {
                fs::mkdirat(&stage, name, Mode::from_raw_mode(0o755))?;
            }
            fs::mknodat(&stage, CLOSED_FILE, FileType::CharacterDevice, Mode::empty(), 0)
        };
        with_known_ids(set_up).step("set up the covers of protected paths")?;
        // If this fails and nothing is there, attaching says so.
        let _ = fs::mkdir(PLACE, Mode::from_raw_mode(0o755));
        stage.attach(PLACE)?;
        Filesystem::pseudo("tmpfs")?.set("mode", "0")?.mount(READ_ONLY)?.attach_at(&stage, CLOSED_FOLDER)?;

        let tree = Mount::bind(Path::new("/"), READ_ONLY)?;
        tree.attach_at(&stage, TREE)?;
        // Inner names first, while the way to them is still free of mounts.
        for name in routes.iter().rev().filter(|name| name.symlink_metadata().is_ok()) {
            Mount::bind_at(&tree, relative(name), READ_ONLY)?.attach_at(&tree, relative(name))?;
        }
        Mount::bind_at(&stage, CURTAIN, READ_ONLY)?.attach(PLACE)?;
        outside::label("stage", &stage);
        Ok(Self(stage))
    }

    pub fn cover(&self, folder: impl AsFd + Copy, path: &Path, protection: Protection) -> Result<()> {
        let cover = if protection == Protection::Unreadable {
            let found = fs::statat(folder, path, AtFlags::empty()).step(format_args!("find {path:?}"))?;
            let is_folder = FileType::from_raw_mode(found.st_mode).is_dir();
            Mount::bind_at(&self.0, if is_folder { CLOSED_FOLDER } else { CLOSED_FILE }, READ_ONLY)?
        } else if path == Path::new("/") {
            // Paths start beneath whatever is mounted on the root.
            return Mount::at("/")?.make_read_only();
        } else {
            Mount::bind_at(folder, path, Attributes::MOUNT_ATTR_RDONLY)?
        };
        cover.attach_at(folder, path)
    }
}
