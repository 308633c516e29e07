//! Hiding what `/proc` tells of the kernel and of others who use it.

use std::path::Path;

use crate::Result;
use crate::mount::Mount;

/// Any user could read these. Others, such as `kcore` and `kpagecgroup`, only the host's root can open.
const MASKED: &[&str] =
    &["acpi", "asound", "cmdline", "fs", "interrupts", "kallsyms", "keys", "latency_stats", "scsi"];

/// Covers those that are in `proc`. What covers them must be empty, and on a read-only mount.
pub fn cover(proc: &Path, file: &Path, folder: &Path) -> Result<()> {
    MASKED.iter().map(|name| proc.join(name)).filter(|path| path != file).try_for_each(|path| {
        match path.metadata() {
            Ok(found) => Mount::bind_all(if found.is_dir() { folder } else { file })?.attach(path),
            Err(_) => Ok(()),
        }
    })
}
