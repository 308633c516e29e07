//! A file's description.

use std::collections::BTreeMap;

use dsec_proto::message::{FileInfo, Pair};
use serde::Serialize;

use crate::e2b::json::timestamp;
use crate::e2b::users::Names;

/// How the extended attributes begin that are a file's metadata.
pub const METADATA_PREFIX: &str = "user.e2b.";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    path: String,
    size: u64,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    metadata: BTreeMap<String, String>,
}

impl Entry {
    /// A link has the type and the mode of what it leads to, if anything is there.
    pub fn new(file: FileInfo, names: &Names) -> Self {
        let mode = file.target_mode.unwrap_or(file.mode);
        let unprefixed = |Pair { name, value }| Some((name.strip_prefix(METADATA_PREFIX)?.to_owned(), value));
        Self {
            name: name_of(&file.path).into(),
            kind: match mode & libc::S_IFMT {
                libc::S_IFREG => "FILE_TYPE_FILE",
                libc::S_IFDIR => "FILE_TYPE_DIRECTORY",
                libc::S_IFLNK => "FILE_TYPE_SYMLINK",
                _ => "FILE_TYPE_UNSPECIFIED",
            },
            path: file.path,
            size: file.size_bytes,
            mode: mode & 0o777,
            permissions: permissions(file.mode),
            owner: names.users.get(&file.uid).cloned().unwrap_or_else(|| file.uid.to_string()),
            group: names.groups.get(&file.gid).cloned().unwrap_or_else(|| file.gid.to_string()),
            modified_time: timestamp(file.modified_unix_ns / 1000),
            symlink_target: file.link_target,
            metadata: file.xattrs.into_iter().filter_map(unprefixed).collect(),
        }
    }
}

pub fn name_of(path: &str) -> &str {
    path.rsplit('/').find(|name| !name.is_empty()).unwrap_or(path)
}

/// With the letters that Go has for the kinds of file.
fn permissions(mode: u32) -> String {
    let kind = match mode & libc::S_IFMT {
        libc::S_IFDIR => 'd',
        libc::S_IFLNK => 'L',
        libc::S_IFIFO => 'p',
        libc::S_IFSOCK => 'S',
        libc::S_IFBLK | libc::S_IFCHR => 'D',
        _ => '-',
    };
    let bits = "rwxrwxrwx"
        .char_indices()
        .map(|(index, letter)| if mode & (0o400 >> index) == 0 { '-' } else { letter });
    [kind].into_iter().chain(bits).collect()
}
