//! Unpacks as a Dockerfile's `COPY` does. It follows the links that it finds, so it is only for use inside a
//! sandbox, where they lead nowhere that the caller could not write anyway.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};
use tar::{Entry, EntryType, Header};

use crate::Extras;
use crate::entries::{for_each_entry, refused};
use crate::unpack::{Placement, remove_if_present, replace};

/// As [`unpack`](crate::unpack), but keeps owners, set-id bits, hard links, pipes and [`Extras`], and
/// merges a folder into the one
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
                    owns_all: false,
                    folders: Vec::new(),
                })
            }
        };
        tree.add(path, entry)
    })?;
    tree.map_or(Ok(()), Tree::finish)
}

/// Unpacks any tar into `folder` in the same way, as `tar -x` does. With an `owner`, all of it is that one's.
pub fn extract(stream: impl Read, folder: &Path, owner: Option<(u32, u32)>) -> io::Result<()> {
    fs::read_dir(folder)?;
    let (name, root, owns_all) = (PathBuf::new(), folder.into(), owner.is_some());
    let mut tree = Tree { name, root, owner: owner.unwrap_or_default(), owns_all, folders: Vec::new() };
    for_each_entry(stream, |path, entry| match entry.header().entry_type() {
        EntryType::XGlobalHeader => Ok(()),
        _ => tree.add(path, entry),
    })?;
    tree.finish()
}

struct Tree {
    /// The first entry's path in the stream, where it goes, and its owner.
    name: PathBuf,
    root: PathBuf,
    owner: (u32, u32),
    owns_all: bool,
    /// With the attributes that they get once they are filled.
    folders: Vec<(PathBuf, Header, Extras)>,
}

impl Tree {
    fn add(&mut self, path: &Path, entry: &mut Entry<impl Read>) -> io::Result<()> {
        let (target, mut header) = (self.destination_of(path)?, entry.header().clone());
        if self.owns_all {
            header.set_uid(self.owner.0.into());
            header.set_gid(self.owner.1.into());
        }
        let extras = Extras::of_entry(entry)?;
        target.parent().map_or(Ok(()), |parent| self.make_folders(parent))?;
        if header.entry_type() == EntryType::Directory {
            // The destination keeps its attributes, and so does what a link leads to.
            if !(target.is_dir() && (target == self.root || target.is_symlink())) {
                self.make_folders(&target)?;
                self.folders.push((target, header, extras));
            }
            return Ok(());
        }
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        // GNU tar writes a file that it is given twice as a link to itself.
        if header.entry_type() == EntryType::Link && link == path {
            return Ok(());
        }
        if header.entry_type() != EntryType::Regular {
            remove_if_present(&target)?;
        }
        match header.entry_type() {
            EntryType::Regular => {
                if io::copy(entry, &mut replace(&target)?)? < entry.size() {
                    return Err(refused(format!("it ends inside {path:?}")));
                }
            }
            EntryType::Symlink => symlink(link, &target)?,
            #[cfg(target_os = "linux")]
            EntryType::Fifo => rustix::fs::mkfifoat(CWD, &target, rustix::fs::Mode::empty())?,
            EntryType::Link => return fs::hard_link(self.destination_of(&link)?, &target),
            other => return Err(refused(format!("{path:?} is of type {other:?}"))),
        }
        set_attributes(&target, &header, &extras)
    }

    fn finish(self) -> io::Result<()> {
        self.folders.iter().rev().try_for_each(|(path, header, extras)| set_attributes(path, header, extras))
    }

    fn destination_of(&self, path: &Path) -> io::Result<PathBuf> {
        let is_start = |part: &Component| matches!(part, Component::RootDir | Component::CurDir);
        let plain = |path: &Path| path.components().skip_while(is_start).collect::<PathBuf>();
        match plain(path).strip_prefix(plain(&self.name)) {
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

/// The owner first, since a change of owner clears set-id bits and capabilities. The mode last, since an ACL changes it.
fn set_attributes(path: &Path, header: &Header, extras: &Extras) -> io::Result<()> {
    let (uid, gid) = owner(header)?;
    lchown(path, Some(uid), Some(gid))?;
    extras.set_xattrs(path)?;
    let time = Timespec { tv_sec: header.mtime()?.cast_signed(), tv_nsec: extras.modified_ns.into() };
    let times = Timestamps { last_access: time, last_modification: time };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?;
    if header.entry_type() == EntryType::Symlink {
        return Ok(());
    }
    fs::set_permissions(path, Permissions::from_mode(header.mode()? & 0o7777))
}

fn owner(header: &Header) -> io::Result<(u32, u32)> {
    let id = |id: u64| u32::try_from(id).map_err(|_| refused(format!("{id} is not an id")));
    Ok((id(header.uid()?)?, id(header.gid()?)?))
}
