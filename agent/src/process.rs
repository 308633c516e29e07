//! A child of the agent, with its pipes.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use dsec_linux::cgroup;
use dsec_linux::process::{Fork, Forked, close_on_exec};
use dsec_proto::frame::{self, Decoder, Frame};
use dsec_proto::limits::{CHUNK_BYTES, MAX_FRAME_BYTES};
use dsec_proto::message::Chunk;
use dsec_proto::{Call, Code, Fault, Result};
use futures_lite::future;
use rustix::fs::Mode;
use rustix::pipe::PipeFlags;
use rustix::process::{Pid, Signal, WaitStatus};
use tokio::sync::SetOnce;
use tokio::time::Instant;

use crate::Agent;
use crate::pipe::Pipe;
use crate::reaper::Ending;

/// How long a killed tree may take to die before its result is sent regardless.
const KILL_PATIENCE: Duration = Duration::from_secs(10);

/// How long output is still taken after a command has ended, if something that it started could write more.
/// In `exec > >(tee log)`, the last lines are still on their way then.
pub const OUTPUT_GRACE: Duration = Duration::from_millis(200);

/// A child's whole complaint fits in its pipe at once.
const MAX_COMPLAINT_CHARS: usize = 900;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Under the sandbox's limits, in a cgroup that finds all that it starts.
    Command,
    /// The agent's own work. It is outside the limits, so that files can be fetched from a full sandbox.
    Helper,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Code(i32),
    Signal(i32),
}

/// The child's standard input, output and error.
pub type Stdio = [File; 3];

/// Dropping one that is still running kills it, with its whole tree.
#[derive(Debug)]
pub struct Process {
    agent: Rc<Agent>,
    pid: Pid,
    ending: Ending,
    cgroup: Option<cgroup::Command>,
    killed: SetOnce<Instant>,
    /// Carries a fault if the child could not do what it was asked. It closes at `exec`.
    complaints: OwnedFd,
}

#[derive(Debug)]
pub struct Streams {
    pub stdin: Input,
    pub stdout: Output,
    pub stderr: Output,
}

impl Process {
    /// Runs `work` in a child, which exits with the code that it returns.
    pub fn spawn(
        agent: &Rc<Agent>,
        kind: Kind,
        with_input: bool,
        work: impl Fn(&Stdio) -> Result<u8>,
    ) -> Result<(Self, Streams)> {
        let input = with_input.then(open_pipe).transpose()?;
        let (stdout, stderr, (complaints, complain)) = (open_pipe()?, open_pipe()?, open_pipe()?);
        let stdin = input.as_ref().map_or(agent.null.as_fd(), |(reader, _)| reader.as_fd());
        let child = |forked: Forked, joined: dsec_linux::Result<()>| {
            let Ok([a, b, c, complain]) =
                forked.keep_only([stdin, stdout.1.as_fd(), stderr.1.as_fd(), complain.as_fd()])
            else {
                return u8::MAX;
            };
            let ready =
                joined.map_err(Fault::internal).and_then(|()| detach(&complain).map_err(Fault::internal));
            ready.and_then(|()| work(&[a, b, c])).unwrap_or_else(|fault| send_complaint(&complain, fault))
        };

        let cgroup =
            (kind == Kind::Command).then(|| agent.cgroups.acquire()).transpose().map_err(exhausted)?;
        let forked = match &cgroup {
            Some(cgroup) => agent
                .cgroups
                .fork(agent.alone, cgroup, child)
                .inspect_err(|_| agent.cgroups.release(cgroup, false)),
            None => agent.alone.fork(Fork::PLAIN, |forked| child(forked, Ok(()))),
        };
        let pid = forked.map_err(exhausted)?;
        let ending = agent.reaper.watch(pid, kind);
        let process = Self { agent: agent.clone(), pid, ending, cgroup, killed: SetOnce::new(), complaints };

        let stdin = Input(input.map(|(_, writer)| Pipe::new(writer)).transpose().map_err(exhausted)?);
        Ok((process, Streams { stdin, stdout: Output::new(stdout)?, stderr: Output::new(stderr)? }))
    }

    /// Waits until the child has executed its program, or has ended.
    pub async fn started(&self) -> Result<()> {
        let complaints = self.complaints.try_clone().and_then(Pipe::new).map_err(exhausted)?;
        parse_complaint(&complaints.read().await.map_err(Fault::internal)?)
    }

    pub async fn ended(&self) -> End {
        let reaped = async {
            self.ending.wait().await;
            if self.killed.initialized() {
                self.drained().await;
            }
        };
        // A debugger that is attached hears of the death before we do, and need never pass it on.
        future::or(reaped, self.drained()).await;
        let status = self.ending.get().copied();
        match status.and_then(WaitStatus::exit_status) {
            Some(code) => End::Code(code),
            None => End::Signal(status.and_then(WaitStatus::terminating_signal).unwrap_or(libc::SIGKILL)),
        }
    }

