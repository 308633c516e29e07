//! Mounts as descriptors. One that is dropped before it is attached leaves nothing behind.

use std::fmt::Display;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::{self as sys, FsMountFlags, FsOpenFlags, MoveMountFlags, OpenTreeFlags};

use crate::error::checked;
use crate::{Context, Result};

pub use rustix::mount::MountAttrFlags as Attributes;

/// No set-id programs, no devices and no programs at all.
pub const INERT: Attributes =
    Attributes::MOUNT_ATTR_NOSUID.union(Attributes::MOUNT_ATTR_NODEV).union(Attributes::MOUNT_ATTR_NOEXEC);

pub const READ_ONLY: Attributes = INERT.union(Attributes::MOUNT_ATTR_RDONLY);

/// A file system that is being configured.
#[derive(Debug)]
pub struct Filesystem {
    kind: &'static str,
    context: OwnedFd,
}

impl Filesystem {
    pub fn new(kind: &'static str) -> Result<Self> {
        let context =
            sys::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC).step(format_args!("use {kind} file systems"))?;
        Ok(Self { kind, context })
    }

    /// A file system with no device, named after its kind in the mount table as is customary.
    pub fn pseudo(kind: &'static str) -> Result<Self> {
        Self::new(kind)?.set("source", kind)
    }

    /// A new `/dev/pts`, whose terminals belong to `group`.
    pub fn terminals(group: u32, most: u32) -> Result<Mount> {
        let terminals = Self::pseudo("devpts")?.set("gid", group)?.set("max", most)?;
        let terminals = terminals.set("mode", "0620")?.set("ptmxmode", "0666")?;
        terminals.mount(Attributes::MOUNT_ATTR_NOSUID | Attributes::MOUNT_ATTR_NOEXEC)
    }

    /// A FUSE file system of a folder that any user may use, and the device from which to serve it.
    pub fn fuse() -> Result<(Self, File)> {
        let device = File::options().read(true).write(true).open("/dev/fuse").step("open /dev/fuse")?;
        let fuse = Self::pseudo("fuse")?.set("fd", device.as_raw_fd())?.set("rootmode", "40000")?;
        Ok((fuse.set("user_id", 0)?.set("group_id", 0)?.flag("allow_other")?, device))
    }

    pub fn set(self, key: &str, value: impl Display) -> Result<Self> {
        let outcome = sys::fsconfig_set_string(&self.context, key, value.to_string());
        self.explain(outcome, format_args!("set {key}={value} on"))?;
        Ok(self)
    }

    pub fn flag(self, key: &str) -> Result<Self> {
        self.explain(sys::fsconfig_set_flag(&self.context, key), format_args!("set {key} on"))?;
        Ok(self)
    }

    pub fn mount(self, attributes: Attributes) -> Result<Mount> {
        let outcome = sys::fsconfig_create(&self.context)
            .and_then(|()| sys::fsmount(&self.context, FsMountFlags::FSMOUNT_CLOEXEC, attributes));
        self.explain(outcome, "mount").map(Mount)
    }

    /// The kernel leaves its reason in the context, and that says more than `EINVAL`.
    fn explain<T>(&self, outcome: rustix::io::Result<T>, action: impl Display) -> Result<T> {
        outcome.or_else(|errno| {
            let mut log = [0; 256];
            let logged = rustix::io::read(&self.context, &mut log).ok().and_then(|length| log.get(2..length));
            let reason = logged.map(|text| format!(" ({})", String::from_utf8_lossy(text).trim_end()));
            Err(errno).step(format_args!("{action} {}{}", self.kind, reason.unwrap_or_default()))
        })
    }
}

/// The root of a mount, attached or not. It also serves as a directory to work in.
#[derive(Debug)]
pub struct Mount(OwnedFd);

