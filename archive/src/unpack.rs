//! The stream may come from a sandbox, so nothing in it is trusted to stay inside its destination.

use std::cell::Cell;
use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use tar::{Archive, Entry, EntryType, Header};

use crate::{MAX_BYTES, MAX_ENTRIES};

/// Room for an entry's header and its two paths, which `tar` would otherwise read into memory at any length.
const MAX_HEADER_BYTES: u64 = 16 * 1024;

/// Where the top-level entry goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// The destination becomes the copy. A folder is merged into one that is there.
    At,
    /// Inside the destination if that is a folder already, as with `cp`; otherwise as `At`.
    IntoFolder,
}

/// Unpacks what [`pack`](crate::pack) wrote, making the destination's parents if they are missing.
pub fn unpack(stream: impl Read, destination: &Path, placement: Placement) -> io::Result<()> {
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive =
        Archive::new(Metered { stream: BufReader::with_capacity(64 * 1024, stream), allowance: &allowance });
    let mut tree = None;
    for (index, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        let tree = match &mut tree {
            Some(tree) => tree,
            None => tree.insert(Tree::new(&path, destination, placement)?),
        };
        tree.bytes = tree.bytes.saturating_add(entry.size());
        if index >= MAX_ENTRIES || tree.bytes > MAX_BYTES {
            return Err(refused(format!("more than {MAX_ENTRIES} entries or {MAX_BYTES} bytes")));
        }
        allowance.set(entry.size() + MAX_HEADER_BYTES);
        tree.add(&path, &mut entry)?;
        allowance.set(MAX_HEADER_BYTES);
    }
    let tree = tree.ok_or_else(|| refused("it is empty"))?;
    // `tar` stops alike at the end marker's first block and at the end of input. Only the former has a second.
    archive.into_inner().read_exact(&mut [0; 512]).map_err(|_| refused("it was cut short"))?;
    tree.finish()
}

struct Tree {
    /// The top-level entry's name in the stream, and where it goes.
    name: PathBuf,
    root: PathBuf,
    /// Whether the user named `root`, who may well mean a link to a folder.
    root_is_given: bool,
    /// The real folders of the stream. Every entry's parent must be one, so nothing is written through a link.
    folders: HashSet<PathBuf>,
    /// Folders that this stream made, with the modes that they get once they are filled.
    made: Vec<(PathBuf, Header)>,
    bytes: u64,
}

impl Tree {
    fn new(name: &Path, destination: &Path, placement: Placement) -> io::Result<Self> {
        if !matches!(name.components().collect::<Vec<_>>()[..], [Component::Normal(_)]) {
            return Err(refused(format!("its first entry is {name:?}")));
        }
        let inside = placement == Placement::IntoFolder && destination.is_dir();
        let root = if inside { destination.join(name) } else { destination.to_owned() };
        root.parent().map_or(Ok(()), fs::create_dir_all)?;
        Ok(Self {
            name: name.to_owned(),
            root,
            root_is_given: !inside,
            folders: HashSet::new(),
            made: Vec::new(),
            bytes: 0,
        })
    }

    fn add(&mut self, path: &Path, entry: &mut Entry<impl Read>) -> io::Result<()> {
        let is_root = path == self.name;
        let target = match (path.strip_prefix(&self.name), path.parent()) {
            _ if self.folders.contains(path) => return Err(refused(format!("{path:?} comes twice"))),
            _ if is_root => self.root.clone(),
            (Ok(below), Some(parent)) if path.file_name().is_some() && self.folders.contains(parent) => {
                self.root.join(below)
            }
            _ => return Err(refused(format!("{path:?} is outside the folder"))),
        };

        match entry.header().entry_type() {
            EntryType::Directory => {
                let existing =
                    if is_root && self.root_is_given { target.metadata() } else { target.symlink_metadata() };
                if !existing.is_ok_and(|existing| existing.is_dir()) {
                    remove_if_present(&target)?;
                    fs::create_dir(&target)?;
                    self.made.push((target, entry.header().clone()));
                }
                self.folders.insert(path.to_owned());
                Ok(())
            }
            EntryType::Regular => {
                remove_if_present(&target)?;
                let mut file = File::create_new(&target)?;
                if io::copy(entry, &mut file)? < entry.size() {
                    return Err(refused(format!("it ends inside {path:?}")));
                }
                set_attributes(&file, entry.header())
            }
            EntryType::Symlink if !is_root => {
                remove_if_present(&target)?;
                symlink(entry.link_name()?.unwrap_or_default(), &target)
            }
            other => Err(refused(format!("{path:?} is of type {other:?}"))),
        }
    }

    /// Children first, since a folder's own mode may shut its owner out.
    fn finish(self) -> io::Result<()> {
        self.made.iter().rev().try_for_each(|(path, header)| set_attributes(&File::open(path)?, header))
    }
}

fn set_attributes(file: &File, header: &Header) -> io::Result<()> {
    if let Some(time) = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime()?)) {
        file.set_modified(time)?;
    }
    file.set_permissions(Permissions::from_mode(header.mode()? & 0o1777))
}

/// Never removes a folder: a file does not silently replace one.
fn remove_if_present(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn refused(reason: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("the archive was refused: {reason}"))
}

struct Metered<'a, R> {
    stream: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance
            .set(left.ok_or_else(|| refused(format!("a header is over {MAX_HEADER_BYTES} bytes")))?);
        Ok(length)
    }
}
