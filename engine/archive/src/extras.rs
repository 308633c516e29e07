//! What a file has beyond a tar's plain header. It travels in a PAX header before that.

use std::fs::Metadata;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::buffer::spare_capacity;
use rustix::fs::XattrFlags;
use rustix::io::Errno;
use tar::{Builder, Entry, EntryType, Header};

use crate::pax;

/// The kernel's bound on a value, and on a list of names.
const MAX_BYTES: usize = 64 << 10;

/// The host's own, which a sandbox can read and not set.
const FOREIGN: &[u8] = b"security.selinux";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extras {
    /// Past the second of the header's time.
    pub modified_ns: u32,
    /// Names and values.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Extras {
    /// A link at `path` is not followed.
    pub(crate) fn of_file(path: &Path, metadata: &Metadata) -> io::Result<Self> {
        let (mut names, mut value) = (Vec::with_capacity(MAX_BYTES), Vec::with_capacity(MAX_BYTES));
        rustix::fs::llistxattr(path, spare_capacity(&mut names))?;
        let names = names.split(|byte| *byte == 0).filter(|name| !name.is_empty() && *name != FOREIGN);
        let read = |name: &[u8]| {
            value.clear();
            rustix::fs::lgetxattr(path, name, spare_capacity(&mut value))?;
            Ok((name.to_vec(), value.clone()))
        };
        let modified_ns = metadata.mtime_nsec().try_into().unwrap_or(0);
        Ok(Self { modified_ns, xattrs: names.map(read).collect::<io::Result<_>>()? })
    }

    pub fn of_entry(entry: &mut Entry<impl Read>) -> io::Result<Self> {
        let mut extras = Self::default();
        // The library cannot split a value that has a line feed, as a capability or an ACL may.
        let records = entry.pax_extensions()?.into_iter().flatten().flatten();
        for (key, value) in records.map(|record| (record.key_bytes(), record.value_bytes())) {
            if let Some(name) = pax::xattr_name(key).filter(|name| name != FOREIGN) {
                extras.xattrs.push((name, value.to_vec()));
            } else if let Some((name, value)) = pax::hex_xattr(key, value) {
                extras.xattrs.push((name, value));
            } else if let (b"mtime", Some((_, fraction))) =
                (key, String::from_utf8_lossy(value).split_once('.'))
            {
                extras.modified_ns = format!("{fraction:0<9.9}").parse().unwrap_or(0);
            }
        }
        Ok(extras)
    }

    /// For the entry that is appended next, which has `header`.
    pub fn append(&self, builder: &mut Builder<impl Write>, header: &Header) -> io::Result<()> {
        if *self == Self::default() {
            return Ok(());
        }
        let mut records = Vec::new();
        pax::push_mtime(
            &mut records,
            i128::from(header.mtime()?) * 1_000_000_000 + i128::from(self.modified_ns),
        );
        self.xattrs.iter().for_each(|(name, value)| pax::push_hex_xattr(&mut records, name, value));
        let mut extended = Header::new_ustar();
        extended.set_entry_type(EntryType::XHeader);
        extended.set_size(records.len() as u64);
        builder.append_data(&mut extended, "@PaxHeader", &records[..])
    }

    /// As under Docker, one that the file system or the caller's rights rule out is left off.
    pub(crate) fn set_xattrs(&self, path: &Path) -> io::Result<()> {
        self.xattrs.iter().try_for_each(|(name, value)| {
            match rustix::fs::lsetxattr(path, &name[..], value, XattrFlags::empty()) {
                Err(Errno::NOTSUP | Errno::PERM | Errno::INVAL | Errno::RANGE | Errno::TOOBIG) => Ok(()),
                outcome => Ok(outcome?),
            }
        })
    }
}
