//! The file trees of the nursery and of its cells.

use std::os::fd::OwnedFd;
use std::path::Path;

use dsec_linux::mount::{Attributes, Filesystem, INERT, Mount, READ_ONLY};
use dsec_linux::{Context, Result, credentials, masks};

use super::folder;
use crate::user::User;

/// A call that needs more is no short function.
const MAX_TERMINALS: u32 = 16;

/// From here on the caller's files are the user's. Makes read-only all that a cell could reach of the nursery: `/dev`, which they share, and the
/// root, to which a forked interpreter's `/proc/self/exe` leads.
pub fn nursery(user: &User) -> Result<()> {
    credentials::own_new_files_as(user.uid, user.gid);
    folder::create()?;
    ["/", "/dev"].iter().try_for_each(|place| Mount::at(place)?.make_read_only())
}

/// Runs in a cell's init, which has a copy of the nursery's mounts. Ends in the work folder of `root`.
pub fn cell(root: OwnedFd) -> Result<()> {
    let mounts = [
        ("proc", Filesystem::pseudo("proc")?.mount(INERT)?),
        ("sys", Mount::bind_all(Path::new("/sys"))?),
        ("dev", Mount::bind(Path::new("/dev"), Attributes::empty())?),
        ("dev/pts", Filesystem::terminals(5, MAX_TERMINALS)?),
        ("dev/shm", Filesystem::pseudo("tmpfs")?.mount(Attributes::MOUNT_ATTR_NOSUID)?),
    ];
    let root = Mount::from(root);
    root.attach("/")?;
    rustix::process::fchdir(&root).and_then(|()| rustix::process::chroot(".")).step("enter the root")?;
    mounts.iter().try_for_each(|(place, mount)| mount.attach(place))?;
    Mount::bind(Path::new("proc/sys"), READ_ONLY)?.attach("proc/sys")?;
    masks::cover(Path::new("proc"), Path::new("dev/null"), Path::new("dev/dsec"))?;
    folder::create()
}