impl Mount {
    /// A second view of `path`, without the mounts below it.
    pub fn bind(path: &Path, attributes: Attributes) -> Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let mount = Self(sys::open_tree(CWD, path, flags).step(format_args!("bind {path:?}"))?);
        mount.set_attributes(attributes, None).step(format_args!("restrict the view of {path:?}"))?;
        Ok(mount)
    }

    /// A second view of `path` and of the mounts below it, each as restricted as it is there.
    pub fn bind_all(path: &Path) -> Result<Self> {
        let flags =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
        sys::open_tree(CWD, path, flags).map(Self).step(format_args!("bind {path:?}"))
    }

    /// A second view of this attached, read-only mount, through which only its holder can write.
    pub fn writable_view(&self) -> Result<Self> {
        let flags =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
        let view = Self(sys::open_tree(&self.0, c"", flags).step("bind a mount")?);
        view.make_writable().map(|()| view)
    }

    pub fn make_writable(&self) -> Result<()> {
        self.change_attributes(Attributes::empty(), Attributes::MOUNT_ATTR_RDONLY, None, 0)
            .step("make a mount writable")
    }

    pub fn allow_devices(&self) -> Result<()> {
        self.change_attributes(Attributes::empty(), Attributes::MOUNT_ATTR_NODEV, None, 0)
            .step("allow devices in a mount")
    }

    /// As [`Self::bind`], from `folder`. A link at the end of `path` is not followed.
    pub fn bind_at(folder: impl AsFd, path: impl AsRef<Path>, attributes: Attributes) -> Result<Self> {
        let path = path.as_ref();
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let tree = sys::open_tree(folder, path, flags | OpenTreeFlags::AT_SYMLINK_NOFOLLOW);
        let mount = Self(tree.step(format_args!("bind {path:?}"))?);
        mount.set_attributes(attributes, None).step(format_args!("restrict the view of {path:?}"))?;
        Ok(mount)
    }

    /// As [`Self::bind`], for a path that may be hostile. It must have no link in it, and stay on the root's mount.
    pub fn bind_plainly(path: &str) -> Result<Self> {
        let plainly = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let flags =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
        rustix::fs::openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), plainly)
            .and_then(|found| sys::open_tree(found, c"", flags))
            .map(Self)
            .step(format_args!("bind {path:?}"))
    }

    /// The mount that is attached at `path`, so that it can be attached elsewhere instead.
    pub fn at(path: &str) -> Result<Self> {
        sys::open_tree(CWD, path, OpenTreeFlags::OPEN_TREE_CLOEXEC)
            .map(Self)
            .step(format_args!("find the mount at {path}"))
    }

    /// Shows each file's owner as the host id that `user_namespace` gives it.
    pub fn map_ids(&self, user_namespace: impl AsFd) -> Result<()> {
        self.set_attributes(Attributes::MOUNT_ATTR_IDMAP, Some(user_namespace.as_fd())).step("id-map a mount")
    }

    pub fn make_read_only(&self) -> Result<()> {
        self.set_attributes(Attributes::MOUNT_ATTR_RDONLY, None).step("make a mount read-only")
    }

    /// With the mounts below it.
    pub fn make_all_private(&self) -> Result<()> {
        self.change_attributes(Attributes::empty(), Attributes::empty(), None, libc::AT_RECURSIVE)
            .step("make mounts private")
    }

    pub fn attach(&self, target: impl AsRef<Path>) -> Result<()> {
        self.attach_at(CWD, target)
    }

    pub fn attach_at(&self, folder: impl AsFd, target: impl AsRef<Path>) -> Result<()> {
        let target = target.as_ref();
        sys::move_mount(&self.0, c"", folder, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
            .step(format_args!("mount on {target:?}"))
    }

    fn set_attributes(&self, set: Attributes, user_namespace: Option<BorrowedFd>) -> std::io::Result<()> {
        self.change_attributes(set, Attributes::empty(), user_namespace, 0)
    }

    fn change_attributes(
        &self,
        set: Attributes,
        clear: Attributes,
        user_namespace: Option<BorrowedFd>,
        flags: libc::c_int,
    ) -> std::io::Result<()> {
        let attributes = libc::mount_attr {
            attr_set: set.bits().into(),
            attr_clr: clear.bits().into(),
            // A view of a shared mount would pass on whatever is later mounted over it.
            propagation: libc::MS_PRIVATE,
            userns_fd: user_namespace.map_or(0, |fd| fd.as_raw_fd().cast_unsigned().into()),
        };
        let (fd, size) = (self.0.as_raw_fd(), size_of_val(&attributes));
        // SAFETY: the path is a C string, and the structure is of the size given. The kernel only reads both.
        checked(unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                fd,
                c"".as_ptr(),
                libc::AT_EMPTY_PATH | flags,
                &raw const attributes,
                size,
            )
        })
        .map(drop)
    }
}

impl AsFd for Mount {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Mount {
    fn from(root: OwnedFd) -> Self {
        Self(root)
    }
}

/// Makes a folder the caller's root and working directory.
pub fn enter_root(root: impl AsFd) -> Result<()> {
    rustix::process::fchdir(root).and_then(|()| rustix::process::chroot(".")).step("enter the root")
}
