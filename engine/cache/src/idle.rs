//! The cache's directory, and the files in it that no open layer uses.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use dsec_image::Digest;

use crate::file::PINNED;

/// Each version of the format has a folder of its own, named `v` and this.
const VERSION: u32 = 1;

#[derive(Debug)]
pub struct IdleFiles {
    folder: PathBuf,
    files: HashMap<Digest, IdleFile>,
    total_bytes: Arc<AtomicU64>,
}

#[derive(Debug)]
struct IdleFile {
    is_pinned: bool,
    last_used: SystemTime,
    bytes: u64,
}

impl IdleFiles {
    /// Deletes the folders of other versions, since all that they hold is in the store.
    pub fn open(cache: &Path, total_bytes: Arc<AtomicU64>, keeps_pins: bool) -> io::Result<Self> {
        for entry in fs::read_dir(cache)? {
            let entry = entry?;
            let version = entry.file_name().to_str().and_then(|name| name.strip_prefix('v')?.parse().ok());
            if version.is_some_and(|version: u32| version != VERSION) {
                fs::remove_dir_all(entry.path())?;
            }
        }
        let mut idle = Self { folder: cache.join(format!("v{VERSION}")), files: HashMap::new(), total_bytes };
        fs::create_dir_all(&idle.folder)?;
        for entry in fs::read_dir(&idle.folder)? {
            let entry = entry?;
            if let Some(layer) = entry.file_name().to_str().and_then(|name| name.parse().ok()) {
                let mode = entry.metadata()?.mode();
                if mode & PINNED != 0 && !keeps_pins {
                    fs::set_permissions(entry.path(), Permissions::from_mode(mode & !PINNED))?;
                }
                idle.note(layer, &entry.metadata()?)?;
            }
        }
        Ok(idle)
    }

    /// Hands the file, which need not exist, to the caller.
    pub fn take(&mut self, layer: &Digest) -> PathBuf {
        if let Some(file) = self.files.remove(layer) {
            self.total_bytes.fetch_sub(file.bytes, Relaxed);
        }
        self.folder.join(layer.to_string())
    }

    /// The file's time carries the order of use across a restart.
    pub fn put_back(&mut self, layer: Digest) -> io::Result<()> {
        let file = File::open(self.take(&layer))?;
        let _ = file.set_modified(SystemTime::now());
        self.note(layer, &file.metadata()?)
    }

    /// Takes the file that has gone unused for longest. Pinned ones come last: deleting one harms no mount,
    /// but frees nothing while there is one.
    pub fn take_oldest(&mut self) -> Option<PathBuf> {
        let (&oldest, _) = self.files.iter().min_by_key(|(_, file)| (file.is_pinned, file.last_used))?;
        Some(self.take(&oldest))
    }

    fn note(&mut self, layer: Digest, status: &fs::Metadata) -> io::Result<()> {
        let is_pinned = status.mode() & PINNED != 0;
        let file = IdleFile { is_pinned, last_used: status.modified()?, bytes: status.blocks() * 512 };
        self.total_bytes.fetch_add(file.bytes, Relaxed);
        self.files.insert(layer, file);
        Ok(())
    }
}
