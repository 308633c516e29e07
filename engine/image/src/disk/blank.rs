//! The lowest layer of a microVM's disk.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::Command;

use super::{Error, Layer};

/// Writes a layer with an empty ext4 of `bytes`. It has project quotas, and no journal, since it never outlives
/// its guest's memory.
pub fn make_blank(path: &Path, bytes: u64) -> Result<(), Error> {
    let raw_path = path.with_extension("raw");
    let raw = File::create_new(&raw_path)?;
    raw.set_len(bytes)?;
    let mut mkfs = Command::new("mkfs.ext4");
    mkfs.args([
        "-qF",
        "-b4096",
        "-I256",
        "-i8192",
        "-m0",
        "-O",
        "quota,project,sparse_super2,^has_journal,^resize_inode",
    ]);
    mkfs.args(["-E", "quotatype=prjquota,lazy_itable_init=1,nodiscard,num_backup_sb=0"]).arg(&raw_path);
    let ran = mkfs.output();
    std::fs::remove_file(raw_path)?;
    let ran =
        ran.map_err(|error| io::Error::other(format!("mkfs.ext4, of the package e2fsprogs: {error}")))?;
    if !ran.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&ran.stderr).trim().to_owned()).into());
    }
    Layer::import(&raw, File::create_new(path)?).map(drop)
}
