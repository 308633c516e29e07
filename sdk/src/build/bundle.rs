//! All that one `COPY` or `ADD` brings, as one tar in a temporary file, with a digest for the step cache.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Weak;

use dsec_archive::{Extras, MAX_BYTES, MAX_ENTRIES};
use dsec_proto::limits::MAX_ID;
use tar::{Builder, Entry, EntryType, Header};

use super::key::Key;
use super::pattern::Scope;
use super::units::Mode;

/// The name of the tar's top-level folder, which stands for the destination.
const ROOT: &str = "root";

/// What `--chown` and `--chmod` put in place of each entry's own.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub owner: Option<(u32, u32)>,
    pub mode: Option<Mode>,
}

#[derive(Clone, Debug)]
pub struct Attributes {
    pub mode: u32,
    pub owner: (u64, u64),
    pub modified_unix_s: u64,
    pub extras: Extras,
}

pub enum Content<'a> {
    Folder,
    Pipe,
    File {
        size_bytes: u64,
        data: &'a mut dyn Read,
        /// The same for all the names that it has in its source.
        identity: Option<(u64, u64)>,
    },
    Symlink(PathBuf),
    /// To an earlier path in the bundle.
    HardLink(PathBuf),
}

impl Attributes {
    /// For what has no source to take them from.
    pub fn new(mode: u32) -> Self {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { mode, owner: (0, 0), modified_unix_s: now.as_secs(), extras: Extras::default() }
    }
}

pub struct Bundle {
    tar: Builder<BufWriter<File>>,
    overrides: Overrides,
    /// Of the source that is being added: what counts, and the first name of each file.
    scope: Scope,
    first_names: HashMap<(u64, u64), PathBuf>,
    /// The folders above the last entry that count only if something in them does.
    held_folders: Vec<(PathBuf, Attributes)>,
    /// Of all but the times, so that a fresh checkout finds the cache of the last.
    digest: Key,
    entries: usize,
    bytes: u64,
    /// Where the second entry begins, if it is a file that was named as a source.
    named_file_at: Option<u64>,
    /// Gone once the build is cancelled.
    wanted: Weak<()>,
}

#[derive(Debug)]
pub struct Finished {
    pub tar: File,
    pub digest: Key,
    /// Whether the tar's top-level entry is one file, and not a folder to merge into the destination.
    pub is_lone_file: bool,
}

impl Bundle {
    pub fn new(overrides: Overrides, wanted: Weak<()>) -> io::Result<Self> {
        let mut bundle = Self {
            tar: Builder::new(BufWriter::new(tempfile::tempfile()?)),
            // A mode that is meant for files must not make their new folders impossible to enter.
            overrides: Overrides { mode: None, ..overrides },
            scope: Scope::default(),
            first_names: HashMap::new(),
            held_folders: Vec::new(),
            digest: Key::new("bundle"),
            entries: 0,
            bytes: 0,
            named_file_at: None,
            wanted,
        };
        bundle.append(Path::new(""), Attributes::new(0o755), Content::Folder)?;
        bundle.overrides.mode = overrides.mode;
        Ok(bundle)
    }

    pub fn takes(&self, path: &Path) -> bool {
        self.scope.includes(path)
    }

    pub fn check_wanted(&self) -> io::Result<()> {
        if self.wanted.strong_count() == 0 {
            Err(io::Error::other("the build was cancelled"))
        } else {
            Ok(())
        }
    }

    pub fn begin_source(&mut self, scope: Scope) {
        (self.scope, self.first_names, self.held_folders) = (scope, HashMap::new(), Vec::new());
    }

    /// Adds what a source itself names, which is called `name`. A folder stands for its contents, and a file that stays
    /// the only entry may take the destination's name. With `--parents`, each keeps its path.
    pub fn add_source(&mut self, name: &Path, attributes: Attributes, content: Content) -> io::Result<()> {
        if self.scope.prefix != Path::new("") {
            return self.add(Path::new(""), attributes, content);
        }
        if self.entries == 1 && matches!(content, Content::File { .. }) && self.takes(name) {
            self.named_file_at = Some(self.tar.get_mut().stream_position()?);
        }
        if matches!(content, Content::Folder) { Ok(()) } else { self.add(name, attributes, content) }
    }

    /// Adds what is at `path` below a source, if that counts. Folders must come before what is in them.
    pub fn add(&mut self, path: &Path, attributes: Attributes, content: Content) -> io::Result<()> {
        let path: PathBuf = self.scope.prefix.iter().chain(path).collect();
        self.held_folders.retain(|(folder, _)| path.starts_with(folder));
        if !self.scope.includes(&path) {
            self.held_folders.extend(matches!(content, Content::Folder).then_some((path, attributes)));
            return Ok(());
        }
        for (folder, attributes) in std::mem::take(&mut self.held_folders) {
            self.append(&folder, attributes, Content::Folder)?;
        }
        let content = match content {
            Content::File { identity: Some(identity), .. } if self.first_names.contains_key(&identity) => {
                Content::HardLink(self.first_names[&identity].clone())
            }
            Content::File { identity, .. } => {
                self.first_names.extend(identity.map(|identity| (identity, path.clone())));
                content
            }
            other => other,
        };
        self.append(&path, attributes, content)
    }

