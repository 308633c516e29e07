//! PAX extended headers: records of the form `<length> <key>=<value>\n`.

use std::str::FromStr;

use crate::entry::{ACCESS_ACL, DEFAULT_ACL, Timestamp, Xattrs};

/// What a PAX header says about the entry after it.
#[derive(Default)]
pub(super) struct Pax {
    pub path: Option<Vec<u8>>,
    pub link_target: Option<Vec<u8>>,
    pub size_bytes: Option<u64>,
    pub uid: Option<u64>,
    pub gid: Option<u64>,
    pub mtime: Option<Timestamp>,
    pub xattrs: Xattrs,
    /// ACLs in text form, by the name of the xattr that each stands for.
    pub text_acls: Xattrs,
    pub sparse: Option<Sparse>,
}

#[derive(Default)]
pub(super) struct Sparse {
    pub version: (Option<u32>, Option<u32>),
    pub path: Option<Vec<u8>>,
    pub size_bytes: Option<u64>,
}

impl Pax {
    /// Splits by the stated lengths, never at newlines: a binary value may hold any byte.
    pub fn parse(mut records: &[u8]) -> Option<Self> {
        let mut pax = Self::default();
        while records.first().is_some_and(|&byte| byte != 0) {
            let (digits, _) = split_once(records, b' ')?;
            let (record, rest) = records.split_at_checked(decimal(digits)?)?;
            let (key, value) = split_once(record.get(digits.len() + 1..)?.strip_suffix(b"\n")?, b'=')?;
            pax.set(key, value)?;
            records = rest;
        }
        Some(pax)
    }

    fn set(&mut self, key: &[u8], value: &[u8]) -> Option<()> {
        if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
            self.xattrs.insert(unescape(name), value.to_vec());
        } else if let Some(key) = key.strip_prefix(b"GNU.sparse.") {
            let sparse = self.sparse.get_or_insert_default();
            match key {
                b"major" => sparse.version.0 = Some(decimal(value)?),
                b"minor" => sparse.version.1 = Some(decimal(value)?),
                b"name" => sparse.path = Some(value.to_vec()),
                b"realsize" => sparse.size_bytes = Some(decimal(value)?),
                _ => {}
            }
        } else if !value.is_empty() {
            match key {
                b"path" => self.path = Some(value.to_vec()),
                b"linkpath" => self.link_target = Some(value.to_vec()),
                b"size" => self.size_bytes = Some(decimal(value)?),
                b"uid" => self.uid = Some(decimal(value)?),
                b"gid" => self.gid = Some(decimal(value)?),
                b"mtime" => self.mtime = Some(timestamp(value)?),
                b"SCHILY.acl.access" => _ = self.text_acls.insert(ACCESS_ACL.to_vec(), value.to_vec()),
                b"SCHILY.acl.default" => _ = self.text_acls.insert(DEFAULT_ACL.to_vec(), value.to_vec()),
                _ => {}
            }
        }
        Some(())
    }
}

pub(super) fn decimal<T: FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn timestamp(text: &[u8]) -> Option<Timestamp> {
    let (whole, fraction) = split_once(text, b'.').unwrap_or((text, b""));
    let seconds: i64 = decimal(whole)?;
    let mut digits = fraction.iter().chain(&[b'0'; 9]).take(9);
    let nanoseconds = digits.try_fold(0, |sum, &digit| Some(sum * 10 + char::from(digit).to_digit(10)?))?;
    Some(if text.starts_with(b"-") && nanoseconds > 0 {
        Timestamp { seconds: seconds.checked_sub(1)?, nanoseconds: 1_000_000_000 - nanoseconds }
    } else {
        Timestamp { seconds, nanoseconds }
    })
}

/// A key cannot hold `=`, so GNU tar escapes it, and `%`, in xattr names.
fn unescape(mut name: &[u8]) -> Vec<u8> {
    let mut plain = Vec::with_capacity(name.len());
    loop {
        let (byte, rest) = match name {
            [b'%', b'3', b'D', rest @ ..] => (b'=', rest),
            [b'%', b'2', b'5', rest @ ..] => (b'%', rest),
            [byte, rest @ ..] => (*byte, rest),
            [] => return plain,
        };
        plain.push(byte);
        name = rest;
    }
}

fn split_once(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}
