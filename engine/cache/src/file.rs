//! A layer's sparse file in the cache, and which of its chunks can be trusted.
//!
//! Nothing records which chunks are there, so filling needs no `fsync` and a crash can tear no record.
//! A chunk found in the file is checked against its hash before its first use. Only a whole file that has
//! reached the disk is *sealed*, by losing its write permission, and is then trusted as it is.
//!
//! Release 0.1.0 mounted whole files by themselves, and *pinned* them by their sticky bit. Its sandboxes may still have
//! such a mount, from under which nothing must be evicted.

use std::fs::{File, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use dsec_image::blob::{CHUNK_BYTES, Index};
use rustix::buffer::spare_capacity;
use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;

const FILLING: u32 = 0o600;
const SEALED: u32 = 0o400;
pub const PINNED: u32 = 0o1000;

#[derive(Debug)]
pub struct CacheFile {
    contents: Arc<Contents>,
    chunks: Vec<Presence>,
    /// How many chunks are not absent, and how many of those are verified.
    stored: usize,
    verified: usize,
    is_sealed: bool,
    is_pinned: bool,
    /// Counts evictions.
    generation: u64,
}

/// The part that needs no lock. A chunk has one right content, so writing it at any time harms no reader.
#[derive(Debug)]
pub struct Contents {
    file: File,
    pub index: Index,
}

/// Says that a chunk was absent. What is written there afterwards stays, until the next eviction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vacancy {
    generation: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Presence {
    Absent,
    Unchecked,
    Verified,
}

/// A whole file on its way to the disk.
pub struct Sealing {
    file: File,
    generation: u64,
}

impl CacheFile {
    pub fn open(path: &Path, index: Index) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).mode(FILLING).open(path)?;
        let status = file.metadata()?;
        let chunks = vec![Presence::Absent; index.chunk_count()];
        let is_sealed = status.mode() & 0o777 == SEALED;
        let is_pinned = status.mode() & PINNED != 0;
        let contents = Arc::new(Contents { file, index });
        let mut this = Self { contents, chunks, stored: 0, verified: 0, is_sealed, is_pinned, generation: 0 };
        if is_sealed && status.len() == this.index().size_bytes() {
            (0..this.chunks.len()).for_each(|chunk| this.set(chunk, Presence::Verified));
        } else {
            this.unseal()?;
            this.contents.file.set_len(this.index().size_bytes())?;
            this.find_chunks()?;
        }
        Ok(this)
    }

    pub fn index(&self) -> &Index {
        &self.contents.index
    }

    pub fn contents(&self) -> Arc<Contents> {
        self.contents.clone()
    }

    pub fn vacancy(&self, chunk: usize) -> Option<Vacancy> {
        (!self.is_stored(chunk)).then_some(Vacancy { generation: self.generation })
    }

    /// An upper bound on the disk space that it takes.
    pub fn stored_bytes(&self) -> u64 {
        (self.stored * CHUNK_BYTES) as u64
    }

    pub fn is_whole(&self) -> bool {
        self.verified == self.chunks.len()
    }

    pub fn is_stored(&self, chunk: usize) -> bool {
        self.chunks[chunk] != Presence::Absent
    }

    pub fn has(&self, chunk: usize) -> bool {
        self.chunks[chunk] == Presence::Verified
    }

    pub fn stored_runs(&self) -> Vec<Range<usize>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for chunk in (0..self.chunks.len()).filter(|chunk| self.is_stored(*chunk)) {
            match runs.last_mut() {
                Some(run) if run.end == chunk => run.end += 1,
                _ => runs.push(chunk..chunk + 1),
            }
        }
        runs
    }

    /// Like [`Self::has`], but first checks what an earlier node left.
    pub fn verify_leftover(&mut self, chunk: usize) -> bool {
        if self.chunks[chunk] == Presence::Unchecked {
            let plain = self.read(self.index().bytes_of(chunk));
            if plain.is_ok_and(|plain| self.index().vouches_for(chunk, &plain)) {
                self.set(chunk, Presence::Verified);
            } else {
                // If this fails, the fetched chunk is written over what is left.
                let _ = self.contents.punch(chunk);
                self.set(chunk, Presence::Absent);
            }
        }
        self.has(chunk)
    }

    /// The caller makes sure that it has the chunks.
    pub fn read(&self, bytes: Range<u64>) -> io::Result<Vec<u8>> {
        let length = usize::try_from(bytes.end - bytes.start).map_err(io::Error::other)?;
        // Not zeroed first, which would cost a fifth as much as the read.
        let mut plain = Vec::with_capacity(length);
        while plain.len() < length {
            let offset = bytes.start + plain.len() as u64;
            match rustix::io::pread(&self.contents.file, spare_capacity(&mut plain), offset) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        plain.truncate(length);
        Ok(plain)
    }

    /// The caller has verified `plain`. It may have `written` it into a vacancy already.
    pub fn write(&mut self, chunk: usize, plain: &[u8], written: Option<Vacancy>) -> io::Result<()> {
        if written.is_none() || written != self.vacancy(chunk) {
            self.contents.write(chunk, plain)?;
        }
        self.set(chunk, Presence::Verified);
        Ok(())
    }

    pub fn evict(&mut self, chunk: usize) -> io::Result<()> {
        self.unseal()?;
        self.generation += 1;
        self.set(chunk, Presence::Absent);
        self.contents.punch(chunk)
    }

    /// `None` unless the file is ready to be sealed.
    pub fn start_sealing(&self) -> Option<Sealing> {
        let file = (self.is_whole() && !self.is_sealed).then(|| self.contents.file.try_clone().ok())??;
        Some(Sealing { file, generation: self.generation })
    }

    pub fn seal(&mut self, synced: &Sealing) -> io::Result<()> {
        if synced.generation == self.generation {
            self.set_mode(true, self.is_pinned)?;
            self.is_sealed = true;
        }
        Ok(())
    }

    pub fn is_pinned(&self) -> bool {
        self.is_pinned
    }

    pub fn unpin(&mut self) -> io::Result<()> {
        if self.is_pinned {
            self.set_mode(self.is_sealed, false)?;
            self.is_pinned = false;
        }
        Ok(())
    }

    fn set_mode(&self, is_sealed: bool, is_pinned: bool) -> io::Result<()> {
        let (access, pin) = (if is_sealed { SEALED } else { FILLING }, if is_pinned { PINNED } else { 0 });
        self.contents.file.set_permissions(Permissions::from_mode(access | pin))
    }

    /// Durably, since a hole must not reach the disk first.
    fn unseal(&mut self) -> io::Result<()> {
        if self.is_sealed {
            self.set_mode(false, self.is_pinned)?;
            self.contents.file.sync_all()?;
            self.is_sealed = false;
        }
        Ok(())
    }

    fn find_chunks(&mut self) -> io::Result<()> {
        let mut end = 0;
        loop {
            let start = match rustix::fs::seek(&self.contents.file, SeekFrom::Data(end)) {
                Err(Errno::NXIO) => return Ok(()),
                start => start?,
            };
            end = rustix::fs::seek(&self.contents.file, SeekFrom::Hole(start))?;
            self.index().chunks_of(start..end).for_each(|chunk| self.set(chunk, Presence::Unchecked));
        }
    }

    fn set(&mut self, chunk: usize, new: Presence) {
        let old = std::mem::replace(&mut self.chunks[chunk], new);
        let change =
            |count: usize, is: fn(Presence) -> bool| count + usize::from(is(new)) - usize::from(is(old));
        self.stored = change(self.stored, |presence| presence != Presence::Absent);
        self.verified = change(self.verified, |presence| presence == Presence::Verified);
    }
}

impl Contents {
    pub fn write(&self, chunk: usize, plain: &[u8]) -> io::Result<()> {
        if plain.iter().all(|byte| *byte == 0) {
            return self.punch(chunk);
        }
        self.file.write_all_at(plain, self.index.bytes_of(chunk).start)
    }

    fn punch(&self, chunk: usize) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::fs::fallocate(&self.file, flags, self.index.bytes_of(chunk).start, CHUNK_BYTES as u64)?)
    }
}

impl Sealing {
    /// May take seconds, and so needs no access to the [`CacheFile`].
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }
}
