//! Extended attributes, stored right after their inode.

use crate::entry::{ACCESS_ACL, DEFAULT_ACL, Xattrs};
use crate::{ArchiveError, Limit};

const HEADER_BYTES: usize = 12;
const ALIGNMENT: usize = 4;
/// The prefixes that are stored as a number. An ACL's is its whole name.
const NAMESPACES: [(u8, &[u8]); 5] =
    [(1, b"user."), (2, ACCESS_ACL), (3, DEFAULT_ACL), (4, b"trusted."), (6, b"security.")];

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

pub(crate) fn decode(area: &[u8]) -> Xattrs {
    let mut rest = area.get(HEADER_BYTES..).unwrap_or_default();
    let next = || {
        let (&[name_bytes, namespace, low, high], entry) = rest.split_first_chunk()?;
        let (suffix, after) = entry.split_at_checked(name_bytes.into())?;
        let value = after.get(..u16::from_le_bytes([low, high]).into())?;
        let (_, prefix) = NAMESPACES.into_iter().find(|&(number, _)| number == namespace)?;
        rest = entry.get((suffix.len() + value.len()).next_multiple_of(ALIGNMENT)..)?;
        Some(([prefix, suffix].concat(), value.to_vec()))
    };
    std::iter::from_fn(next).collect()
}

/// The inverse of [`size_field`].
pub(super) fn area_bytes(size_field: u16) -> usize {
    usize::from(size_field).checked_sub(1).map_or(0, |units| HEADER_BYTES + units * ALIGNMENT)
}

/// How an inode states the size of its xattr area: in 4-byte units, with the header as one.
pub(super) fn size_field(area: &[u8]) -> u16 {
    let units = area.len().checked_sub(HEADER_BYTES).map_or(0, |bytes| bytes / ALIGNMENT + 1);
    u16::try_from(units).expect("the xattr limit keeps this in range")
}

/// Returns the number that stands for the name's namespace and the rest of the name, or `None` to drop it.
fn split_name(name: &[u8]) -> Option<(u8, &[u8])> {
    const MAX_NAME_BYTES: usize = 255;
    let split = |(number, prefix): (u8, &[u8])| {
        let suffix = name.strip_prefix(prefix)?;
        (suffix.is_empty() != prefix.ends_with(b".")).then_some((number, suffix))
    };
    NAMESPACES.into_iter().find_map(split).filter(|_| name.len() <= MAX_NAME_BYTES && !name.contains(&0))
}
