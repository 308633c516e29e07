//! A folder as a root tar.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use dsec_archive::pax::{push_mtime, push_record, push_xattr};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, StatxAttributes, StatxFlags};
use tar::{EntryType, Header};

use crate::Error;
use crate::error::IoResultExt;

const BLOCK_BYTES: usize = 512;
const BUFFER_BYTES: usize = 128 << 10;
const WRITE: &str = "write the archive at";

/// Writes `folder` to `out` as a PAX tar, in sorted order.
///
/// Owners, modes, times, xattrs, hard links, devices and fifos are kept. Sockets are left out, and a mount
/// point is an empty directory. After an error the tar has no end marker, so it cannot be imported.
pub fn pack_folder(folder: &Path, out: impl Write) -> Result<(), Error> {
    let mut packer = Packer { out: BufWriter::with_capacity(BUFFER_BYTES, out), first_names: HashMap::new() };
    // Going through `.` follows `folder` if it is a symlink, and fails if it is a file.
    let mut pending = vec![PathBuf::from(".")];
    while let Some(name) = pending.pop() {
        let path = folder.join(&name);
        let metadata = fs::symlink_metadata(&path).during("read", &path)?;
        packer.append(&path, &name, &metadata)?;
        if metadata.is_dir() && (name == Path::new(".") || !is_mount_point(&path)?) {
            let mut children: Vec<_> = fs::read_dir(&path)
                .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect())
                .during("list", &path)?;
            children.sort();
            pending.extend(children.iter().rev().map(|child| name.join(child)));
        }
    }
    packer.out.write_all(&[0; 2 * BLOCK_BYTES]).and_then(|()| packer.out.flush()).during(WRITE, folder)
}

struct Packer<W: Write> {
    out: BufWriter<W>,
    /// For each file with several names, by device and inode, the name that carried its data.
    first_names: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Packer<W> {
    fn append(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> Result<(), Error> {
        let kind = match FileType::from_raw_mode(metadata.mode()) {
            FileType::RegularFile => EntryType::Regular,
            FileType::Directory => EntryType::Directory,
            FileType::Symlink => EntryType::Symlink,
            FileType::CharacterDevice => EntryType::Char,
            FileType::BlockDevice => EntryType::Block,
            FileType::Fifo => EntryType::Fifo,
            FileType::Socket | FileType::Unknown => return Ok(()),
        };
        let (kind, target) = match self.earlier_name(name, metadata) {
            Some(first) => (EntryType::Link, Some(first)),
            None if kind.is_symlink() => (kind, Some(fs::read_link(path).during("read", path)?)),
            None => (kind, None),
        };

        let mut records = Vec::new();
        push_record(&mut records, b"path", name.as_os_str().as_bytes());
        push_mtime(
            &mut records,
            i128::from(metadata.mtime()) * 1_000_000_000 + i128::from(metadata.mtime_nsec()),
        );
        if let Some(target) = target {
            push_record(&mut records, b"linkpath", target.as_os_str().as_bytes());
        }
        push_xattrs(&mut records, path).during("read the xattrs of", path)?;

        let size_bytes = if kind.is_file() { metadata.len() } else { 0 };
        self.write_header(EntryType::XHeader, records.len() as u64, metadata).during(WRITE, path)?;
        self.out.write_all(&records).and_then(|()| self.pad(records.len() as u64)).during(WRITE, path)?;
        self.write_header(kind, size_bytes, metadata).during(WRITE, path)?;
        if size_bytes > 0 {
            self.copy_file(path, size_bytes).during("pack", path)?;
        }
        Ok(())
    }

    fn earlier_name(&mut self, name: &Path, metadata: &Metadata) -> Option<PathBuf> {
        if metadata.is_dir() || metadata.nlink() < 2 {
            return None;
        }
        match self.first_names.entry((metadata.dev(), metadata.ino())) {
            Entry::Occupied(first) => Some(first.get().clone()),
            Entry::Vacant(slot) => {
                slot.insert(name.to_owned());
                None
            }
        }
    }

    fn write_header(&mut self, kind: EntryType, size_bytes: u64, metadata: &Metadata) -> io::Result<()> {
        let mut header = Header::new_ustar();
        // The PAX records hold the real names, but some readers ignore them if these fields are empty.
        header.set_path("pax")?;
        if kind.is_symlink() || kind.is_hard_link() {
            header.set_link_name("pax")?;
        }
        header.set_entry_type(kind);
        header.set_size(size_bytes);
        header.set_mode(metadata.mode() & 0o7777);
        header.set_uid(metadata.uid().into());
        header.set_gid(metadata.gid().into());
        header.set_device_major(rustix::fs::major(metadata.rdev()))?;
        header.set_device_minor(rustix::fs::minor(metadata.rdev()))?;
        header.set_cksum();
        self.out.write_all(header.as_bytes())
    }

    fn copy_file(&mut self, path: &Path, size_bytes: u64) -> io::Result<()> {
        // The name may have become a symlink or a fifo since it was inspected.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        if io::copy(&mut file.take(size_bytes), &mut self.out)? < size_bytes {
            return Err(io::Error::other("the file shrank while it was read"));
        }
        self.pad(size_bytes)
    }

    fn pad(&mut self, size_bytes: u64) -> io::Result<()> {
        let padding = size_bytes.next_multiple_of(BLOCK_BYTES as u64) - size_bytes;
        self.out.write_all(&[0; BLOCK_BYTES][..usize::try_from(padding).expect("it is under a block")])
    }
}

/// Comparing device numbers would miss bind mounts, and stop at btrfs subvolumes.
fn is_mount_point(path: &Path) -> Result<bool, Error> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    let status = rustix::fs::statx(CWD, path, flags, StatxFlags::empty()).during("inspect", path)?;
    Ok(status.stx_attributes.intersects(StatxAttributes::MOUNT_ROOT | StatxAttributes::AUTOMOUNT))
}

fn push_xattrs(records: &mut Vec<u8>, path: &Path) -> io::Result<()> {
    let mut names: Vec<_> = match xattr::list(path) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => return Ok(()),
        names => names?.collect(),
    };
    names.sort();
    for name in names {
        let Some(value) = xattr::get(path, &name)? else { continue };
        push_xattr(records, name.as_bytes(), &value);
    }
    Ok(())
}
