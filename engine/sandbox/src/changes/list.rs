//! The paths at which a sandbox's files differ from its image's, for people to read.
//!
//! The tree is untrusted, and may change meanwhile. No link is followed, and only folders are opened. It is read level
//! by level, so what a limit cuts off is the inside of a `node_modules`, and not the file that was edited beside it.

use std::cell::OnceCell;
use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use dsec_proto::limits::{MAX_CHANGED_FILES, MAX_CHANGED_PATH_BYTES};
use dsec_proto::message::{ChangedFile, ChangedFiles, Difference};
use rustix::fs::{AtFlags, Dir, FileType, OFlags, Stat};
use rustix::io::Errno;

use super::walk::open;
use super::xattrs::{self, OPAQUE, REDIRECT};
use crate::rootfs;

/// A larger folder is left out whole, or it would use up the list.
const MAX_NAMES_IN_FOLDER: usize = MAX_CHANGED_FILES / 2;
/// Of all folders, those that are left out included.
const MAX_NAMES_READ: usize = 10 * MAX_CHANGED_FILES;

/// A folder that is yet to be read. Paths have no leading slash, and end in one unless they are the root's.
struct Folder {
    path: Vec<u8>,
    /// The folder of the image that shows through it. That is another one if it has been renamed.
    shows: Option<Vec<u8>>,
    /// Whether the image has a folder at `path`.
    was_there: bool,
    /// Its own place in the list, unless it is as it was.
    listed_at: Option<usize>,
}

struct Listing<F> {
    upper: OwnedFd,
    image: OnceCell<OwnedFd>,
    open_image: F,
    list: ChangedFiles,
    path_bytes: usize,
    names_read: usize,
    pending: VecDeque<Folder>,
}

/// `open_image` gives the root of the merged layers beneath `upper`. It is not called if nothing has changed.
pub fn list(upper: OwnedFd, open_image: impl Fn() -> io::Result<OwnedFd>) -> io::Result<ChangedFiles> {
    let root = Folder { path: Vec::new(), shows: Some(Vec::new()), was_there: true, listed_at: None };
    let (image, list, path_bytes, names_read) = Default::default();
    let mut listing =
        Listing { upper, image, open_image, list, path_bytes, names_read, pending: [root].into() };
    while let Some(folder) = listing.pending.pop_front() {
        if !listing.read(&folder)? {
            listing.note_abridged(&folder);
        }
    }
    listing.list.files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    Ok(listing.list)
}

impl<F: Fn() -> io::Result<OwnedFd>> Listing<F> {
    /// Gives whether it has listed all that is in it.
    fn read(&mut self, folder: &Folder) -> io::Result<bool> {
        if self.is_full() || folder.path.len() >= libc::PATH_MAX as usize - 2 {
            return Ok(false);
        }
        let (upper, mut names) = (open_folder(self.upper.as_fd(), &folder.path)?, BTreeSet::new());
        let mut is_whole = self.read_names(upper.as_ref(), &mut names)?;
        names.retain(|name| !rootfs::is_provided(&[&folder.path[..], name].concat()));
        let is_in_place = folder.shows.as_ref() == Some(&folder.path);
        if is_in_place && names.is_empty() {
            return Ok(is_whole);
        }
        let before = self.in_image(folder.was_there.then_some(&folder.path))?;
        let shown = self.in_image(folder.shows.as_ref())?;
        if !is_in_place {
            is_whole &= self.read_names(before.as_ref(), &mut names)?;
            is_whole &= self.read_names(shown.as_ref(), &mut names)?;
        }
        if !is_whole {
            return Ok(false);
        }
        for name in names {
            if self.is_full() {
                return Ok(false);
            }
            self.compare(folder, &name, [&upper, &before, &shown].map(Option::as_ref))?;
        }
        Ok(true)
    }

