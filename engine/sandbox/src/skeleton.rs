//! The top layer of every sandbox.

use std::fmt::Display;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, lchown, symlink};
use std::path::Path;

use dsec_linux::net;

use crate::{ids, rootfs};

/// As a layer, these files cost a create nothing, can be edited inside, and make sure that the mount
/// points are real folders whatever the image has there.
pub fn write(skeleton: &Path) -> std::io::Result<()> {
    ["", "dev", "etc", "proc", "sys"].iter().try_for_each(|folder| create_folder(&skeleton.join(folder)))?;
    // A sandbox that has no link has no route to the name server, so its lookups fail at once.
    let names = name_files(rootfs::HOSTNAME, net::HOST_ADDRESS, net::NAME_SERVER, "");
    // Programs tell by this one that they are in a container.
    let files = names.into_iter().map(|(name, text)| (name, text, 0o644));
    for (name, text, mode) in files.chain([(".dockerenv", String::new(), 0o755)]) {
        fs::write(skeleton.join(name), text).and_then(|()| give_to_root(&skeleton.join(name), mode))?;
    }
    let mount_table = skeleton.join("etc/mtab");
    symlink("/proc/mounts", &mount_table)
        .and_then(|()| lchown(mount_table, Some(ids::root()), Some(ids::root())))
}

pub const NAME_FILES: [&str; 3] = ["etc/hostname", "etc/hosts", "etc/resolv.conf"];

/// The files by which names are looked up, with their paths from the root. `extra_hosts` are whole lines.
pub fn name_files(
    hostname: &str,
    address: impl Display,
    name_server: impl Display,
    extra_hosts: &str,
) -> [(&'static str, String); 3] {
    // Under Docker `::1` is unreachable, so `localhost` leads to a server that listens on 127.0.0.1 alone.
    let hosts = format!(
        "127.0.0.1\tlocalhost\n::1\tip6-localhost ip6-loopback\n{extra_hosts}{address}\t{hostname}\n"
    );
    [
        (NAME_FILES[0], format!("{hostname}\n")),
        (NAME_FILES[1], hosts),
        (NAME_FILES[2], format!("nameserver {name_server}\n")),
    ]
}

pub fn create_folder(path: &Path) -> std::io::Result<()> {
    fs::create_dir(path).and_then(|()| give_to_root(path, 0o755))
}

/// Sandboxes see these, whatever the umask of whoever started the node.
fn give_to_root(path: &Path, mode: u32) -> std::io::Result<()> {
    chown(path, Some(ids::root()), Some(ids::root()))
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
}
