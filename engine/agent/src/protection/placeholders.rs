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
use super::way::relative;

const ARRIVAL: &str = ".dsec-file";

#[derive(Debug)]
pub struct Vacancies {
    /// Each folder as it is beneath its cover.
    folders: RefCell<BTreeMap<PathBuf, (File, Protection)>>,
    /// A namespace without the covers, from which the kernel lets covered names be moved.
    elsewhere: Option<MountNamespace>,
}

impl Vacancies {
    /// If any of `places` is vacant, the caller moves to a copy of its mount namespace.
    pub fn new<'a>(mut places: impl Iterator<Item = &'a PathBuf>) -> Result<Self> {
        let leave = || MountNamespace::own().and_then(|old| namespace::unshare(Kinds::NEWNS).map(|()| old));
        let elsewhere = places.any(|place| is_vacant(place)).then(leave).transpose()?;
        Ok(Self { folders: RefCell::default(), elsewhere })
    }

    /// Call it just before `place` is covered.
    pub fn note(&self, place: &Path, protection: Protection) -> Result<()> {
        if is_vacant(place) {
            let folder = File::open(place).step(format_args!("open {place:?}"))?;
            self.folders.borrow_mut().insert(place.to_owned(), (folder, protection));
        }
        Ok(())
    }

    pub fn place_for_file(&self, path: &Path) -> PathBuf {
        let is_free = self.folders.borrow().contains_key(path) && is_vacant(path);
        if is_free { path.join(ARRIVAL) } else { path.to_owned() }
    }

    /// Puts the files that have arrived in the place of their folders.
    pub fn fill(&self, alone: SingleThreaded, view: &Mount, stage: &Stage) -> Result<()> {
        let Some(elsewhere) = &self.elsewhere else { return Ok(()) };
        let mut folders = self.folders.borrow_mut();
        let has_arrived = |folder: &File| statat(folder, ARRIVAL, AtFlags::SYMLINK_NOFOLLOW).is_ok();
        for (place, (folder, protection)) in folders.extract_if(.., |_, (folder, _)| has_arrived(folder)) {
            stage.cover(&folder, Path::new(ARRIVAL), protection)?;
            let exchange = || {
                elsewhere.enter()?;
                exchange(view, relative(&place)).step(format_args!("put a file at {place:?}"))
            };
            namespace::make(alone, Kinds::empty(), |_| Ok(()), exchange)?;
        }
        Ok(())
    }
}

/// Nothing can change places with its own folder, so the file first moves out, to a name that is not taken.
fn exchange(view: &Mount, place: &Path) -> rustix::io::Result<()> {
    let beside = place.with_file_name(format!("{ARRIVAL}-{:x}", RandomState::new().hash_one(place)));
    renameat_with(view, place.join(ARRIVAL), view, &beside, RenameFlags::NOREPLACE)?;
    renameat_with(view, &beside, view, place, RenameFlags::EXCHANGE)?;
    unlinkat(view, &beside, AtFlags::REMOVEDIR)
}

fn is_vacant(place: &Path) -> bool {
    let is_arrival = |entry: fs::DirEntry| entry.file_name() == ARRIVAL;
    fs::read_dir(place).is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_arrival)))
}
