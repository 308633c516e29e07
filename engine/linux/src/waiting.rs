//! What a sleeping thread waits for, going by the system call that it is in. It takes the right to trace the thread.
//!
//! The thread's memory is read, which can take any time. Whatever it holds there, the work is bounded.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::process::Pid;

/// Of a set of descriptors, no more are looked at.
const MAX_WATCHED: usize = 4096;

/// After a stop or a freeze, a `poll` goes on as `restart_syscall`, and so do sleeps and futexes. Only a `poll` has so
/// small a number, other than zero, as its second argument.
const MAX_RESTARTED_POLL: u64 = 8;

/// An epoll instance may watch another.
const MAX_DEPTH: u8 = 2;

const POLL_ENTRY_BYTES: usize = size_of::<libc::pollfd>();

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    /// Input would not wake it, as far as can be told.
    Elsewhere,
    /// It also watches other files.
    AmongOthers,
    Only,
}

/// Whether `thread` waits for input from the terminal at `path`.
pub fn for_input(thread: Pid, path: &Path) -> Wait {
    let call = fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap_or_default();
    let memory = |address, buffer: &mut [u8]| {
        File::open(format!("/proc/{thread}/mem")).and_then(|file| file.read_exact_at(buffer, address)).is_ok()
    };
    let mut watched = awaited_descriptors(&call, memory).unwrap_or_default();
    let (mut is_awaited, mut has_others) = (false, false);
    for _ in 0..=MAX_DEPTH {
        for fd in std::mem::take(&mut watched).into_iter().take(MAX_WATCHED) {
            // Unlike `stat`, this asks nothing of the file's own file system.
            let target = fs::read_link(format!("/proc/{thread}/fd/{fd}")).unwrap_or_default();
            if target != Path::new("anon_inode:[eventpoll]") {
                (is_awaited, has_others) = (is_awaited || target == path, has_others || target != path);
            } else if watched.len() < MAX_WATCHED {
                let entries = fs::read_to_string(format!("/proc/{thread}/fdinfo/{fd}")).unwrap_or_default();
                watched.extend(entries.lines().filter_map(epoll_entry).take(MAX_WATCHED));
            }
        }
    }
    match (is_awaited, has_others) {
        (false, _) => Wait::Elsewhere,
        (true, true) => Wait::AmongOthers,
        (true, false) => Wait::Only,
    }
}

/// Those whose input would end `call`, which is the text of `/proc/PID/syscall`. `memory` fills a buffer from an address.
pub fn awaited_descriptors(call: &str, memory: impl Fn(u64, &mut [u8]) -> bool) -> Option<Vec<u32>> {
    let mut words = call.split_whitespace();
    let number: libc::c_long = words.next()?.parse().ok()?;
    let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    let (first, second) = (argument()?, argument()?);
    // The kernel heeds only the low half of the register for an `int`.
    let int = |argument: u64| u32::try_from(argument & u64::from(u32::MAX)).ok();
    let count = |argument| usize::try_from(int(argument)?).ok().map(|count| count.min(MAX_WATCHED));
    let read = |address, length| {
        let mut bytes = vec![0; length];
        memory(address, &mut bytes).then_some(bytes)
    };
    let polled = || {
        let entries = read(first, count(second)? * POLL_ENTRY_BYTES)?;
        let for_input = |&[a, b, c, d, low, high, ..]: &[u8; POLL_ENTRY_BYTES]| {
            let fd = u32::try_from(i32::from_ne_bytes([a, b, c, d])).ok();
            fd.filter(|_| i16::from_ne_bytes([low, high]) & (libc::POLLIN | libc::POLLRDNORM) != 0)
        };
        Some(entries.as_chunks().0.iter().filter_map(for_input).collect())
    };
    match number {
        libc::SYS_read | libc::SYS_readv | libc::SYS_preadv2 | libc::SYS_splice => Some(vec![int(first)?]),
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2 => Some(vec![int(first)?]),
        libc::SYS_sendfile => Some(vec![int(second)?]),
        libc::SYS_select | libc::SYS_pselect6 => {
            let count = count(first)?;
            let set = read(second, count.div_ceil(8))?;
            Some((0..count).filter(|fd| set[fd / 8] & 1 << (fd % 8) != 0).flat_map(u32::try_from).collect())
        }
        libc::SYS_poll | libc::SYS_ppoll => polled(),
        libc::SYS_restart_syscall if second <= MAX_RESTARTED_POLL => polled(),
        _ => None,
    }
}

/// The descriptor in a line of an epoll instance's `fdinfo`, if it is watched for input.
fn epoll_entry(line: &str) -> Option<u32> {
    let ["tfd:", fd, "events:", events, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    fd.parse()
        .ok()
        .filter(|_| u32::from_str_radix(events, 16).is_ok_and(|it| it & libc::EPOLLIN.cast_unsigned() != 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn awaited(call: &str, held: &[u8]) -> Vec<u32> {
        let memory = |address, buffer: &mut [u8]| {
            held.get(..buffer.len())
                .filter(|_| address == 0x1000)
                .map(|it| buffer.copy_from_slice(it))
                .is_some()
        };
        awaited_descriptors(call, memory).unwrap_or_default()
    }

    #[test]
    fn only_what_is_watched_for_input_counts() {
        let entries =
            [[3, 0, 0, 0, 1, 0, 0, 0], [4, 0, 0, 0, 4, 0, 0, 0], [255, 255, 255, 255, 1, 0, 0, 0]].concat();
        assert_eq!(awaited("7 0x1000 0x3 0x0", &entries), [3]);
        assert_eq!(awaited("219 0x1000 0x3 0x0", &entries), [3]);
        assert_eq!(awaited("270 0xa 0x1000 0x0", &[1, 0b110]), [0, 9]);
        assert_eq!(awaited("0 0xffffffff00000005 0x1000 0x1", &[]), [5]);
        assert_eq!(epoll_entry("tfd:        7 events:       19 data: 7  pos:0"), Some(7));
        assert_eq!(epoll_entry("tfd:        7 events:       1c data: 7  pos:0"), None);
    }

    #[test]
    fn other_calls_wait_for_no_input() {
        for call in [
            "running",
            "-1 0x7ffc 0x401000",
            "1 0x0 0x1000",
            "219 0x1000 0x80",
            "23 0x0 0x0",
            "7 0x1 0x1",
            "",
        ] {
            assert!(awaited(call, &[1; 4096]).is_empty(), "{call}");
        }
    }
}
