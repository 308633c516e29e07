//! Unpacks as a Dockerfile's `COPY` does. It follows the links that it finds, so it is only for use inside a
//! sandbox, where they lead nowhere that the caller could not write anyway.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use tar::{Entry, EntryType, Header};

use crate::entries::{for_each_entry, refused};
use crate::unpack::{Placement, remove_if_present, set_modified};

/// As [`unpack`](crate::unpack), but keeps owners, set-id bits and hard links, and merges a folder into the one
/// that a link leads to. Folders that the stream only implies belong to the owner of its first entry.
pub fn install(stream: impl Read, destination: &Path, placement: Placement) -> io::Result<()> {
    let mut tree = None;
    for_each_entry(stream, |path, entry| {
        let tree = match &mut tree {
            Some(tree) => tree,
            None => {
                let inside = placement == Placement::IntoFolder && destination.is_dir();
                let root = if inside {
                    destination.join(path.file_name().unwrap_or_default())
                } else {
                    destination.into()
                };
                tree.insert(Tree {
                    name: path.into(),
                    root,
                    owner: owner(entry.header())?,
                    folders: Vec::new(),
                })
            }
        };
        tree.add(path, entry)
    })?;
    let folders = tree.into_iter().flat_map(|tree| tree.folders);
    folders.rev().try_for_each(|(path, header)| set_attributes(&path, &header))
}

struct Tree {
    /// The first entry's path in the stream, where it goes, and its owner.
    name: PathBuf,
    root: PathBuf,
    owner: (u32, u32),
    /// With the attributes that they get once they are filled.
    folders: Vec<(PathBuf, Header)>,
}

impl Tree {
    fn add(&mut self, path: &Path, entry: &mut Entry<impl Read>) -> io::Result<()> {
        let (target, header) = (self.destination_of(path)?, entry.header().clone());
        target.parent().map_or(Ok(()), |parent| self.make_folders(parent))?;
        if header.entry_type() == EntryType::Directory {
            // The destination keeps its attributes, and so does what a link leads to.
            if !(target.is_dir() && (target == self.root || target.is_symlink())) {
                self.make_folders(&target)?;
                self.folders.push((target, header));
            }
            return Ok(());
        }
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        // GNU tar writes a file that it is given twice as a link to itself.
        if header.entry_type() == EntryType::Link && link == path {
            return Ok(());
        }
        remove_if_present(&target)?;
        match header.entry_type() {
            EntryType::Regular => {
                if io::copy(entry, &mut File::create_new(&target)?)? < entry.size() {
                    return Err(refused(format!("it ends inside {path:?}")));
                }
                set_attributes(&target, &header)
            }
            EntryType::Symlink => symlink(link, &target).and_then(|()| set_owner(&target, owner(&header)?)),
            EntryType::Link => fs::hard_link(self.destination_of(&link)?, &target),
            other => Err(refused(format!("{path:?} is of type {other:?}"))),
        }
    }

    fn destination_of(&self, path: &Path) -> io::Result<PathBuf> {
        match path.strip_prefix(&self.name) {
            Ok(below) if below.components().all(|part| matches!(part, Component::Normal(_))) => {
                Ok(self.root.iter().chain(below).collect())
            }
            _ => Err(refused(format!("{path:?} is outside the folder"))),
        }
    }

    fn make_folders(&self, path: &Path) -> io::Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.is_dir()).collect();
        for folder in missing.into_iter().rev() {
            match fs::read_link(folder) {
                // A link to a folder that is yet to be made. In a loop of links, the cause is not NotFound.
                Ok(target) if folder.metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) => {
                    fs::create_dir_all(folder.with_file_name(target))?;
                }
                _ => fs::create_dir(folder)?,
            }
            std::os::unix::fs::chown(folder, Some(self.owner.0), Some(self.owner.1))?;
            fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        }
        Ok(())
    }
}

/// The owner first, since a change of owner clears set-id bits.
fn set_attributes(path: &Path, header: &Header) -> io::Result<()> {
    set_owner(path, owner(header)?)?;
    set_modified(&File::open(path)?, header)?;
    fs::set_permissions(path, Permissions::from_mode(header.mode()? & 0o7777))
}

fn set_owner(path: &Path, (uid, gid): (u32, u32)) -> io::Result<()> {
    lchown(path, Some(uid), Some(gid))
}

fn owner(header: &Header) -> io::Result<(u32, u32)> {
    let id = |id: u64| u32::try_from(id).map_err(|_| refused(format!("{id} is not an id")));
    Ok((id(header.uid()?)?, id(header.gid()?)?))
}
