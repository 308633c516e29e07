//! What only the first process of a whole machine does: partitions, quotas, the clock, randomness and vsock.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use linux_raw_sys::general::{FS_XFLAG_PROJINHERIT, fsxattr};
use linux_raw_sys::ioctl::{BLKPG, FS_IOC_FSSETXATTR, RNDADDENTROPY, RNDRESEEDCRNG};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::error::checked;
use crate::ioctl::ioctl;
use crate::{Context, Result};

static IS_CLAIMED: AtomicBool = AtomicBool::new(false);

/// Declares the whole machine to be the caller's sandbox. Its commands then keep all that the real root has, and
/// a shortage of memory is always their own.
pub fn claim() {
    IS_CLAIMED.store(true, Ordering::Relaxed);
}

pub fn is_claimed() -> bool {
    IS_CLAIMED.load(Ordering::Relaxed)
}

/// Whether a block device has any in flight. A thread that waits for asynchronous ones does not show as blocked.
pub fn has_disk_requests() -> bool {
    let figures = std::fs::read_to_string("/proc/diskstats").unwrap_or_default();
    figures.lines().any(|device| device.split_whitespace().nth(11).is_some_and(|in_flight| in_flight != "0"))
}

/// Makes a partition that no table on the device has. Unlike a loop device, it keeps DAX.
pub fn add_partition(device: &File, number: u8, offset_bytes: u64, size_bytes: u64) -> Result<()> {
    const ADD: i32 = 1;
    #[repr(C)]
    struct Partition {
        start: u64,
        length: u64,
        number: i32,
        unused: [u8; 128],
    }
    #[repr(C)]
    struct Request<'a> {
        operation: i32,
        unused: [i32; 2],
        partition: &'a Partition,
    }
    let partition =
        Partition { start: offset_bytes, length: size_bytes, number: number.into(), unused: [0; _] };
    let request = Request { operation: ADD, unused: [0; _], partition: &partition };
    // SAFETY: these are `blkpg_ioctl_arg` and `blkpg_partition`, which the kernel only reads.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), BLKPG.into(), &raw const request) })
        .map(drop)
        .step(format_args!("add a partition of {size_bytes} bytes at {offset_bytes}"))
}

/// Limits all that is later made in `folder`, on a file system that enforces project quotas.
pub fn limit_folder(folder: &File, most_bytes: u64) -> Result<()> {
    const PROJECT: u32 = 1;
    const PROJECT_QUOTAS: i32 = 2;
    let assign = |attributes: &mut fsxattr| {
        (attributes.fsx_xflags, attributes.fsx_projid) = (FS_XFLAG_PROJINHERIT, PROJECT);
    };
    // SAFETY: the request takes an `fsxattr`, which holds only numbers.
    unsafe { ioctl(folder, FS_IOC_FSSETXATTR, assign) }.step("give a folder to a project")?;

    // SAFETY: a `dqblk` holds only numbers.
    let unset = unsafe { std::mem::zeroed() };
    let quota = libc::dqblk { dqb_bhardlimit: most_bytes >> 10, dqb_valid: libc::QIF_BLIMITS, ..unset };
    let command = libc::QCMD(libc::Q_SETQUOTA, PROJECT_QUOTAS);
    // SAFETY: the command takes a `dqblk`, and only reads it.
    checked(unsafe {
        libc::syscall(libc::SYS_quotactl_fd, folder.as_raw_fd(), command, PROJECT, &raw const quota)
    })
    .map(drop)
    .step("set the disk's quota")
}

pub fn set_wall_clock(since_epoch: Duration) -> Result<()> {
    let time = libc::timespec {
        tv_sec: since_epoch.as_secs().cast_signed(),
        tv_nsec: since_epoch.subsec_nanos().into(),
    };
    // SAFETY: the call only reads `time`.
    checked(unsafe { libc::clock_settime(libc::CLOCK_REALTIME, &raw const time) })
        .map(drop)
        .step("set the clock")
}

/// Every random byte from now on depends on `seed`. By itself the kernel would take a minute to use it.
pub fn reseed(seed: &[u8; 32]) -> Result<()> {
    #[repr(C)]
    struct Entropy {
        bits: i32,
        length: i32,
        bytes: [u8; 32],
    }
    let random = File::open("/dev/urandom").step("open /dev/urandom")?;
    let add = |entropy: &mut Entropy| *entropy = Entropy { bits: 256, length: 32, bytes: *seed };
    // SAFETY: the first request takes a `rand_pool_info` with the bytes that it counts, and the second nothing.
    unsafe { ioctl(&random, RNDADDENTROPY, add).and_then(|_| ioctl(&random, RNDRESEEDCRNG, |()| ())) }
        .map(drop)
        .step("reseed the kernel's randomness")
}

const VSOCK_ADDRESS_BYTES: libc::socklen_t = 16;
const _: () = assert!(size_of::<libc::sockaddr_vm>() == VSOCK_ADDRESS_BYTES as usize);

fn vsock_address(svm_port: u32) -> libc::sockaddr_vm {
    let svm_family = AddressFamily::VSOCK.as_raw();
    libc::sockaddr_vm {
        svm_family,
        svm_reserved1: 0,
        svm_port,
        svm_cid: libc::VMADDR_CID_ANY,
        svm_zero: [0; _],
    }
}

pub fn bind_vsock(port: u32) -> Result<OwnedFd> {
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)
        .step("open a vsock")?;
    let address = vsock_address(port);
    // SAFETY: the address is of the length given, and is only read.
    checked(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), VSOCK_ADDRESS_BYTES) })
        .map(|_| socket)
        .step("bind a vsock")
}

/// Whether `socket` is a vsock whose peer is not the host.
pub fn is_vsock_from_guest(socket: impl AsFd) -> io::Result<bool> {
    let (mut peer, mut length) = (vsock_address(0), VSOCK_ADDRESS_BYTES);
    // SAFETY: the kernel writes at most `length` bytes, and any bytes are a valid address.
    checked(unsafe {
        libc::getpeername(socket.as_fd().as_raw_fd(), (&raw mut peer).cast(), &raw mut length)
    })?;
    Ok(peer.svm_family == AddressFamily::VSOCK.as_raw() && peer.svm_cid != libc::VMADDR_CID_HOST)
}
