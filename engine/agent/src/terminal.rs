//! Commands on a terminal.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use dsec_linux::terminal::Terminal;
use dsec_proto::message::TerminalSize;
use dsec_proto::{Code, Fault, Result};
use rustix::io::Errno;

use crate::owner::with_known_ids;
use crate::process::{Kind, Process, Stdio, exhausted};
use crate::runner::Runner;
use crate::streams::{Input, Output, Streams};

/// As [`Process::spawn`], with a new terminal as the child's input, output and error.
pub fn spawn(
    runner: &Rc<Runner>,
    size: &TerminalSize,
    with_input: bool,
    work: impl Fn(&Stdio) -> Result<u8>,
) -> Result<(Process, Streams)> {
    let (terminal, inner) = open(size)?;
    let terminal = Rc::new(terminal);
    let stdin = if with_input { Input::keyboard(terminal.clone())? } else { Input::NONE };
    let stdout = Output::new((terminal.as_fd().try_clone_to_owned().map_err(exhausted)?, inner))?;
    let process = Process::fork(runner, Kind::Command, [stdout.writer(); 3], Some(terminal), work)?;
    Ok((process, Streams { stdin, stdout, stderr: None }))
}

/// A new terminal, with the side that programs use.
pub fn open(size: &TerminalSize) -> Result<(Terminal, OwnedFd)> {
    // `/dev` and `/dev/pts` are mounts, so no command can put anything else at their paths.
    let (terminal, inner) = with_known_ids(Terminal::open).map_err(|error| match error.errno() {
        Some(Errno::NOSPC) => no_terminal_left(),
        _ => exhausted(error),
    })?;
    resize(&terminal, size).map(|()| (terminal, inner))
}

pub fn resize(terminal: &Terminal, &TerminalSize { rows, columns }: &TerminalSize) -> Result<()> {
    if rows == 0 || columns == 0 {
        return Err(Fault::invalid(format!(
            "a terminal needs at least one row and one column, not {rows} by {columns}"
        )));
    }
    terminal.resize(rows, columns).map_err(Fault::internal)
}

/// The host's own limit gives the same error as the sandbox's, so this counts the sandbox's terminals.
fn no_terminal_left() -> Fault {
    let open = std::fs::read_dir("/dev/pts").map_or(0, Iterator::count);
    if open > dsec_sandbox::rootfs::MAX_TERMINALS as usize || dsec_linux::machine::is_claimed() {
        Fault::new(Code::Overloaded, "the sandbox has no terminal left").by_workload()
    } else {
        Fault::new(Code::Overloaded, "the node has no terminal left")
    }
}
