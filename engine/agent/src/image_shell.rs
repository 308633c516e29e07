//! The shell that the image came with. It runs every script, whatever a command has since put at its path.
//!
//! A descriptor would not keep it: overlayfs turns that to the upper copy once the file is written to. A mapping
//! stays with the layer's file, and reads nothing of it until it is needed.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::ptr;

use dsec_linux::mount::{Attributes, Filesystem, Mount};
use dsec_proto::Result;
use rustix::fs::{FileType, MemfdFlags, Mode, OFlags, Stat};
use rustix::io::{Errno, FdFlags};

use crate::owner::with_known_ids;
use crate::process::exhausted;

/// In the order of preference.
const PATHS: [&str; 2] = ["/bin/bash", "/bin/sh"];

#[derive(Debug)]
pub struct ImageShell {
    pub path: &'static str,
    /// `None` once the path is known to lead to something else.
    version: Cell<Option<Version>>,
    /// Read only by the kernel, for which a page that cannot be fetched is a plain error.
    bytes: Cell<*const [u8]>,
}

/// It lasts as long as the program that is run from it.
#[derive(Debug)]
pub struct Replica {
    pub path: String,
    _folder: Mount,
}

/// Any write, and any change of mode or owner, moves the time of the last change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    inode: u64,
    changed: (i64, u64),
}

impl Version {
    fn of(file: &Stat) -> Self {
        Self { inode: file.st_ino, changed: (file.st_ctime, file.st_ctime_nsec) }
    }

    /// It does not allocate.
    pub fn at(path: &str) -> Option<Self> {
        rustix::fs::stat(path).ok().as_ref().map(Self::of)
    }
}

impl ImageShell {
    /// Call it before anything has changed the tree. It then needs only metadata, which is on the node.
    pub fn find() -> Result<Option<Self>> {
        for path in PATHS {
            match Self::map(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) if is_shortage(&error) => return Err(exhausted(error)),
                // What cannot be run is left for each command to report.
                found => return Ok(found.ok()),
            }
        }
        Ok(None)
    }

    fn map(path: &'static str) -> io::Result<Self> {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let found = rustix::fs::fstat(&file)?;
        if !FileType::from_raw_mode(found.st_mode).is_file() || found.st_mode & 0o111 == 0 {
            return Err(Errno::ACCESS.into());
        }
        let length = usize::try_from(found.st_size).map_err(io::Error::other)?;
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let start = unsafe {
            libc::mmap(ptr::null_mut(), length, libc::PROT_READ, libc::MAP_PRIVATE, file.as_raw_fd(), 0)
        };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            path,
            version: Some(Version::of(&found)).into(),
            bytes: ptr::slice_from_raw_parts(start.cast(), length).into(),
        })
    }

    /// From what [`Self::keep_if_changed`] gave before a checkpoint.
    pub fn kept(path: &str, bytes: Vec<u8>) -> Option<Self> {
        let path = PATHS.into_iter().find(|known| *known == path)?;
        Some(Self { path, version: None.into(), bytes: ptr::from_ref(&*bytes.leak()).into() })
    }

    /// A restored mapping would be of whatever is at its path. If that is something else, this puts the shell in the
    /// agent's own memory instead, and gives its path and its bytes.
    pub fn keep_if_changed(&self) -> Result<Option<(String, Vec<u8>)>> {
        if self.is_unchanged() {
            return Ok(None);
        }
        let read = || {
            let (mut file, mut bytes) =
                (File::from(rustix::fs::memfd_create(c"shell", MemfdFlags::NOEXEC_SEAL)?), Vec::new());
            self.write_to(file.as_fd())
                .and_then(|()| file.rewind())
                .and_then(|()| file.read_to_end(&mut bytes))?;
            io::Result::Ok(bytes)
        };
        let bytes = read().map_err(exhausted)?;
        if self.version.take().is_some() {
            let mapped = self.bytes.replace(bytes.clone().leak());
            // SAFETY: with a version, it is the mapping that `map` made, and nothing else points into it.
            unsafe { libc::munmap(mapped.cast_mut().cast(), mapped.len()) };
        }
        Ok(Some((self.path.into(), bytes)))
    }

    /// The same file may have another inode in a restored sandbox.
    pub fn note_restore(&self) {
        self.version.update(|version| version.map(|old| Version::at(self.path).unwrap_or(old)));
    }

    pub fn version(&self) -> Option<Version> {
        self.version.get()
    }

    fn is_unchanged(&self) -> bool {
        self.version().is_some_and(|version| Version::at(self.path) == Some(version))
    }

    /// A copy of the shell, unless its path still leads to it. Runs in a child that has yet to become the user.
    pub fn copy_if_changed(&self) -> Result<Option<Replica>> {
        if self.is_unchanged() {
            return Ok(None);
        }
        // Unlike a memfd, a file of its own name is still `bash` to `ps`.
        let mount = || Filesystem::pseudo("tmpfs")?.set("uid", 0)?.set("gid", 0)?.mount(Attributes::empty());
        let folder = mount().map_err(exhausted)?;
        let name = self.path.rsplit('/').next().unwrap_or_default();
        let path = format!("/proc/self/fd/{}/{name}", folder.as_fd().as_raw_fd());
        let copy = || {
            let flags = OFlags::CREATE | OFlags::RDWR;
            let file =
                with_known_ids(|| rustix::fs::openat(&folder, name, flags, Mode::from_raw_mode(0o755)))?;
            self.write_to(file.as_fd())?;
            let mut start = [0; 2];
            rustix::io::pread(&file, &mut start, 0)?;
            // The interpreter of a wrapper script opens it again.
            if start == *b"#!" {
                rustix::io::fcntl_setfd(&folder, FdFlags::empty())?;
            }
            io::Result::Ok(())
        };
        copy().map_err(exhausted).map(|()| Some(Replica { path, _folder: folder }))
    }

    fn write_to(&self, file: BorrowedFd) -> io::Result<()> {
        let (bytes, mut done) = (self.bytes.get(), 0);
        while done < bytes.len() {
            let rest = bytes.cast::<libc::c_void>().wrapping_byte_add(done);
            // SAFETY: the kernel only reads, and within the mapping.
            let written = unsafe { libc::write(file.as_raw_fd(), rest, bytes.len() - done) };
            done += usize::try_from(written).map_err(|_| io::Error::last_os_error())?;
        }
        Ok(())
    }
}

fn is_shortage(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::IO))
}
