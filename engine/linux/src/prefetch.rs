//! Bringing another process's memory back from swap, in large reads instead of one fault after another.

use std::fs::File;
use std::io::{self, BufRead};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use linux_raw_sys::general::{PAGE_IS_SWAPPED, page_region, pm_scan_arg};
use rustix::process::{Pid, PidfdFlags};

use crate::error::checked;

const PAGE_BYTES: u64 = 4096;
/// Where a process's addresses end, unless it asks for more.
const ADDRESSES_END: u64 = (1 << 47) - PAGE_BYTES;

/// The most ranges that one system call takes.
const MAX_RANGES: usize = 1024;
/// One batch is mapped while the next is read.
const BATCH_PAGES: u64 = 8192;

const PAGEMAP_SCAN: libc::Ioctl = libc::_IOWR::<pm_scan_arg>(b'f' as u32, 16);

/// Returns once the pages are mapped again. A page that was only read into the swap cache would outlast a
/// process that ended meanwhile, and a cgroup that may not swap could never free it.
pub(crate) fn swap_in(pid: Pid, is_wanted: impl Fn() -> bool) -> io::Result<()> {
    let process = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    let pagemap = File::open(format!("/proc/{pid}/pagemap"))?;
    let (mut address, mut reading) = (0, Vec::new());
    while address < ADDRESSES_END && is_wanted() {
        let swapped = find_swapped(&pagemap, &mut address)?;
        start_reading(&process, &swapped);
        touch(pid, &std::mem::replace(&mut reading, swapped));
    }
    touch(pid, &reading);
    read_shared(pid, &process)
}

/// The next batch at or after `address`, which moves past it.
fn find_swapped(pagemap: &File, address: &mut u64) -> io::Result<Vec<Range<u64>>> {
    let mut found = vec![page_region { start: 0, end: 0, categories: 0 }; MAX_RANGES];
    let mut scan = pm_scan_arg {
        size: size_of::<pm_scan_arg>() as u64,
        flags: 0,
        start: *address,
        end: ADDRESSES_END,
        walk_end: 0,
        vec: found.as_mut_ptr().expose_provenance() as u64,
        vec_len: MAX_RANGES as u64,
        max_pages: BATCH_PAGES,
        category_inverted: 0,
        category_mask: PAGE_IS_SWAPPED.into(),
        category_anyof_mask: 0,
        return_mask: PAGE_IS_SWAPPED.into(),
    };
    // SAFETY: the kernel writes to `scan`, and at most `vec_len` regions to `found`.
    let count = checked(unsafe { libc::ioctl(pagemap.as_raw_fd(), PAGEMAP_SCAN, &raw mut scan) })?;
    *address = if count == 0 { ADDRESSES_END } else { scan.walk_end };
    Ok(found[..count.unsigned_abs() as usize].iter().map(|region| region.start..region.end).collect())
}

/// Shared memory that is in swap leaves no mark in a page table, so it is found by its mapping's figures.
fn read_shared(pid: Pid, process: &OwnedFd) -> io::Result<()> {
    let mut mapping = None;
    for line in io::BufReader::new(File::open(format!("/proc/{pid}/smaps"))?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let mut words = line.split_whitespace();
        match (words.next(), words.next()) {
            (Some("Swap:"), Some(kilobytes)) if kilobytes != "0" => {
                start_reading(process, mapping.as_slice())
            }
            (Some(first), Some(permissions)) if !first.ends_with(':') => {
                let address = |text| u64::from_str_radix(text, 16).ok();
                let addresses = first.split_once('-').filter(|_| permissions.ends_with('s'));
                mapping = addresses.and_then(|(start, end)| Some(address(start)?..address(end)?));
            }
            _ => {}
        }
    }
    Ok(())
}

/// Only advice, so a refusal costs nothing but time.
fn start_reading(process: &OwnedFd, ranges: &[Range<u64>]) {
    let ranges: Vec<_> = ranges.iter().map(|range| remote(range.start, range.end - range.start)).collect();
    // SAFETY: the kernel only reads the list, whose addresses are in the other process.
    unsafe {
        let (process, advice) = (process.as_raw_fd(), libc::MADV_WILLNEED);
        libc::syscall(libc::SYS_process_madvise, process, ranges.as_ptr(), ranges.len(), advice, 0)
    };
}

/// Reads a byte of each page. A page that the process may not read ends its part of the list.
fn touch(pid: Pid, ranges: &[Range<u64>]) {
    let pages = ranges.iter().flat_map(|range| range.start / PAGE_BYTES..range.end / PAGE_BYTES);
    let pages: Vec<_> = pages.map(|page| remote(page * PAGE_BYTES, 1)).collect();
    let mut bytes = [0_u8; MAX_RANGES];
    let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    for part in pages.chunks(MAX_RANGES) {
        // SAFETY: the kernel writes only within `bytes`. The other addresses are in the other process.
        unsafe { libc::process_vm_readv(pid.as_raw_pid(), &local, 1, part.as_ptr(), part.len() as u64, 0) };
    }
}

#[expect(clippy::cast_possible_truncation, reason = "addresses have 64 bits")]
fn remote(address: u64, length: u64) -> libc::iovec {
    libc::iovec { iov_base: std::ptr::without_provenance_mut(address as usize), iov_len: length as usize }
}
