//! Subvolumes with size limits, and snapshots of them.

use std::os::fd::{AsFd, AsRawFd};

use linux_raw_sys::btrfs::{
    BTRFS_QGROUP_LIMIT_MAX_RFER, BTRFS_QUOTA_CTL_ENABLE_SIMPLE_QUOTA, BTRFS_SUBVOL_RDONLY,
    btrfs_ioctl_fs_info_args, btrfs_ioctl_get_subvol_info_args, btrfs_ioctl_qgroup_limit_args,
    btrfs_ioctl_quota_ctl_args, btrfs_ioctl_vol_args, btrfs_ioctl_vol_args_v2,
};
use linux_raw_sys::ioctl::{
    BTRFS_IOC_FS_INFO, BTRFS_IOC_GET_SUBVOL_INFO, BTRFS_IOC_QGROUP_LIMIT, BTRFS_IOC_QUOTA_CTL,
    BTRFS_IOC_SNAP_CREATE_V2, BTRFS_IOC_SNAP_DESTROY, BTRFS_IOC_SUBVOL_CREATE,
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

/// Makes a read-only copy that shares its blocks. It waits for the subvolume's own unwritten data, not for that
/// of others, and for one commit.
pub fn snapshot_subvolume(subvolume: impl AsFd, parent: impl AsFd, name: &str) -> Result<()> {
    let fill = |args: &mut btrfs_ioctl_vol_args_v2| {
        args.fd = subvolume.as_fd().as_raw_fd().into();
        args.flags = BTRFS_SUBVOL_RDONLY.into();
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
pub fn charged_bytes(subvolume: impl AsFd + Copy) -> std::io::Result<u64> {
    // SAFETY: each request takes its structure of integers, zeroed.
    let (whole, part): (btrfs_ioctl_fs_info_args, btrfs_ioctl_get_subvol_info_args) =
        unsafe { (query(subvolume, BTRFS_IOC_FS_INFO)?, query(subvolume, BTRFS_IOC_GET_SUBVOL_INFO)?) };
    let hex = format!("{:032x}", u128::from_be_bytes(whole.fsid));
    let uuid = [0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &hex[digits]).join("-");
    let read = |name| {
        let text = std::fs::read_to_string(format!("/sys/fs/btrfs/{uuid}/qgroups/0_{}/{name}", part.treeid))?;
        text.trim().parse::<u64>().map_err(std::io::Error::other)
    };
    ["referenced", "rsv_data", "rsv_meta_pertrans", "rsv_meta_prealloc"].into_iter().map(read).sum()
}
