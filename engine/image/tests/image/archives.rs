//! Tars for tests, written by another implementation than the one under test.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use tar::{EntryType, Header};

#[derive(Default)]
pub struct Tar(Vec<u8>);

pub fn header(kind: EntryType, mode: u32) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(0);
    header
}

impl Tar {
    /// Appends a header as it is, whatever size it states.
    pub fn raw(mut self, mut header: Header, data: &[u8]) -> Self {
        header.set_cksum();
        self.0.extend(header.as_bytes());
        self.0.extend(data);
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    /// Appends an entry, with GNU long names where needed. Paths are not checked or cleaned.
    pub fn entry(mut self, mut header: Header, path: &[u8], target: &[u8], data: &[u8]) -> Self {
        let fields = header.as_old_mut();
        let names = [
            (EntryType::GNULongName, path, &mut fields.name),
            (EntryType::GNULongLink, target, &mut fields.linkname),
        ];
        for (kind, name, field) in names {
            field.iter_mut().zip(name).for_each(|(to, from)| *to = *from);
            if name.len() > field.len() {
                self = self.extension(kind, &[name, b"\0"].concat());
            }
        }
        header.set_size(data.len() as u64);
        self.raw(header, data)
    }

    pub fn extension(self, kind: EntryType, data: &[u8]) -> Self {
        self.entry(header(kind, 0), b"extension", b"", data)
    }

    pub fn pax(self, records: &[(impl AsRef<str>, impl AsRef<[u8]>)]) -> Self {
        let mut builder = tar::Builder::new(self.0);
        builder
            .append_pax_extensions(records.iter().map(|(key, value)| (key.as_ref(), value.as_ref())))
            .unwrap();
        Self(std::mem::take(builder.get_mut()))
    }

    pub fn file(self, path: &str, data: &[u8]) -> Self {
        self.entry(header(EntryType::Regular, 0o644), path.as_bytes(), b"", data)
    }

    pub fn directory(self, path: &str) -> Self {
        self.entry(header(EntryType::Directory, 0o755), path.as_bytes(), b"", b"")
    }

    pub fn link(self, kind: EntryType, path: &str, target: &str) -> Self {
        self.entry(header(kind, 0o777), path.as_bytes(), target.as_bytes(), b"")
    }

    pub fn finish(self) -> Vec<u8> {
        [self.0, vec![0; 1024]].concat()
    }
}

pub fn gnu_tar(folder: &Path, options: &[&str]) -> Vec<u8> {
    let output =
        Command::new("tar").args(options).arg("-C").arg(folder).args(["-cf-", "."]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

/// Bytes that do not compress, the same for the same length.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&length.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// `user::rw-, user:<id>:r--, group::---, mask::r--, other::---` as an xattr.
pub fn acl(id: u32) -> Vec<u8> {
    let rules = [(1, 6, u32::MAX), (2, 4, id), (4, 0, u32::MAX), (0x10, 4, u32::MAX), (0x20, 0, u32::MAX)];
    let words = rules.into_iter().flat_map(|(tag, permissions, id)| [tag | permissions << 16, id]);
    [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect()
}

/// `cap_net_raw=ep` as an xattr.
pub fn capability() -> Vec<u8> {
    [0x0200_0001, 1 << 13, 0, 0, 0].into_iter().flat_map(u32::to_le_bytes).collect()
}
