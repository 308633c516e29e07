//! Owners and modes, as a sandbox sees them.
//!
//! Each file belongs to the user who runs the daemon, who can give it to nobody else. So what the sandbox has set is kept
//! in an extended attribute. The real mode always lets that user in, and never has a set-id bit.

use std::os::fd::{AsFd, AsRawFd};

use rustix::fs::{self, FileType, Mode, Statx, XattrFlags};
use rustix::io::Result;

/// `UID:GID:MODE`, with the mode in octal.
const ATTRIBUTE: &str = "user.dsec.owner.1";

pub const PERMISSIONS: u32 = 0o7777;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
    /// With the kind of file.
    pub mode: u32,
}

impl Owner {
    pub fn of(file: impl AsFd, stat: &Statx) -> Self {
        let (real, mut buffer) = (Self::real(stat), [0; 64]);
        let mut recorded = || {
            let length = fs::getxattr(path_of(&file), ATTRIBUTE, &mut buffer).ok()?;
            let mut parts = std::str::from_utf8(&buffer[..length]).ok()?.split(':');
            let [uid, gid, mode] = [10, 10, 8].map(|radix| u32::from_str_radix(parts.next()?, radix).ok());
            let own = Self { uid: uid?, gid: gid?, mode: real.mode & !PERMISSIONS | mode? & PERMISSIONS };
            // Otherwise the user has changed the mode since.
            Some(if own.real_mode() == real.mode { own } else { Self { mode: real.mode, ..own } })
        };
        recorded().unwrap_or(real)
    }

    /// A link, a pipe or a socket can have no such attribute, and keeps the user's ids.
    pub fn give(self, file: impl AsFd, stat: &Statx) -> Result<()> {
        let (path, real) = (path_of(&file), Self::real(stat));
        let kind = FileType::from_raw_mode(real.mode);
        if !kind.is_symlink() && self.real_mode() != real.mode {
            fs::chmod(&path, Mode::from_raw_mode(self.real_mode()))?;
        }
        if self == (Self { mode: self.real_mode(), ..real }) {
            let _ = fs::removexattr(&path, ATTRIBUTE);
        } else if kind.is_file() || kind.is_dir() {
            let text = format!("{}:{}:{:o}", self.uid, self.gid, self.mode & PERMISSIONS);
            fs::setxattr(&path, ATTRIBUTE, text.as_bytes(), XattrFlags::empty())?;
        }
        Ok(())
    }

    fn real(stat: &Statx) -> Self {
        Self { uid: stat.stx_uid, gid: stat.stx_gid, mode: stat.stx_mode.into() }
    }

    fn real_mode(self) -> u32 {
        self.mode & !0o6000 | if FileType::from_raw_mode(self.mode).is_dir() { 0o700 } else { 0o600 }
    }
}

/// It leads to the very file, even if that is a link.
pub fn path_of(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}
