//! Arbitrary archives, each with the tree that unpacking it must give.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rustix::fs::{major, makedev, minor};
use tar::EntryType;

use crate::archives::{Tar, header, noise};
use crate::kernel::{Content, Snapshot, Stat};

#[derive(Clone, Debug)]
pub struct Member {
    prefix: &'static str,
    path: PathBuf,
    kind: EntryType,
    stat: Stat,
    link_to: Index,
    pax_names: bool,
}

pub fn members(max: usize) -> impl Strategy<Value = Vec<Member>> {
    let prefix = select(&["", "./", "/", ".//"][..]);
    let path = vec(name(), 1..4).prop_map(PathBuf::from_iter);
    let member = (prefix, path, inode(), any::<Index>(), any::<bool>()).prop_map(
        |(prefix, path, (kind, stat), link_to, pax_names)| Member {
            prefix,
            path,
            kind,
            stat,
            link_to,
            pax_names,
        },
    );
    vec(member, 1..max)
}

/// Mostly from a small set, so that entries nest and replace each other. Some sort before `.`.
fn name() -> impl Strategy<Value = OsString> {
    let any_byte = (1..=255u8).prop_map(|byte| if b"/.".contains(&byte) { b'_' } else { byte });
    prop_oneof![
        3 => select(&["a", "b", "#", "-x", "...", ".wh.a", "é"][..]).prop_map(OsString::from),
        1 => vec(any_byte, 1..=255).prop_map(|bytes| OsStr::from_bytes(&bytes).into()),
    ]
}

fn inode() -> impl Strategy<Value = (EntryType, Stat)> {
    let of = |kind, mode, content, device| {
        (kind, Stat { mode, content: Content(content), device, ..Stat::default() })
    };
    let size = prop_oneof![8 => 0..100usize, 4 => 4095..=4097usize, 1 => 250_000..300_000usize];
    let target_size = prop_oneof![1..200usize, 3900..=4095usize];
    let device = || (0..0x1000u32, 0..0x10_0000u32).prop_map(|(major, minor)| makedev(major, minor));
    let bare = prop_oneof![
        4 => size.prop_map(move |size| of(EntryType::Regular, 0o100_000, noise(size), 0)),
        3 => Just(of(EntryType::Directory, 0o040_000, vec![], 0)),
        2 => Just(of(EntryType::Link, 0, vec![], 0)),
        2 => target_size.prop_map(move |size| of(EntryType::Symlink, 0o120_777, vec![b't'; size], 0)),
        1 => device().prop_map(move |device| of(EntryType::Char, 0o020_000, vec![], device)),
        1 => device().prop_map(move |device| of(EntryType::Block, 0o060_000, vec![], device)),
        1 => Just(of(EntryType::Fifo, 0o010_000, vec![], 0)),
    ];
    let id = || prop_oneof![0..65_536u32, dsec_image::MAX_ID..dsec_image::MAX_ID + 2, any::<u32>()];
    let mtime = (-(1i64 << 34)..1 << 34, prop_oneof![Just(0), 0..1_000_000_000i64]);
    let value = prop_oneof![4 => 0..40usize, 1 => 3900..9000usize].prop_map(noise);
    let xattrs = btree_map("(user|trusted|security)\\.[a-z]{1,5}", value, 0..3);
    (bare, 0..0o10_000u32, (id(), id()), mtime, xattrs).prop_map(
        |((kind, stat), mode, owner, mtime, xattrs)| {
            // Linux shows `user.` xattrs only on files and directories.
            let visible = |name: &str| kind.is_file() || kind.is_dir() || !name.starts_with("user.");
            let xattrs = xattrs.into_iter().filter(|(name, _)| visible(name));
            let xattrs = xattrs.map(|(name, value)| (name.into(), value)).collect();
            let mode = if kind.is_symlink() { stat.mode } else { stat.mode | mode };
            (kind, Stat { mode, owner, mtime, xattrs, ..stat })
        },
    )
}