    /// Whether a child that has ended did what it was asked.
    pub fn check_complaints(&self) -> Result<()> {
        let mut bytes = [0; 4096];
        rustix::fs::fcntl_setfl(&self.complaints, rustix::fs::OFlags::NONBLOCK).map_err(Fault::internal)?;
        let length = rustix::io::read(&self.complaints, &mut bytes).unwrap_or(0);
        parse_complaint(&bytes[..length])
    }

    /// Signals the child's process group, or with `SIGKILL` its whole tree.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        match &self.cgroup {
            _ if self.ending.initialized() => Ok(()),
            Some(cgroup) if signal == Signal::KILL => {
                let _ = self.killed.set(Instant::now());
                // A child that has yet to move into its cgroup is not found there.
                let _ = rustix::process::kill_process(self.pid, signal);
                cgroup.kill().map_err(Fault::internal)
            }
            Some(_) => rustix::process::kill_process_group(self.pid, signal).map_err(Fault::internal),
            None => rustix::process::kill_process(self.pid, signal).map_err(Fault::internal),
        }
    }

    /// Waits until none of a killed tree is left to change a file after the result.
    async fn drained(&self) {
        let deadline = *self.killed.wait().await + KILL_PATIENCE;
        let is_populated =
            || self.cgroup.as_ref().is_some_and(|cgroup| cgroup.is_empty().is_ok_and(|empty| !empty));
        while is_populated() && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.signal(Signal::KILL);
        if let Some(cgroup) = &self.cgroup {
            self.agent.cgroups.release(cgroup, self.killed.initialized());
        }
    }
}

#[derive(Debug)]
pub struct Input(Option<Pipe>);

impl Input {
    /// Feeds the child the call's input. It resolves only if that input is broken.
    pub async fn feed<T>(self, call: &Call) -> Result<T> {
        if let Some(pipe) = self.0 {
            while let Some(Chunk { data, .. }) = call.next_item().await? {
                // A child may close its input without reading all of it.
                let _ = pipe.write_all(&data).await;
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
    fn new((reader, writer): (OwnedFd, OwnedFd)) -> Result<Self> {
        Ok(Self { pipe: Pipe::new(reader).map_err(exhausted)?, writer })
    }

    /// Gives `sink` all that was written until `process` ended. What its services write later is dropped.
    pub async fn pump(self, process: &Process, mut sink: impl AsyncFnMut(&[u8]) -> Result<()>) -> Result<()> {
        let ended = || async {
            process.ended().await;
            None
        };
        while let Some(bytes) = future::or(ended(), async { Some(self.pipe.read().await) }).await {
            sink(&bytes.map_err(Fault::internal)?).await?;
        }
        drop(self.writer);

        let grace_ends = Instant::now() + OUTPUT_GRACE;
        // Most commands leave nothing running, and their pipe ends at once.
        let mut next = self.pipe.read_now(CHUNK_BYTES).ok();
        while !next.as_ref().is_some_and(Vec::is_empty) {
            sink(&next.unwrap_or_default()).await?;
            if Instant::now() >= grace_ends {
                let rest = self.pipe.take_buffered().map_err(Fault::internal)?;
                self.pipe.discard_rest();
                return sink(&rest).await;
            }
            next = tokio::time::timeout_at(grace_ends, self.pipe.read())
                .await
                .ok()
                .transpose()
                .map_err(Fault::internal)?;
        }
        Ok(())
    }
}

/// Any user may open it again, as `echo > /dev/stderr` does.
pub fn open_pipe() -> Result<(OwnedFd, OwnedFd)> {
    let ends = rustix::pipe::pipe_with(PipeFlags::CLOEXEC).map_err(exhausted)?;
    rustix::fs::fchmod(&ends.0, Mode::from_raw_mode(0o666)).map_err(Fault::internal)?;
    Ok(ends)
}

fn detach(complain: &File) -> io::Result<()> {
    dsec_linux::signal::unblock_all();
    rustix::process::setpgid(None, None)?;
    close_on_exec(complain)
}

fn send_complaint(mut pipe: &File, fault: Fault) -> u8 {
    let body = Fault { message: format!("{:.MAX_COMPLAINT_CHARS$}", fault.message), ..fault }.into();
    let mut bytes = Vec::new();
    let _ = frame::encode(&Frame { call: 0, last: true, body }, &mut bytes).map(|_| pipe.write_all(&bytes));
    u8::MAX
}

fn parse_complaint(bytes: &[u8]) -> Result<()> {
    let mut decoder = Decoder::default();
    decoder.feed(bytes);
    decoder.next(MAX_FRAME_BYTES)?.map_or(Ok(()), |(frame, _)| Err(Fault::try_from(frame.body)?))
}

fn exhausted(cause: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Unavailable, format!("the node could not start a process: {cause}"))
}
