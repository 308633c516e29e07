//! What a sandbox has changed: as a [list](list()), or as a tar in overlayfs's notation. For a tar, the files must not
//! change while they are read.
//!
//! ```text
//! an upper folder, or that over its layers ─walk─▶ entries ─▶ tar
//! ```

mod entry;
mod extents;
mod increment;
mod limit;
mod list;
mod selection;
mod tar;
mod walk;
mod xattrs;

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::time::SystemTime;

use self::increment::Earlier;
use self::tar::Tar;
use self::walk::Walk;

pub use limit::Limit;
pub use list::list;
pub use selection::Selection;

/// All that is in an overlay's upper folder, as a layer to go over its lower ones. `None` if that is nothing.
///
/// Reading fails with [`io::ErrorKind::InvalidInput`] if the files are over a limit, such as `max_bytes`.
pub fn of_upper(upper: OwnedFd, max_bytes: u64) -> io::Result<Option<impl Read>> {
    Ok(Walk::changes(upper, None, max_bytes)?.map(Tar::new))
}

/// What an upper folder has gained and lost since `earlier`, a btrfs snapshot of it from `taken`, as a layer to go over
/// that one's. Reading fails with [`io::ErrorKind::Unsupported`] if a folder of the image has been renamed meanwhile.
pub fn since(
    upper: OwnedFd,
    earlier: OwnedFd,
    taken: SystemTime,
    max_bytes: u64,
) -> io::Result<Option<impl Read>> {
    Ok(Walk::changes(upper, Some(Earlier::new(earlier, taken)), max_bytes)?.map(Tar::new))
}

/// What a merged tree has at the selected paths, as a layer to go over any others.
pub fn of_paths(root: OwnedFd, selection: Selection, max_bytes: u64) -> impl Read {
    Tar::new(Walk::view(root, selection, max_bytes))
}