    fn compare(&mut self, folder: &Folder, name: &[u8], trees: [Option<&OwnedFd>; 3]) -> io::Result<()> {
        let ([upper, before, shown], path) = (trees, [&folder.path, name].concat());
        let (own, then) = (look(upper, name)?, look(before, name)?);
        let now = match own {
            Some(own) => Some(own).filter(|it| kind(it) != FileType::CharacterDevice || it.st_rdev != 0),
            None => look(shown, name)?,
        };
        let Some(now) = now else {
            then.into_iter().for_each(|then| _ = self.push(&path, Difference::Deleted, &then));
            return Ok(());
        };
        let attributes = |it: &Stat| (it.st_mode, it.st_uid, it.st_gid);
        let listed_at = match then {
            Some(then) if kind(&now).is_dir() && attributes(&now) == attributes(&then) => None,
            Some(_) => Some(self.push(&path, Difference::Modified, &now)),
            None => Some(self.push(&path, Difference::Added, &now)),
        };
        if kind(&now).is_dir() {
            let notation = match own.and(upper).map(|upper| xattrs::read(upper.as_fd(), name)) {
                Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => None,
                read => read.transpose()?,
            };
            let (notation, beside) =
                (notation.unwrap_or_default(), folder.shows.as_deref().filter(|_| shown.is_some()));
            let shows = match notation.get(REDIRECT).map_or(name, Vec::as_slice) {
                _ if notation.get(OPAQUE).is_some_and(|value| value == b"y") => None,
                [b'/', from_root @ ..] => Some([from_root, b"/"].concat()),
                sibling => beside.map(|parent| [parent, sibling, b"/"].concat()),
            };
            let (path, was_there) = ([&path[..], b"/"].concat(), then.is_some_and(|it| kind(&it).is_dir()));
            self.pending.push_back(Folder { path, shows, was_there, listed_at });
        }
        Ok(())
    }

    fn push(&mut self, path: &[u8], difference: Difference, status: &Stat) -> usize {
        let size_bytes = if kind(status).is_file() { status.st_size.cast_unsigned() } else { 0 };
        let path = [b"/", path].concat();
        self.path_bytes += path.len();
        self.list.files.push(ChangedFile {
            path,
            difference,
            mode: status.st_mode,
            size_bytes,
            is_abridged: false,
        });
        self.list.files.len() - 1
    }

    fn note_abridged(&mut self, folder: &Folder) {
        self.list.is_abridged = true;
        if let Some(place) = folder.listed_at {
            self.list.files[place].is_abridged = true;
        } else if !self.is_full() {
            let path = [b"/", folder.path.strip_suffix(b"/").unwrap_or_default()].concat();
            let (difference, mode) = (Difference::Modified, FileType::Directory.as_raw_mode());
            self.path_bytes += path.len();
            self.list.files.push(ChangedFile { path, difference, mode, size_bytes: 0, is_abridged: true });
        }
    }

    fn is_full(&self) -> bool {
        self.list.files.len() >= MAX_CHANGED_FILES
            || self.path_bytes + 2 * libc::PATH_MAX as usize > MAX_CHANGED_PATH_BYTES
            || self.names_read > MAX_NAMES_READ
    }

    /// Gives whether it has read them all.
    fn read_names(&mut self, folder: Option<&OwnedFd>, names: &mut BTreeSet<Vec<u8>>) -> io::Result<bool> {
        for entry in folder.map(Dir::read_from).transpose()?.into_iter().flatten() {
            let name = entry?.file_name().to_bytes().to_vec();
            self.names_read += 1;
            if name != b"." && name != b".." && names.insert(name) && names.len() > MAX_NAMES_IN_FOLDER {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn in_image(&self, path: Option<&Vec<u8>>) -> io::Result<Option<OwnedFd>> {
        let Some(path) = path else { return Ok(None) };
        let image = match self.image.get() {
            Some(image) => image,
            None => {
                let opened = (self.open_image)()?;
                self.image.get_or_init(|| opened)
            }
        };
        open_folder(image.as_fd(), path)
    }
}

fn open_folder(root: BorrowedFd, path: &[u8]) -> io::Result<Option<OwnedFd>> {
    match open(root, &[b"./", path].concat(), OFlags::DIRECTORY) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}

fn look(folder: Option<&OwnedFd>, name: &[u8]) -> io::Result<Option<Stat>> {
    match folder.map(|folder| rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)) {
        Some(Err(Errno::NOENT)) => Ok(None),
        found => Ok(found.transpose()?),
    }
}

fn kind(status: &Stat) -> FileType {
    FileType::from_raw_mode(status.st_mode)
}
