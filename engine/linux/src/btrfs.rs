//! Subvolumes with size limits, snapshots of them, and the space that they take of the device.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use linux_raw_sys::btrfs::{
    BTRFS_BALANCE_METADATA, BTRFS_DEV_EXTENT_KEY, BTRFS_DEV_TREE_OBJECTID, BTRFS_QGROUP_LIMIT_MAX_RFER,
    BTRFS_QUOTA_CTL_ENABLE_SIMPLE_QUOTA, BTRFS_ROOT_ITEM_KEY, BTRFS_ROOT_TREE_OBJECTID, BTRFS_SUBVOL_RDONLY,
    btrfs_dev_extent, btrfs_ioctl_balance_args, btrfs_ioctl_fs_info_args, btrfs_ioctl_get_subvol_info_args,
    btrfs_ioctl_qgroup_create_args, btrfs_ioctl_qgroup_limit_args, btrfs_ioctl_quota_ctl_args,
    btrfs_ioctl_search_args, btrfs_ioctl_search_header, btrfs_ioctl_vol_args, btrfs_ioctl_vol_args_v2,
    fstrim_range,
};
use linux_raw_sys::ioctl::{
    BTRFS_IOC_BALANCE_V2, BTRFS_IOC_FS_INFO, BTRFS_IOC_GET_SUBVOL_INFO, BTRFS_IOC_QGROUP_CREATE,
    BTRFS_IOC_QGROUP_LIMIT, BTRFS_IOC_QUOTA_CTL, BTRFS_IOC_SNAP_CREATE_V2, BTRFS_IOC_SNAP_DESTROY,
    BTRFS_IOC_SUBVOL_CREATE, BTRFS_IOC_TREE_SEARCH, FITRIM,
};

use crate::ioctl::{ioctl, query, set_text};
use crate::{Context, Result};

/// Simple quotas charge an extent to the subvolume that wrote it, so their cost does not grow with
/// the number of subvolumes as that of full quota groups does.
pub fn enable_simple_quotas(filesystem: impl AsFd) -> Result<()> {
    let fill = |args: &mut btrfs_ioctl_quota_ctl_args| args.cmd = BTRFS_QUOTA_CTL_ENABLE_SIMPLE_QUOTA.into();
    // SAFETY: the request takes this structure of integers.
    unsafe { ioctl(filesystem, BTRFS_IOC_QUOTA_CTL, fill) }.map(drop).step("enable btrfs simple quotas")
}

pub fn create_subvolume(parent: impl AsFd, name: &str) -> Result<()> {
    let fill = |args: &mut btrfs_ioctl_vol_args| set_text(&mut args.name, name);
    // SAFETY: the request takes this structure of an integer and a name.
    unsafe { ioctl(parent, BTRFS_IOC_SUBVOL_CREATE, fill) }.map(drop).step("create a subvolume")
}

/// Makes a copy that shares its blocks. It waits for the subvolume's own unwritten data, not for that
/// of others, and for one commit.
pub fn snapshot_subvolume(
    subvolume: impl AsFd,
    parent: impl AsFd,
    name: &str,
    is_writable: bool,
) -> Result<()> {
    let fill = |args: &mut btrfs_ioctl_vol_args_v2| {
        args.fd = subvolume.as_fd().as_raw_fd().into();
        args.flags = if is_writable { 0 } else { BTRFS_SUBVOL_RDONLY.into() };
        // SAFETY: the union is all zeros, which is a valid name.
        set_text(unsafe { &mut args.__bindgen_anon_2.name }, name);
    };
    // SAFETY: the request takes this structure, whose one pointer stays null.
    unsafe { ioctl(parent, BTRFS_IOC_SNAP_CREATE_V2, fill) }.map(drop).step("snapshot a subvolume")
}

/// Returns at once, however much the subvolume holds. The kernel frees its space in the background.
pub fn delete_subvolume(parent: impl AsFd, name: &str) -> Result<()> {
    let fill = |args: &mut btrfs_ioctl_vol_args| set_text(&mut args.name, name);
    // SAFETY: the request takes this structure of an integer and a name.
    unsafe { ioctl(parent, BTRFS_IOC_SNAP_DESTROY, fill) }.map(drop).step("delete a subvolume")
}

pub fn limit_subvolume(subvolume: impl AsFd, limit_bytes: u64) -> Result<()> {
    let fill = |args: &mut btrfs_ioctl_qgroup_limit_args| {
        args.lim.flags = BTRFS_QGROUP_LIMIT_MAX_RFER.into();
        args.lim.max_rfer = limit_bytes;
    };
    // SAFETY: the request takes this structure of integers.
    unsafe { ioctl(subvolume, BTRFS_IOC_QGROUP_LIMIT, fill) }.map(drop).step("limit a subvolume")
}

/// The bytes that count against a subvolume's limit, with those that are not yet written.
pub fn charged_bytes(subvolume: impl AsFd + Copy) -> io::Result<u64> {
    // SAFETY: the request takes this structure of integers.
    let part: btrfs_ioctl_get_subvol_info_args =
        unsafe { query(subvolume, BTRFS_IOC_GET_SUBVOL_INFO, |_| ()) }?;
    let group = figures(subvolume)?.join(format!("qgroups/0_{}", part.treeid));
    let read = |name| Figure(File::open(group.join(name))?).read();
    ["referenced", "rsv_data", "rsv_meta_pertrans", "rsv_meta_prealloc"].into_iter().map(read).sum()
}

