//! The terminal of a session's interactive command, and what is yet to be typed into it.
//!
//! Input is typed a line at a time, each when the command waits. Typed ahead, a line could be thrown away by a prompt
//! that wants only fresh input, or be cut short in a mode that its reader does not use.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use dsec_linux::terminal::Terminal;
use dsec_proto::limits::MAX_TYPED_BYTES;
use dsec_proto::message::TerminalSize;
use dsec_proto::{Fault, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{QueueSelector, tcflush};

use crate::pipe::Pipe;
use crate::process::exhausted;
use crate::streams::{Output, remainder};
use crate::terminal;

/// Wide and tall, so that few lines are wrapped and few pages held back.
const SIZE: TerminalSize = TerminalSize { rows: 1000, columns: 1000 };

/// Linux drops what a line has beyond 4,095 bytes, so a longer one is handed over in parts.
const PART_BYTES: usize = 2048;

/// Input comes a part at a time, so more than this is the command's own doing.
const MAX_FLUSHES: usize = 8;

const CTRL_C: u8 = 3;
const CTRL_D: u8 = 4;

#[derive(Debug)]
pub struct Keyboard {
    terminal: Terminal,
    outer: Pipe,
    /// Until the command has ended, since its output ends only once this is closed.
    inner: RefCell<Option<OwnedFd>>,
    path: String,
    untyped: RefCell<VecDeque<u8>>,
    /// Of a line that has not ended, which the kernel holds back.
    held_bytes: Cell<usize>,
}

/// What is left to do for input that has been typed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Typed {
    Text,
    /// The command must be sent `SIGINT`.
    Interrupt,
}

impl Keyboard {
    /// With the terminal's output.
    pub fn open() -> Result<(Self, Output)> {
        let (terminal, inner) = terminal::open(&SIZE)?;
        terminal.make_plain().map_err(Fault::internal)?;
        let path =
            std::fs::read_link(format!("/proc/self/fd/{}", inner.as_raw_fd())).map_err(Fault::internal)?;
        let outer = || terminal.as_fd().try_clone_to_owned().map_err(exhausted);
        let output = Output::new((outer()?, inner.try_clone().map_err(exhausted)?))?;
        let (outer, path) = (Pipe::new(outer()?).map_err(exhausted)?, path.to_string_lossy().into_owned());
        let (untyped, held_bytes) = Default::default();
        Ok((Self { terminal, outer, inner: Some(inner).into(), path, untyped, held_bytes }, output))
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn give_to(&self, uid: u32) -> Result<()> {
        let give = |inner| std::os::unix::fs::fchown(inner, Some(uid), None).map_err(Fault::internal);
        self.inner.borrow().as_ref().map_or(Ok(()), give)
    }

    /// Adds a short text to the output, in place of a shell that could not start.
    pub fn show(&self, text: &[u8]) {
        if let Some(inner) = &*self.inner.borrow() {
            let _ = rustix::io::write(inner, &text[..text.len().min(PART_BYTES)]);
        }
    }

    /// The command has ended.
    pub fn close(&self) {
        self.inner.take();
    }

    /// All output that has been written and not yet read.
    pub fn take_output(&self) -> Result<Vec<u8>> {
        remainder(&self.outer)
    }

    pub fn queue(&self, text: &[u8]) -> Result<()> {
        let mut untyped = self.untyped.borrow_mut();
        if untyped.len() + text.len() > MAX_TYPED_BYTES {
            let message = format!(
                "the command has yet to read earlier input, and at most {MAX_TYPED_BYTES} bytes can wait"
            );
            return Err(Fault::invalid(message).by_workload());
        }
        untyped.extend(text);
        Ok(())
    }

    /// In an unfinished line, the first Ctrl-D only hands that line over.
    pub fn queue_end(&self) -> Result<()> {
        let in_a_line =
            self.untyped.borrow().back().map_or(self.held_bytes.get() > 0, |last| !ends_line(*last));
        self.queue(&self.terminal.end_of_input(in_a_line).map_err(Fault::internal)?)
    }

    /// As on any terminal, input that has not been read is dropped.
    pub fn queue_interrupt(&self) {
        self.untyped.replace([CTRL_C].into());
    }

    /// Whether a read would return at once. Asking makes the kernel pass on all that has been typed, and wake its reader.
    pub fn has_unread(&self) -> bool {
        self.inner.borrow().as_ref().is_some_and(|inner| {
            poll(&mut [PollFd::new(inner, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
        })
    }

    /// Types the next line, or a part of a long one. `None` if there is none, or the terminal is full.
    pub fn type_next(&self) -> Option<Typed> {
        let mut untyped = self.untyped.borrow_mut();
        let rest = untyped.make_contiguous();
        let length = match rest.iter().take(PART_BYTES).position(|byte| ends_line(*byte)) {
            // It is a line of its own, so that the text before it is read first.
            Some(place) if place > 0 && rest[place] == CTRL_C => place,
            Some(place) => place + 1,
            None => rest.len().min(PART_BYTES),
        };
        let mut keys = rest[..length].to_vec();
        let is_interrupt = keys == [CTRL_C] && self.terminal.has_signal_keys();
        let is_held = !ends_line(*keys.last()?) && self.terminal.gathers_lines();
        if is_held && self.held_bytes.get() + length >= PART_BYTES {
            keys.push(CTRL_D);
        }
        // The kernel takes a Ctrl-C too, and drops its unread input for it.
        let written = rustix::io::write(&self.outer, &keys).ok().filter(|written| *written > 0);
        let written = written.or(is_interrupt.then_some(1))?;
        if is_interrupt {
            self.settle();
        }
        untyped.drain(..written.min(length));
        self.held_bytes
            .update(|held| if is_held && !ends_line(keys[written - 1]) { held + written } else { 0 });
        Some(if is_interrupt { Typed::Interrupt } else { Typed::Text })
    }

    /// Returns once the kernel has taken a Ctrl-C. It does so later, and then drops all output on its way, which could
    /// by then hold the command's answer. It catches up only for a terminal with nothing to read.
    fn settle(&self) {
        for _ in 0..MAX_FLUSHES {
            match &*self.inner.borrow() {
                Some(inner) if self.has_unread() => drop(tcflush(inner, QueueSelector::IFlush)),
                _ => return,
            }
        }
    }
}

fn ends_line(byte: u8) -> bool {
    matches!(byte, b'\n' | b'\r' | CTRL_C | CTRL_D)
}
