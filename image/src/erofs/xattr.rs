//! Extended attributes, stored right after their inode.

use crate::entry::{ACCESS_ACL, DEFAULT_ACL, Xattrs};
use crate::{ArchiveError, Limit};

const HEADER_BYTES: usize = 12;
const ALIGNMENT: usize = 4;

/// Encodes the xattrs that a layer may carry, and drops the others.
pub(crate) fn encode(xattrs: &Xattrs) -> Result<Box<[u8]>, ArchiveError> {
    let mut area = Vec::new();
    for (name, value) in xattrs {
        let Some((namespace, suffix)) = split_name(name) else { continue };
        let value_bytes =
            u16::try_from(value.len()).map_err(|_| ArchiveError::OverLimit(Limit::XattrBytes))?;
        if area.is_empty() {
            area.resize(HEADER_BYTES, 0);
        }
        area.extend([u8::try_from(suffix.len()).expect("longer names are dropped"), namespace]);
        area.extend(value_bytes.to_le_bytes());
        area.extend(suffix);
        area.extend(value);
        area.resize(area.len().next_multiple_of(ALIGNMENT), 0);
    }
    Limit::XattrBytes.check(area.len())?;
    Ok(area.into())
}

/// How an inode states the size of its xattr area: in 4-byte units, with the header as one.
pub(super) fn size_field(area: &[u8]) -> u16 {
    let units = area.len().checked_sub(HEADER_BYTES).map_or(0, |bytes| bytes / ALIGNMENT + 1);
    u16::try_from(units).expect("the xattr limit keeps this in range")
}

/// Returns the number that stands for the name's namespace and the rest of the name, or `None` to drop it.
fn split_name(name: &[u8]) -> Option<(u8, &[u8])> {
    const MAX_NAME_BYTES: usize = 255;
    match name {
        ACCESS_ACL => Some((2, b"")),
        DEFAULT_ACL => Some((3, b"")),
        _ if name.len() > MAX_NAME_BYTES || name.contains(&0) => None,
        _ => [(1, "user."), (4, "trusted."), (6, "security.")]
            .into_iter()
            .find_map(|(number, prefix)| Some((number, name.strip_prefix(prefix.as_bytes())?)))
            .filter(|(_, suffix)| !suffix.is_empty()),
    }
}