/// Removes the quota groups of deleted subvolumes. Linux 6.8 removes none by itself. Later kernels keep one if a
/// snapshot still shares blocks that were charged to it, and never look at it again.
pub fn remove_stale_quota_groups(filesystem: impl AsFd + Copy) -> io::Result<()> {
    let is_deleted = |id: u64| {
        let fill = |args: &mut btrfs_ioctl_search_args| {
            let key = &mut args.key;
            (key.tree_id, key.min_objectid, key.max_objectid) = (BTRFS_ROOT_TREE_OBJECTID.into(), id, id);
            (key.min_type, key.max_type) = (BTRFS_ROOT_ITEM_KEY, BTRFS_ROOT_ITEM_KEY);
            (key.max_offset, key.max_transid, key.nr_items) = (u64::MAX, u64::MAX, 1);
        };
        // SAFETY: the request takes this structure of integers and bytes.
        unsafe { query(filesystem, BTRFS_IOC_TREE_SEARCH, fill) }.is_ok_and(|found| found.key.nr_items == 0)
    };
    for group in figures(filesystem)?.join("qgroups").read_dir()? {
        let id = group?.file_name().to_str().and_then(|name| name.strip_prefix("0_")?.parse().ok());
        if let Some(id) = id.filter(|id| is_deleted(*id)) {
            let fill = |args: &mut btrfs_ioctl_qgroup_create_args| args.qgroupid = id;
            // SAFETY: the request takes this structure of integers. It fails while blocks are still charged to the
            // group.
            let _ = unsafe { ioctl(filesystem, BTRFS_IOC_QGROUP_CREATE, fill) };
        }
    }
    Ok(())
}

/// A number that the kernel keeps about a file system.
#[derive(Debug)]
pub struct Figure(File);

impl Figure {
    /// The bytes of data that waits to be written, and of that on its way. `statfs` counts both as free.
    pub fn promised_bytes(filesystem: impl AsFd) -> io::Result<[Self; 2]> {
        let data = figures(filesystem)?.join("allocation/data");
        Ok([Self(File::open(data.join("bytes_may_use"))?), Self(File::open(data.join("bytes_reserved"))?)])
    }

    pub fn read(&self) -> io::Result<u64> {
        let mut text = [0; 32];
        let length = rustix::io::pread(&self.0, &mut text, 0)?;
        String::from_utf8_lossy(&text[..length]).trim().parse().map_err(io::Error::other)
    }
}

fn figures(filesystem: impl AsFd) -> io::Result<PathBuf> {
    // SAFETY: the request takes this structure of integers.
    let about: btrfs_ioctl_fs_info_args = unsafe { query(filesystem, BTRFS_IOC_FS_INFO, |_| ()) }?;
    let hex = format!("{:032x}", u128::from_be_bytes(about.fsid));
    let uuid = [0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &hex[digits]).join("-");
    Ok(PathBuf::from("/sys/fs/btrfs").join(uuid))
}

/// Where the last chunk on a file system's one device ends. btrfs takes a chunk before it accepts the write that
/// needs it, and takes the lowest place that is free.
pub fn end_of_chunks(filesystem: impl AsFd + Copy) -> Result<u64> {
    const HEADER: usize = size_of::<btrfs_ioctl_search_header>();
    const ITEM: usize = HEADER + size_of::<btrfs_dev_extent>();
    let mut end = 0;
    loop {
        let fill = |args: &mut btrfs_ioctl_search_args| {
            let key = &mut args.key;
            (key.tree_id, key.min_objectid, key.max_objectid) = (BTRFS_DEV_TREE_OBJECTID.into(), 1, 1);
            (key.min_type, key.max_type) = (BTRFS_DEV_EXTENT_KEY, BTRFS_DEV_EXTENT_KEY);
            (key.min_offset, key.max_offset, key.max_transid, key.nr_items) =
                (end, u64::MAX, u64::MAX, u32::MAX);
        };
        // SAFETY: the request takes this structure of integers and bytes.
        let found =
            unsafe { query(filesystem, BTRFS_IOC_TREE_SEARCH, fill) }.step("list the chunks of a disk")?;
        let Some(last) = (found.key.nr_items as usize).checked_sub(1) else { return Ok(end) };
        let field = |at: usize| {
            u64::from_le_bytes(std::array::from_fn(|byte| found.buf[last * ITEM + at + byte].cast_unsigned()))
        };
        end = field(std::mem::offset_of!(btrfs_ioctl_search_header, offset))
            + field(HEADER + std::mem::offset_of!(btrfs_dev_extent, length));
    }
}

/// Moves all metadata to new chunks, which are of the full size.
pub fn balance_metadata(filesystem: impl AsFd) -> Result<()> {
    let fill = |args: &mut btrfs_ioctl_balance_args| args.flags = BTRFS_BALANCE_METADATA.into();
    // SAFETY: the request takes this structure of integers.
    unsafe { ioctl(filesystem, BTRFS_IOC_BALANCE_V2, fill) }.map(drop).step("move a disk's metadata")
}

/// Discards the parts of the device that chunks have left. btrfs keeps new chunks out of the way meanwhile.
pub fn discard_outside_chunks(filesystem: impl AsFd) -> Result<()> {
    // The range selects among chunks, and none is this far out.
    let fill = |range: &mut fstrim_range| (range.start, range.len) = (1 << 62, 1 << 20);
    // SAFETY: the request takes this structure of integers.
    unsafe { ioctl(filesystem, FITRIM, fill) }.map(drop).step("trim a disk")
}
