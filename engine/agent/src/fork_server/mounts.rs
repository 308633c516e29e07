//! The file trees of the fork server and of its call containers.

use std::os::fd::OwnedFd;
use std::path::Path;

use dsec_linux::mount::{Attributes, Filesystem, INERT, Mount, READ_ONLY};
use dsec_linux::{Result, credentials, masks};
use dsec_sandbox::rootfs::GPU_DRIVER;

use super::folder;
use crate::user::User;

/// A call that needs more is no short function.
const MAX_TERMINALS: u32 = 16;

/// Makes read-only all that a call container could reach of the fork server: `/dev`, which they share, and the
/// root, to which a forked interpreter's `/proc/self/exe` leads. From here on the caller's files are the user's.
pub fn set_up_server(user: &User) -> Result<()> {
    credentials::own_new_files_as(user.uid, user.gid);
    folder::create()?;
    ["/", "/dev"].iter().try_for_each(|path| Mount::at(path)?.make_read_only())
}

/// Runs in a call's init, which has a copy of the fork server's mounts. Ends in the work folder of `root`.
///
/// A call that is to have GPUs has a `dev` of its own.
pub fn set_up_call(root: OwnedFd, dev: Option<OwnedFd>) -> Result<()> {
    let gpu_driver = dev.as_ref().map(|_| Mount::bind_all(Path::new(GPU_DRIVER))).transpose()?;
    let dev =
        dev.map_or_else(|| Mount::bind(Path::new("/dev"), Attributes::empty()), |dev| Ok(dev.into()))?;
    let mounts = [
        ("proc", Filesystem::pseudo("proc")?.mount(INERT)?),
        ("sys", Mount::bind_all(Path::new("/sys"))?),
        ("dev", dev),
        ("dev/pts", Filesystem::terminals(5, MAX_TERMINALS)?),
        ("dev/shm", Filesystem::pseudo("tmpfs")?.mount(Attributes::MOUNT_ATTR_NOSUID)?),
    ];
    let root = Mount::from(root);
    root.attach("/")?;
    dsec_linux::mount::enter_root(&root)?;
    mounts.iter().try_for_each(|(path, mount)| mount.attach(path))?;
    gpu_driver.map_or(Ok(()), |driver| driver.attach(GPU_DRIVER))?;
    Mount::bind(Path::new("proc/sys"), READ_ONLY)?.attach("proc/sys")?;
    masks::cover(Path::new("proc"), Path::new("dev/null"), Path::new("dev/dsec"))?;
    folder::create()
}
