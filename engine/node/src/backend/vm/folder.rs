//! Where VMs' files are.
//!
//! ```text
//! scratch/.machines/
//!     <sandbox id>/design.json     what it can be restored as
//!     <sandbox id>/running/        its monitor's files, which is all that a full VM has
//!     <sandbox id>/paused/         its snapshot. While this exists it is the VM, whatever process is left
//!     fork-<random>/               a snapshot that forks are starting from
//!     stock/templates/<design>/    a booted guest that has mounted nothing
//!     stock/disks/<bytes>          a blank ext4
//! ```

use std::path::{Path, PathBuf};

use dsec_linux::{Context, unless_absent};

use crate::config::Settings;

/// Kills and removes every VM but those in `keep`. The templates go too, since they hold the last build's agent.
pub fn sweep(settings: &Settings, keep: impl Fn(&str) -> bool) -> dsec_linux::Result<()> {
    let remove = |path: PathBuf| match path.file_name().and_then(|name| name.to_str()) {
        Some(name) if !keep(name) => {
            settings.containers.cgroups().kill_sandbox(name).and(remove_folder(&path))
        }
        _ => Ok(()),
    };
    entries(&folder(settings))?.into_iter().map(remove).fold(Ok(()), Result::and)
}

pub fn folder(settings: &Settings) -> PathBuf {
    settings.containers.vms()
}

pub fn entries(folder: &Path) -> dsec_linux::Result<Vec<PathBuf>> {
    let listed = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    unless_absent(listed).step(format_args!("list {folder:?}"))
}

pub fn remove_folder(folder: &Path) -> dsec_linux::Result<()> {
    unless_absent(std::fs::remove_dir_all(folder)).step(format_args!("remove {folder:?}"))
}