    /// Writes what is to be at `path` below the destination, whatever the source's scope.
    pub fn append(&mut self, path: &Path, attributes: Attributes, content: Content) -> io::Result<()> {
        self.check_wanted()?;
        let size_bytes = if let Content::File { size_bytes, .. } = content { size_bytes } else { 0 };
        (self.entries, self.bytes) = (self.entries + 1, self.bytes.saturating_add(size_bytes));
        if self.entries > MAX_ENTRIES || self.bytes > MAX_BYTES {
            return Err(unusable(format!(
                "one step may copy at most {MAX_ENTRIES} entries and {MAX_BYTES} bytes"
            )));
        }
        let (uid, gid) = self.overrides.owner.map_or(attributes.owner, |(uid, gid)| (uid.into(), gid.into()));
        if uid.max(gid) > MAX_ID.into() {
            return Err(unusable(format!(
                "{path:?} belongs to {uid}:{gid}, and ids end at {MAX_ID}: use --chown"
            )));
        }
        let (own_mode, is_folder) = (attributes.mode & 0o7777, matches!(content, Content::Folder));
        let mode =
            self.overrides.mode.as_ref().and_then(|mode| mode.apply(own_mode, is_folder)).unwrap_or(own_mode);
        let mut header = Header::new_gnu();
        header.set_mode(mode);
        header.set_uid(uid);
        header.set_gid(gid);
        header.set_size(size_bytes);
        header.set_mtime(attributes.modified_unix_s);
        self.digest.add(path.as_os_str().as_encoded_bytes()).add(format!("{mode} {uid} {gid}"));
        self.digest.add_all(attributes.extras.xattrs.iter().flat_map(|(name, value)| [name, value]));
        attributes.extras.append(&mut self.tar, &header)?;

        let inside = Path::new(ROOT).join(path);
        let (kind, target) = match content {
            Content::File { data, .. } => {
                let mut data = Hashed { data: data.take(size_bytes), hasher: blake3::Hasher::new() };
                header.set_entry_type(EntryType::Regular);
                self.tar.append_data(&mut header, inside, &mut data)?;
                if data.data.limit() > 0 {
                    return Err(unusable(format!("{path:?} is shorter than its stated size")));
                }
                self.digest.add("file").add(data.hasher.finalize().as_bytes());
                return Ok(());
            }
            Content::Folder => (EntryType::Directory, PathBuf::new()),
            Content::Pipe => (EntryType::Fifo, PathBuf::new()),
            Content::Symlink(target) => (EntryType::Symlink, target),
            Content::HardLink(target) => (EntryType::Link, Path::new(ROOT).join(target)),
        };
        header.set_entry_type(kind);
        self.digest.add([kind.as_byte()]).add(target.as_os_str().as_encoded_bytes());
        dsec_archive::append_link(&mut self.tar, header, &inside, &target)
    }

    /// `may_rename` is false if the destination is written as a folder.
    pub fn finish(mut self, may_rename: bool) -> io::Result<Finished> {
        let lone_file_at = self.named_file_at.filter(|_| may_rename && self.entries == 2);
        self.digest.add([u8::from(lone_file_at.is_some())]);
        let mut tar = self.tar.into_inner()?.into_inner()?;
        tar.seek(io::SeekFrom::Start(lone_file_at.unwrap_or(0)))?;
        Ok(Finished { tar, digest: self.digest, is_lone_file: lone_file_at.is_some() })
    }
}

/// An entry of another tar. A sandbox can make no device.
pub fn describe<'a>(entry: &'a mut Entry<impl Read>) -> io::Result<Option<(Attributes, Content<'a>)>> {
    let extras = Extras::of_entry(entry)?;
    let header = entry.header();
    // Some writers leave these fields blank.
    let owner = (header.uid().unwrap_or(0), header.gid().unwrap_or(0));
    let attributes =
        Attributes { mode: header.mode()?, owner, modified_unix_s: header.mtime().unwrap_or(0), extras };
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    let content = match header.entry_type() {
        EntryType::Directory => Content::Folder,
        EntryType::Fifo => Content::Pipe,
        EntryType::Symlink => Content::Symlink(target),
        EntryType::Link => Content::HardLink(super::pattern::clean(target)),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            Content::File { size_bytes: entry.size(), data: entry, identity: None }
        }
        _ => return Ok(None),
    };
    Ok(Some((attributes, content)))
}

/// The error for a source that the Dockerfile or the context has wrong, as against one that cannot be read.
pub fn unusable(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
}

struct Hashed<R> {
    data: R,
    hasher: blake3::Hasher,
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.data.read(buffer)?;
        self.hasher.update(&buffer[..length]);
        Ok(length)
    }
}
