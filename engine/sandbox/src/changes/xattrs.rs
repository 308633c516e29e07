//! Extended attributes, from how the host sees them to how a layer stores them.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::buffer::spare_capacity;

use crate::ids;

pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

/// On a directory that hides those below it.
pub const OPAQUE: &[u8] = b"trusted.overlay.opaque";
/// On a renamed directory: where the layers below have the rest of it.
pub const REDIRECT: &[u8] = b"trusted.overlay.redirect";
/// On what was copied up from a layer below.
pub const ORIGIN: &[u8] = b"trusted.overlay.origin";

/// The kernel's bound on a value, and on a list of names.
const MAX_BYTES: usize = 64 << 10;

/// Opens nothing, and does not follow `name` if it is a link.
pub fn read(directory: BorrowedFd, name: &[u8]) -> io::Result<Xattrs> {
    let path = [format!("/proc/self/fd/{}/", directory.as_raw_fd()).as_bytes(), name].concat();
    let mut xattrs = Xattrs::new();
    let (mut names, mut value) = (Vec::with_capacity(MAX_BYTES), Vec::with_capacity(MAX_BYTES));
    rustix::fs::llistxattr(&path, spare_capacity(&mut names))?;
    for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        value.clear();
        rustix::fs::lgetxattr(&path, name, spare_capacity(&mut value))?;
        xattrs.insert(name.to_vec(), value.clone());
    }
    Ok(xattrs)
}

/// Drops what means something only on this host or in this mount, and shifts ids back.
pub fn make_portable(xattrs: &mut Xattrs) {
    xattrs.retain(|name, value| {
        match name.as_slice() {
            b"system.posix_acl_access" | b"system.posix_acl_default" => shift_acl(value),
            b"security.capability" => shift_capability(value),
            b"security.selinux" => return false,
            OPAQUE | REDIRECT => {}
            name => return !name.starts_with(b"trusted.overlay."),
        }
        true
    });
}

/// An ACL is a version, and then rules of a tag, permissions and an id.
fn shift_acl(acl: &mut [u8]) {
    const USER: u16 = 0x02;
    const GROUP: u16 = 0x08;
    for [low, high, _, _, id @ ..] in acl.get_mut(4..).unwrap_or_default().as_chunks_mut::<8>().0 {
        if matches!(u16::from_le_bytes([*low, *high]), USER | GROUP) {
            *id = ids::inside(u32::from_le_bytes(*id)).to_le_bytes();
        }
    }
}

/// Revision 3 is revision 2 followed by the id of the root that it is good for.
fn shift_capability(capability: &mut Vec<u8>) {
    const REVISION_2_BYTES: usize = 20;
    let Some(([_, _, _, revision @ 3, ..], root)) = capability.split_first_chunk_mut::<REVISION_2_BYTES>()
    else {
        return;
    };
    let Ok(root) = <&mut [u8; 4]>::try_from(root) else { return };
    *root = ids::inside(u32::from_le_bytes(*root)).to_le_bytes();
    if *root == [0; 4] {
        *revision = 2;
        capability.truncate(REVISION_2_BYTES);
    }
}
