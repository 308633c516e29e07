//! A layer that goes over an image's, with a link at each path where the spec wants one of the driver's files.
//!
//! Mounts there would need mount points in the writable layer, and every pack of the sandbox would have those.

use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{PermissionsExt, chown, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use dsec_linux::mount::{Attributes, Filesystem};
use dsec_linux::{Context, Result};
use dsec_sandbox::rootfs::{self, LAYERS};
use dsec_sandbox::{ids, skeleton};
use rustix::fs::{AtFlags, FileType};
use rustix::io::Errno;

use super::{Driver, relative};
use crate::Containers;

const PREFIX: &str = "gpu-";

/// As the kernel allows.
const MAX_HOPS: usize = 40;

/// An overlay that has been mounted keeps it, after this is dropped.
#[derive(Debug)]
pub struct LinkLayer {
    containers: Containers,
    /// It goes where a layer's digest would.
    pub name: String,
}

impl LinkLayer {
    /// For the image of `layers`, and the one container or pool that is called `owner`. It may wait for the store.
    pub fn new(containers: &Containers, owner: &str, layers: &[String], driver: &Driver) -> Result<Self> {
        let image = rootfs::mount_view(&containers.run(), layers, None).step("look into the image")?;
        let layer = Self { containers: containers.clone(), name: format!("{PREFIX}{owner}") };
        let root = containers.run().join(LAYERS).join(&layer.name);
        fs::create_dir(&root).step("create a layer's mount point")?;
        Filesystem::pseudo("tmpfs")?
            .set("mode", "0755")?
            .mount(Attributes::MOUNT_ATTR_NODEV)?
            .attach(&root)?;
        for (path, target) in &driver.links {
            link(&image, &root, path, target)
                .step(format_args!("put the GPU driver's {path:?} in the image"))?;
        }
        Ok(layer)
    }
}

impl Drop for LinkLayer {
    fn drop(&mut self) {
        let _ = self.containers.unmount_layer(&self.name);
    }
}

/// Removes those of an earlier engine.
pub(crate) fn sweep(containers: &Containers) -> Result<()> {
    let entries = fs::read_dir(containers.run().join(LAYERS)).step("list the layers")?.flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    names.filter(|name| name.starts_with(PREFIX)).try_for_each(|name| containers.unmount_layer(&name))
}

fn link(image: &OwnedFd, root: &Path, path: &Path, target: &Path) -> std::io::Result<()> {
    let folder = real_path(image, path.parent().unwrap_or(path))?;
    let mut below = PathBuf::new();
    for name in &folder {
        below.push(name);
        match root.join(&below).symlink_metadata() {
            Ok(found) if found.is_dir() => {}
            // It is in a folder of the host's, and must not be followed from here.
            Ok(_) => return Ok(()),
            Err(_) => copy_folder(image, &below, &root.join(&below))?,
        }
    }
    let place = root.join(folder).join(path.file_name().unwrap_or_default());
    match symlink(target, &place) {
        // Two of the host's folders are one in this image.
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| lchown(place, Some(ids::ROOT), Some(ids::ROOT))),
    }
}

/// The topmost layer that has a folder decides its owner and its mode.
fn copy_folder(image: &OwnedFd, path: &Path, to: &Path) -> std::io::Result<()> {
    skeleton::create_folder(to)?;
    match rustix::fs::statat(image, path, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(found) if FileType::from_raw_mode(found.st_mode) == FileType::Directory => {
            chown(to, Some(found.st_uid), Some(found.st_gid))?;
            fs::set_permissions(to, Permissions::from_mode(found.st_mode))
        }
        Ok(_) | Err(Errno::NOENT | Errno::NOTDIR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// Where `path` leads in the image, with no link in it. A folder `lib` would hide the image's link to `usr/lib`.
fn real_path(image: &OwnedFd, path: &Path) -> std::io::Result<PathBuf> {
    let (mut real, mut rest) = (PathBuf::new(), relative(path).to_owned());
    'follow: for _ in 0..=MAX_HOPS {
        let mut parts = rest.components();
        while let Some(part) = parts.next() {
            match part {
                Component::RootDir => real.clear(),
                Component::ParentDir => _ = real.pop(),
                Component::Normal(name) => match rustix::fs::readlinkat(image, real.join(name), Vec::new()) {
                    Ok(target) => {
                        rest = Path::new(&std::ffi::OsString::from_vec(target.into_bytes())).join(parts);
                        continue 'follow;
                    }
                    Err(Errno::INVAL | Errno::NOENT | Errno::NOTDIR) => real.push(name),
                    Err(errno) => return Err(errno.into()),
                },
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        return Ok(real);
    }
    Err(Errno::LOOP.into())
}
