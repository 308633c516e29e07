//! The agent's ends of a command's input and output.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use dsec_linux::terminal::Terminal;
use dsec_proto::limits::CHUNK_BYTES;
use dsec_proto::{Fault, Result};
use futures_lite::future;

use crate::allowance::Allowance;
use crate::caller::Caller;
use crate::pipe::Pipe;
use crate::process::{OUTPUT_GRACE, Running, exhausted, open_pipe};

/// More than a terminal can hold. It gives out a few KiB at a time, and counts only those as buffered.
const TERMINAL_BUFFER_BYTES: usize = 128 * 1024;

/// For a read that seldom finds anything. A larger buffer would cost a page fault.
const PROBE_BYTES: usize = 512;

#[derive(Debug)]
pub struct Streams {
    pub stdin: Input,
    pub stdout: Output,
    /// A terminal has none, and nor has merged output.
    pub stderr: Option<Output>,
}

impl Streams {
    /// New pipes, with the child's end of its input. With one pipe for both outputs, the kernel keeps their order.
    pub fn open(with_input: bool, is_merged: bool) -> Result<(Self, Option<OwnedFd>)> {
        let (reader, writer) = with_input.then(open_pipe).transpose()?.unzip();
        let output = || Output::new(open_pipe()?);
        let (stdin, stdout, stderr) =
            (Input::new(writer)?, output()?, (!is_merged).then(output).transpose()?);
        Ok((Self { stdin, stdout, stderr }, reader))
    }

    /// The child's three descriptors.
    pub fn stdio<'a>(&'a self, input: &'a OwnedFd) -> [BorrowedFd<'a>; 3] {
        [input.as_fd(), self.stdout.writer(), self.stderr.as_ref().unwrap_or(&self.stdout).writer()]
    }
}

#[derive(Debug)]
pub struct Input {
    pipe: Option<Pipe>,
    terminal: Option<Rc<Terminal>>,
}

impl Input {
    pub const NONE: Self = Self { pipe: None, terminal: None };

    pub fn new(writer: Option<OwnedFd>) -> Result<Self> {
        Ok(Self { pipe: writer.map(Pipe::new).transpose().map_err(exhausted)?, terminal: None })
    }

    pub fn keyboard(terminal: Rc<Terminal>) -> Result<Self> {
        let pipe = terminal.as_fd().try_clone_to_owned().and_then(Pipe::new).map_err(exhausted)?;
        Ok(Self { pipe: Some(pipe), terminal: Some(terminal) })
    }

    pub fn into_pipe(self) -> Option<Pipe> {
        self.pipe
    }

    /// Feeds the child its caller's input. It resolves only if that input is broken.
    pub async fn feed<T>(self, caller: Caller<'_>) -> Result<T> {
        if let Some(pipe) = self.pipe {
            let mut in_a_line = false;
            while let Some(data) = caller.next_input().await? {
                // A child may close its input without reading all of it.
                let _ = pipe.write_all(&data).await;
                in_a_line = data.last().map_or(in_a_line, |last| !b"\n\r".contains(last));
            }
            if let Some(terminal) = self.terminal {
                let _ = pipe.write_all(&terminal.end_of_input(in_a_line).map_err(Fault::internal)?).await;
            }
        }
        future::pending().await
    }
}

#[derive(Debug)]
pub struct Output {
    pipe: Pipe,
    /// Keeps the child's exit from closing the pipe, so that it wakes the agent once and not twice.
    writer: OwnedFd,
}

impl Output {
    pub fn new((reader, writer): (OwnedFd, OwnedFd)) -> Result<Self> {
        Ok(Self { pipe: Pipe::new(reader).map_err(exhausted)?, writer })
    }

    /// The end that the child writes to.
    pub fn writer(&self) -> BorrowedFd<'_> {
        self.writer.as_fd()
    }

    pub fn into_pipe(self) -> Pipe {
        self.pipe
    }

    /// Gives `sink` all that was written until `command` ended. What its services write later is dropped.
    pub async fn pump(
        self,
        command: &impl Running,
        mut sink: impl AsyncFnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let ended = || async {
            command.ended().await;
            None
        };
        while let Some(bytes) = future::or(ended(), async { Some(self.pipe.read().await) }).await {
            sink(&bytes.map_err(Fault::internal)?).await?;
        }
        drop(self.writer);

        let mut grace = None;
        // Most commands leave nothing running, and their pipe ends at once.
        let mut next = self.pipe.read_now(PROBE_BYTES).ok();
        while !next.as_ref().is_some_and(Vec::is_empty) {
            let grace = grace.get_or_insert_with(|| Allowance::new(OUTPUT_GRACE));
            sink(&next.unwrap_or_default()).await?;
            if grace.has_lapsed() {
                let rest = remainder(&self.pipe)?;
                self.pipe.discard_rest();
                return sink(&rest).await;
            }
            next = grace.spend_on(self.pipe.read()).await.ok().transpose().map_err(Fault::internal)?;
        }
        Ok(())
    }
}

/// All that has been written by now.
pub fn remainder(pipe: &Pipe) -> Result<Vec<u8>> {
    if !std::io::IsTerminal::is_terminal(&pipe.as_fd()) {
        return pipe.take_buffered().map_err(Fault::internal);
    }
    let mut rest = Vec::new();
    while rest.len() < TERMINAL_BUFFER_BYTES
        && let Some(bytes) = pipe.read_now(CHUNK_BYTES).ok().filter(|bytes| !bytes.is_empty())
    {
        rest.extend(bytes);
    }
    Ok(rest)
}