/// Leaves out the members that cannot be unpacked where they come.
pub fn archive_and_tree(members: &[Member]) -> (Vec<u8>, Snapshot) {
    const IMPLIED: usize = usize::MAX;
    let is_directory = |inode: usize| inode == IMPLIED || members[inode].kind.is_dir();
    let mut tar = Tar::default().extension(EntryType::XGlobalHeader, b"12 comment=\n");
    // Which member made the inode at each path.
    let mut tree = BTreeMap::from([(PathBuf::new(), IMPLIED)]);
    for (mut inode, member) in members.iter().enumerate() {
        let parents = || member.path.ancestors().skip(1);
        let linkable: Vec<_> = tree.iter().filter(|&(_, &inode)| !is_directory(inode)).collect();
        if linkable.iter().any(|(path, _)| parents().any(|parent| parent == *path)) {
            continue;
        }
        tar = match member.kind {
            EntryType::Link if linkable.is_empty() => continue,
            EntryType::Link => {
                let &(target, &linked) = member.link_to.get(&linkable);
                inode = linked;
                member.append(tar, target.as_os_str().as_bytes(), b"")
            }
            EntryType::Symlink => member.append(tar, &member.stat.content.0, b""),
            _ => member.append(tar, b"", &member.stat.content.0),
        };
        if !is_directory(inode) {
            tree.retain(|path, _| !path.starts_with(&member.path));
        }
        for parent in parents() {
            tree.entry(parent.into()).or_insert(IMPLIED);
        }
        tree.insert(member.path.clone(), inode);
    }

    let mut first_names: HashMap<usize, &Path> = HashMap::new();
    let mapped = |id| if id > dsec_image::MAX_ID { 65_534 } else { id };
    let expected = tree.iter().map(|(path, &inode)| {
        let stat = match members.get(inode) {
            None => Stat { mode: 0o040_755, first_name: path.clone(), ..Stat::default() },
            Some(Member { stat, .. }) => Stat {
                owner: (mapped(stat.owner.0), mapped(stat.owner.1)),
                first_name: first_names.entry(inode).or_insert(path).to_path_buf(),
                ..stat.clone()
            },
        };
        (path.clone(), stat)
    });
    (tar.finish(), expected.collect())
}

impl Member {
    fn append(&self, tar: Tar, target: &[u8], data: &[u8]) -> Tar {
        let Stat { mode, owner: (uid, gid), mtime: (seconds, nanoseconds), device, .. } = self.stat;
        let path = [self.prefix.as_bytes(), self.path.as_os_str().as_bytes()].concat();
        let mut header = header(self.kind, mode);
        header.set_device_major(major(device)).unwrap();
        header.set_device_minor(minor(device)).unwrap();
        let mut records: Vec<(String, Vec<u8>)> = Vec::new();
        let mut record = |key: &str, value: &[u8]| records.push((key.into(), value.into()));
        for (name, value) in &self.stat.xattrs {
            record(&format!("SCHILY.xattr.{}", name.display()), value);
        }
        match (seconds, nanoseconds) {
            (0.., 0) => header.set_mtime(seconds.cast_unsigned()),
            (..0, 0) => header.as_old_mut().mtime.copy_from_slice(&i128::from(seconds).to_be_bytes()[4..]),
            (0.., _) => record("mtime", format!("{seconds}.{nanoseconds:09}").as_bytes()),
            _ => record("mtime", format!("-{}.{:09}", -seconds - 1, 1_000_000_000 - nanoseconds).as_bytes()),
        }
        if self.pax_names {
            record("path", &path);
            record("linkpath", target);
            record("uid", uid.to_string().as_bytes());
            record("gid", gid.to_string().as_bytes());
            record("size", data.len().to_string().as_bytes());
            tar.pax(&records).raw(header, data)
        } else {
            header.set_uid(uid.into());
            header.set_gid(gid.into());
            tar.pax(&records).entry(header, &path, target, data)
        }
    }
}
