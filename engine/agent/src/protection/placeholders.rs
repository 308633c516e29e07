//! Protected folders that are empty, as is one that stands in for a path that the image lacks.
//!
//! The trainer may have meant a file. That is written inside the folder, gets its cover there, and then changes
//! places with the folder. Mounts go along with what they cover, so at no moment can a command get at either.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use dsec_linux::mount::Mount;
use dsec_linux::namespace::{self, Kinds, MountNamespace};
use dsec_linux::process::SingleThreaded;
use dsec_linux::{Context, Result};
use dsec_proto::message::Protection;
use rustix::fs::{AtFlags, RenameFlags, renameat_with, statat, unlinkat};

use super::stage::Stage;
use crate::outside;
use crate::resolve::relative;

const STAGED_FILE: &str = ".dsec-file";

#[derive(Debug)]
pub struct Placeholders {
    /// Each folder as it is beneath its cover.
    folders: RefCell<BTreeMap<PathBuf, (File, Protection)>>,
    /// A namespace without the covers, from which the kernel lets covered names be moved.
    elsewhere: Option<MountNamespace>,
}

impl Placeholders {
    /// If any of `targets` is an empty folder, the caller moves to a copy of its mount namespace.
    pub fn new<'a>(mut targets: impl Iterator<Item = &'a PathBuf>) -> Result<Self> {
        let leave = || MountNamespace::own().and_then(|old| namespace::unshare(Kinds::NEWNS).map(|()| old));
        let elsewhere = targets.any(|target| is_empty_folder(target)).then(leave).transpose()?;
        elsewhere.iter().for_each(|namespace| outside::label("elsewhere", namespace));
        Ok(Self { folders: RefCell::default(), elsewhere })
    }

    /// Call it just before `target` is covered.
    pub fn note(&self, target: &Path, protection: Protection) -> Result<()> {
        if is_empty_folder(target) {
            let folder = File::open(target).step(format_args!("open {target:?}"))?;
            outside::label(label(target), &folder);
            self.folders.borrow_mut().insert(target.to_owned(), (folder, protection));
        }
        Ok(())
    }

    pub fn staging_path(&self, path: &Path) -> PathBuf {
        let is_free = self.folders.borrow().contains_key(path) && is_empty_folder(path);
        if is_free { path.join(STAGED_FILE) } else { path.to_owned() }
    }

    /// Puts the files that have arrived in the place of their folders.
    pub fn fill(&self, alone: SingleThreaded, view: &Mount, stage: &Stage) -> Result<()> {
        let Some(elsewhere) = &self.elsewhere else { return Ok(()) };
        let mut folders = self.folders.borrow_mut();
        let has_arrived = |folder: &File| statat(folder, STAGED_FILE, AtFlags::SYMLINK_NOFOLLOW).is_ok();
        for (target, (folder, protection)) in folders.extract_if(.., |_, (folder, _)| has_arrived(folder)) {
            outside::forget(&label(&target));
            stage.cover(&folder, Path::new(STAGED_FILE), protection)?;
            let exchange = || {
                elsewhere.enter()?;
                exchange(view, relative(&target)).step(format_args!("put a file at {target:?}"))
            };
            namespace::make(alone, Kinds::empty(), |_| Ok(()), exchange)?;
        }
        Ok(())
    }
}

/// Nothing can change places with its own folder, so the file first moves out, to a name that is not taken.
fn exchange(view: &Mount, target: &Path) -> rustix::io::Result<()> {
    let beside = target.with_file_name(format!("{STAGED_FILE}-{:x}", RandomState::new().hash_one(target)));
    renameat_with(view, target.join(STAGED_FILE), view, &beside, RenameFlags::NOREPLACE)?;
    renameat_with(view, &beside, view, target, RenameFlags::EXCHANGE)?;
    unlinkat(view, &beside, AtFlags::REMOVEDIR)
}

fn label(target: &Path) -> String {
    format!("placeholder {}", target.display())
}

fn is_empty_folder(target: &Path) -> bool {
    let is_arrival = |entry: fs::DirEntry| entry.file_name() == STAGED_FILE;
    fs::read_dir(target).is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_arrival)))
}
