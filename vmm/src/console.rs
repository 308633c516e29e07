//! Why a VM ended, and the end of its console. Both are in files, so that they outlast `SIGKILL` and an engine's restart.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use dsec_linux::{Context, Result};

use crate::folder::{CONSOLE, ENDING};

/// The file has the count of all bytes ever written, and then the ring.
const COUNT_BYTES: usize = size_of::<u64>();
const RING_BYTES: usize = (16 << 10) - COUNT_BYTES;
const MAX_LINE_BYTES: usize = 256;
const LINES_SHOWN: usize = 40;
const MAX_REASON_BYTES: u64 = 2048;

pub const GUEST_ENDED: &str = "its kernel has panicked or shut down";
pub const UNREADABLE: &str = "the host could not read a page of its layers or its snapshot";

/// The guest's serial output, kept a line at a time. Writing never fails: a full disk must not end a VM.
#[derive(Debug)]
pub struct Console {
    file: File,
    count: usize,
    line: Vec<u8>,
}

impl Console {
    pub(crate) fn create(folder: &Path) -> Result<Self> {
        let file = File::create_new(folder.join(CONSOLE)).step("create the console's file")?;
        Ok(Self { file, count: 0, line: Vec::new() })
    }

    fn keep_line(&mut self) -> io::Result<()> {
        let at = self.count % RING_BYTES;
        let (to_the_end, wrapped) = self.line.split_at(self.line.len().min(RING_BYTES - at));
        self.file.write_all_at(to_the_end, (COUNT_BYTES + at) as u64)?;
        self.file.write_all_at(wrapped, COUNT_BYTES as u64)?;
        self.count += self.line.len();
        self.file.write_all_at(&self.count.to_le_bytes(), 0)
    }
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for byte in bytes {
            self.line.push(*byte);
            if *byte == b'\n' || self.line.len() == MAX_LINE_BYTES {
                let _ = self.keep_line();
                self.line.clear();
            }
        }
        Ok(bytes.len())
    }

    /// Does nothing, since a UART flushes after each byte.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Ends the VM and its monitor, from any thread.
pub fn end(reason: impl Display) -> ! {
    // The lock is never released, so only the first reason is given.
    let mut ending = io::stderr().lock();
    let _ = ending.write_all(format!("{reason}\n").as_bytes());
    // SAFETY: ends the process at once, without handlers that other threads could race with.
    unsafe { libc::_exit(1) }
}

/// Both texts are bounded, and have no control characters but newlines. The guest chooses the console's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExitReport {
    /// `None` if the monitor was killed, or still runs.
    pub reason: Option<String>,
    pub console: String,
}

pub fn exit_report(folder: &Path) -> ExitReport {
    let read = |name, most| {
        let mut bytes = Vec::new();
        let _ = File::open(folder.join(name)).and_then(|file| file.take(most).read_to_end(&mut bytes));
        bytes
    };
    let reason = last_lines(&read(ENDING, MAX_REASON_BYTES));
    let mut file = read(CONSOLE, (COUNT_BYTES + RING_BYTES) as u64);
    let console = file.split_first_chunk_mut().map(|(count, ring)| {
        ring.rotate_left((usize::from_le_bytes(*count) % RING_BYTES).min(ring.len()));
        last_lines(ring)
    });
    ExitReport { reason: (!reason.is_empty()).then_some(reason), console: console.unwrap_or_default() }
}

/// Bounded, and with no control characters but newlines.
pub fn last_lines(bytes: &[u8]) -> String {
    let plain = anstream::adapter::strip_bytes(&bytes[bytes.len().saturating_sub(RING_BYTES)..]).into_vec();
    let text =
        String::from_utf8_lossy(&plain).replace(|letter: char| letter.is_control() && letter != '\n', "");
    let lines = text.lines().filter(|line| !line.is_empty()).collect::<Vec<_>>();
    lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n")
}

impl ExitReport {
    pub fn is_by_guest(&self) -> bool {
        self.reason.as_deref() == Some(GUEST_ENDED)
    }
}

impl Display for ExitReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.reason.as_deref().unwrap_or("the monitor was killed"))?;
        if self.console.is_empty() {
            Ok(())
        } else {
            write!(formatter, "; the console's last lines:\n{}", self.console)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_lines_are_kept_in_order_in_a_bounded_file() {
        let folder = tempfile::tempdir().unwrap();
        let mut console = Console::create(folder.path()).unwrap();
        for count in 1..=3000_usize {
            write!(console, "line\x1b[0m\x07 {count}\r\n").unwrap();
            if count < 3 || count % 20 == 0 {
                let lines = (count.saturating_sub(LINES_SHOWN)..count).map(|at| format!("line {}", at + 1));
                assert_eq!(exit_report(folder.path()).console, lines.collect::<Vec<_>>().join("\n"));
            }
        }
        assert_eq!(console.file.metadata().unwrap().len(), 16 << 10);
    }

    #[test]
    fn a_monitor_that_said_nothing_was_killed() {
        assert_eq!(exit_report(Path::new("/nonexistent")).to_string(), "the monitor was killed");
    }
}
