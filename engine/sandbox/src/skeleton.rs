//! The top layer of every sandbox.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use crate::{ids, rootfs};

/// As a layer, these files cost a create nothing, can be edited inside, and make sure that the mount
/// points are real folders whatever the image has there.
pub fn write(skeleton: &Path) -> std::io::Result<()> {
    let (host, address) = (rootfs::HOSTNAME, dsec_linux::net::HOST_ADDRESS);
    let hosts =
        format!("127.0.0.1\tlocalhost\n{address}\t{host}\n::1\tlocalhost ip6-localhost ip6-loopback\n");
    // A sandbox that has no link has no route to it, so its lookups fail at once.
    let resolver = format!("nameserver {}\n", dsec_linux::net::NAME_SERVER);
    let files = [("etc/hostname", format!("{host}\n")), ("etc/hosts", hosts), ("etc/resolv.conf", resolver)];
    ["", "dev", "etc", "proc", "sys"].iter().try_for_each(|folder| create_folder(&skeleton.join(folder)))?;
    files.iter().try_for_each(|(name, text)| {
        fs::write(skeleton.join(name), text).and_then(|()| give_to_root(&skeleton.join(name), 0o644))
    })
}

pub fn create_folder(path: &Path) -> std::io::Result<()> {
    fs::create_dir(path).and_then(|()| give_to_root(path, 0o755))
}

/// Sandboxes see these, whatever the umask of whoever started the node.
fn give_to_root(path: &Path, mode: u32) -> std::io::Result<()> {
    chown(path, Some(ids::ROOT), Some(ids::ROOT))
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
}
