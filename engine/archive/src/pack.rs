use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use tar::{Builder, EntryType, Header};
use walkdir::WalkDir;

use crate::Extras;

/// How much of each file a stream has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// The same bytes for every copy, whatever its name, owner and times.
    Canonical,
    Plain,
    /// Also hard links, pipes and [`Extras`]. Only [`install`](crate::install) unpacks that.
    All,
}

/// Writes `source` to `out`. A link at `source` itself is followed, and links below it are kept as links.
/// Sockets, pipes and devices have no content to copy, and are left out.
pub fn pack(source: &Path, out: impl Write) -> io::Result<()> {
    pack_except(source, &[], Detail::Plain, out)
}

/// As [`pack`], but for digests.
pub fn pack_canonical(source: &Path, out: impl Write) -> io::Result<()> {
    pack_except(source, &[], Detail::Canonical, out)
}

/// As [`pack`], but leaves out what it meets of `skipped`, which are absolute paths with no links in them.
pub fn pack_except(source: &Path, skipped: &[&str], detail: Detail, out: impl Write) -> io::Result<()> {
    let root = fs::canonicalize(source)?;
    let name = source.file_name().or(root.file_name()).filter(|_| detail != Detail::Canonical);
    if !root.is_dir() && !root.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file or a folder"));
    }
    pack_as(&root, Path::new(name.unwrap_or("root".as_ref())), skipped, detail, out)
}

/// The same, with `name` as the top-level entry's. A link at `root` stays a link.
pub fn pack_as(
    root: &Path,
    name: &Path,
    skipped: &[&str],
    detail: Detail,
    out: impl Write,
) -> io::Result<()> {
    let (is_canonical, mut first_names) = (detail == Detail::Canonical, HashMap::new());
    // Before the builder, which would write the end of a tar as it is dropped.
    root.symlink_metadata()?;
    let mut builder = Builder::new(BufWriter::with_capacity(64 * 1024, out));
    let walk = WalkDir::new(root).follow_root_links(false).sort_by_file_name().into_iter();
    for entry in
        walk.filter_entry(|entry| entry.depth() == 0 || !skipped.iter().any(|path| entry.path() == *path))
    {
        let entry = entry?;
        let metadata = entry.path().symlink_metadata()?;
        let below = entry.path().strip_prefix(root).map_err(io::Error::other)?;
        let path = if entry.depth() == 0 { name.to_owned() } else { name.join(below) };
        let mut header = Header::new_gnu();
        header.set_metadata(&metadata);
        if is_canonical {
            header.set_mtime(0);
            header.set_uid(0);
            header.set_gid(0);
        }
        if detail == Detail::All {
            let kind = metadata.file_type();
            if kind.is_socket() || kind.is_char_device() || kind.is_block_device() {
                continue;
            }
            let first = (kind.is_file() && metadata.nlink() > 1).then(|| {
                &*first_names.entry((metadata.dev(), metadata.ino())).or_insert_with(|| path.clone())
            });
            if let Some(first) = first.filter(|first| **first != path) {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                append_link(&mut builder, header, &path, first)?;
                continue;
            }
            Extras::of_file(entry.path(), &metadata)?.append(&mut builder, &header)?;
        }
        if metadata.is_dir() || (detail == Detail::All && metadata.file_type().is_fifo()) {
            builder.append_data(&mut header, path, io::empty())?;
        } else if metadata.is_symlink() {
            append_link(&mut builder, header, &path, &fs::read_link(entry.path())?)?;
        } else if metadata.is_file() {
            builder.append_data(
                &mut header,
                path,
                Exactly(File::open(entry.path())?.take(metadata.len())),
            )?;
        }
    }
    builder.into_inner()?.flush()
}

/// Appends an entry that has no data. `tar` would tidy a link's target, and `a//b` must stay as it is.
pub fn append_link(
    builder: &mut Builder<impl Write>,
    mut header: Header,
    path: &Path,
    target: &Path,
) -> io::Result<()> {
    let target = target.as_os_str().as_encoded_bytes();
    if header.set_link_name_literal(target).is_err() {
        let mut long = Header::new_gnu();
        long.set_entry_type(EntryType::GNULongLink);
        long.set_size(target.len() as u64);
        builder.append_data(&mut long, "@LongLink", target)?;
    }
    builder.append_data(&mut header, path, io::empty())
}

/// A file may change while it is read, and the stream must still hold the length that its header gave.
struct Exactly(io::Take<File>);

impl Read for Exactly {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 && !buffer.is_empty() => {
                Err(io::Error::other("a file shrank while it was read"))
            }
            length => Ok(length),
        }
    }
}
