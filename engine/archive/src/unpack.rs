//! The stream may come from a sandbox, so nothing in it is trusted to stay inside its destination.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use tar::{Entry, EntryType, Header};

use crate::entries::{for_each_entry, refused};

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
    unpack_with(stream, destination, placement, Path::to_owned)
}

/// As [`unpack`], but writes each regular file where `divert` says, given the path that it is meant for.
pub fn unpack_with(
    stream: impl Read,
    destination: &Path,
    placement: Placement,
    divert: impl Fn(&Path) -> PathBuf,
) -> io::Result<()> {
    let mut tree = None;
    for_each_entry(stream, |path, entry| match &mut tree {
        Some(tree) => Tree::add(tree, path, entry, &divert),
        None => tree.insert(Tree::new(path, destination, placement)?).add(path, entry, &divert),
    })?;
    tree.map_or(Ok(()), Tree::finish)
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
        })
    }

    fn add(
        &mut self,
        path: &Path,
        entry: &mut Entry<impl Read>,
        divert: impl Fn(&Path) -> PathBuf,
    ) -> io::Result<()> {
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
                let mut file = replace(&divert(&target))?;
                if io::copy(entry, &mut file)? < entry.size() {
                    return Err(refused(format!("it ends inside {path:?}")));
                }
                set_attributes(&file, entry.header())
            }
            EntryType::Symlink if !is_root => {
                let link = entry.link_name()?.unwrap_or_default();
                // It may be a mount point, and could not be made again.
                if fs::read_link(&target).is_ok_and(|existing| existing.as_os_str() == link.as_os_str()) {
                    return Ok(());
                }
                remove_if_present(&target)?;
                symlink(link, &target)
            }
            other => Err(refused(format!("{path:?} is of type {other:?}"))),
        }
    }

    /// Children first, since a folder's own mode may shut its owner out.
    fn finish(self) -> io::Result<()> {
        self.made.iter().rev().try_for_each(|(path, header)| set_attributes(&File::open(path)?, header))
    }
}

/// A file that is a mount point cannot be removed, and is emptied instead.
pub(crate) fn replace(path: &Path) -> io::Result<File> {
    match remove_if_present(path) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy && !path.is_symlink() => File::create(path),
        removed => removed.and_then(|()| File::create_new(path)),
    }
}

fn set_attributes(file: &File, header: &Header) -> io::Result<()> {
    set_modified(file, header)?;
    file.set_permissions(Permissions::from_mode(header.mode()? & 0o1777))
}

pub(crate) fn set_modified(file: &File, header: &Header) -> io::Result<()> {
    let time = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime()?));
    time.map_or(Ok(()), |time| file.set_modified(time))
}

/// Never removes a folder: a file does not silently replace one.
pub(crate) fn remove_if_present(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
