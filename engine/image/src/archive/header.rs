//! The fields of a 512-byte tar header.

use std::ops::Range;

pub(super) const BLOCK_BYTES: usize = 512;

pub(super) const MODE: Range<usize> = 100..108;
pub(super) const UID: Range<usize> = 108..116;
pub(super) const GID: Range<usize> = 116..124;
pub(super) const SIZE: Range<usize> = 124..136;
pub(super) const MTIME: Range<usize> = 136..148;
pub(super) const DEVICE_MAJOR: Range<usize> = 329..337;
pub(super) const DEVICE_MINOR: Range<usize> = 337..345;
const NAME: Range<usize> = 0..100;
const CHECKSUM: Range<usize> = 148..156;
const TYPE_FLAG: usize = 156;
const LINK_NAME: Range<usize> = 157..257;
const MAGIC: Range<usize> = 257..263;
const PREFIX: Range<usize> = 345..500;

pub(super) struct Header(pub [u8; BLOCK_BYTES]);

impl Header {
    /// Returns `None` if the checksum is wrong.
    pub fn new(block: [u8; BLOCK_BYTES]) -> Option<Self> {
        let stated: i64 = number(&block[CHECKSUM])?;
        let mut blanked = block;
        blanked[CHECKSUM].fill(b' ');
        let unsigned = || blanked.iter().map(|&byte| i64::from(byte)).sum::<i64>();
        // Some old writers summed signed chars.
        let signed = || blanked.iter().map(|&byte| i64::from(byte.cast_signed())).sum::<i64>();
        (stated == unsigned() || stated == signed()).then_some(Self(block))
    }

    pub fn is_cut_short(start: &[u8]) -> bool {
        start.len() < BLOCK_BYTES && start.get(MAGIC).is_some_and(|magic| magic.starts_with(b"ustar"))
    }

    pub fn type_flag(&self) -> u8 {
        self.0[TYPE_FLAG]
    }

    pub fn path(&self) -> Vec<u8> {
        let (prefix, name) = (until_nul(&self.0[PREFIX]), until_nul(&self.0[NAME]));
        // GNU's magic ends in a space, and its header keeps other things where POSIX has the prefix.
        if &self.0[MAGIC] == b"ustar\0" && !prefix.is_empty() {
            [prefix, b"/", name].concat()
        } else {
            name.to_vec()
        }
    }

    pub fn link_target(&self) -> Vec<u8> {
        until_nul(&self.0[LINK_NAME]).to_vec()
    }

    pub fn number<T: TryFrom<i128>>(&self, field: Range<usize>) -> Option<T> {
        number(&self.0[field])
    }
}

/// Parses a field of at most 12 bytes: octal text, or big-endian two's complement after a marker bit.
pub(super) fn number<T: TryFrom<i128>>(field: &[u8]) -> Option<T> {
    let value = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            let sign_extended = i128::from((first << 1).cast_signed() >> 1);
            rest.iter().fold(sign_extended, |value, &byte| value << 8 | i128::from(byte))
        }
        _ => until_nul(field)
            .trim_ascii()
            .iter()
            .try_fold(0, |value, &digit| Some(value << 3 | i128::from(char::from(digit).to_digit(8)?)))?,
    };
    value.try_into().ok()
}

pub(super) fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len())]
}
