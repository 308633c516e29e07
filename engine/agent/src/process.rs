//! A fork of the agent, with its pipes.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use dsec_linux::cgroup;
use dsec_linux::process::{Fork, Forked, close_on_exec};
use dsec_linux::reap::Spent;
use dsec_linux::terminal::{Terminal, log_in};
use dsec_proto::frame::{self, Decoder};
use dsec_proto::guest::{Body, Frame};
use dsec_proto::limits::MAX_FRAME_BYTES;
use dsec_proto::{Code, Fault, Result};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::pipe::PipeFlags;
use rustix::process::{Pid, Signal};

use crate::command::refused;
use crate::heap;
use crate::pipe::{Pipe, take_buffered};
use crate::process_tree::Tree;
use crate::runner::Runner;
use crate::streams::Streams;

/// How long a killed tree may take to die before its result is sent regardless.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// How long output is still taken after a command has ended, if something that it started could write more.
/// In `exec > >(tee log)`, the last lines are still on their way then.
pub const OUTPUT_GRACE: Duration = Duration::from_millis(200);

/// A child's whole fault fits in its pipe at once.
const MAX_FAULT_CHARS: usize = 900;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Under the sandbox's limits, in a cgroup that finds all that it starts.
    Command,
    /// The same for a session's shell, whose cgroup is among those of sessions.
    Shell,
    /// The agent's own work. It is outside the limits, so that files can be fetched from a full sandbox.
    Helper,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Code(i32),
    Signal(i32),
}

impl End {
    /// As a shell has it.
    pub fn exit_code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
        }
    }
}

/// The child's standard input, output and error.
pub type Stdio = [File; 3];

/// Dropping one that is still running kills it, with its whole tree.
#[derive(Debug)]
pub struct Process {
    tree: Tree,
    pid: Pid,
    terminal: Option<Rc<Terminal>>,
    /// Carries a fault if the child could not do what it was asked. It closes at `exec`.
    faults: OwnedFd,
}

impl Kind {
    pub fn cgroups(self, runner: &Runner) -> Result<&cgroup::Delegate> {
        match self {
            Self::Shell => runner.session_cgroups.delegate().map_err(exhausted),
            Self::Command | Self::Helper => Ok(runner.cgroups),
        }
    }
}

/// A command that has been started.
pub trait Running {
    async fn ended(&self) -> End;

    /// Ends it, with all that it has started.
    fn kill(&self) -> Result<()>;

    /// Whether one that has ended could be run as it was asked.
    fn check_faults(&self) -> Result<()>;

    /// What one that has ended used.
    fn spent(&self) -> Spent;
}

impl Process {
    /// Runs `work` in a child, which exits with the code that it returns. After an error there is no child.
    pub fn spawn(
        runner: &Rc<Runner>,
        kind: Kind,
        with_input: bool,
        work: impl Fn(&Stdio) -> Result<u8>,
    ) -> Result<(Self, Streams)> {
        Self::spawn_on(runner, kind, Streams::open(with_input, false)?, work)
    }

    /// The same, with what [`Streams::open`] has given.
    pub fn spawn_on(
        runner: &Rc<Runner>,
        kind: Kind,
        (streams, input): (Streams, Option<OwnedFd>),
        work: impl Fn(&Stdio) -> Result<u8>,
    ) -> Result<(Self, Streams)> {
        let stdio = streams.stdio(input.as_ref().unwrap_or(&runner.null));
        Ok((Self::fork(runner, kind, stdio, None, work)?, streams))
    }

    /// With a `terminal`, whose inner side `stdio` is, the child leads a session on it.
    pub fn fork(
        runner: &Rc<Runner>,
        kind: Kind,
        [stdin, stdout, stderr]: [BorrowedFd; 3],
        terminal: Option<Rc<Terminal>>,
        work: impl Fn(&Stdio) -> Result<u8>,
    ) -> Result<Self> {
        let (faults, fault_writer) = open_pipe()?;
        let child = |forked: Forked, joined: dsec_linux::Result<()>| {
            // SAFETY: only the agent itself forks here, and each child runs this once.
            unsafe { heap::open_arena() };
            let Ok([a, b, c, fault_writer]) = forked.keep_only([stdin, stdout, stderr, fault_writer.as_fd()])
            else {
                return u8::MAX;
            };
            let detach =
                |()| detach(&fault_writer, terminal.is_some().then_some(&a)).map_err(Fault::internal);
            let ready = joined.map_err(Fault::internal).and_then(detach);
            ready.and_then(|()| work(&[a, b, c])).unwrap_or_else(|fault| send_fault(&fault_writer, fault))
        };

        let tree = Tree::new(runner, kind)?;
        let forked = match &tree.cgroup {
            Some(cgroup) => kind.cgroups(runner)?.fork(runner.alone, cgroup, child),
            None => runner.alone.fork(Fork::PLAIN, |forked| child(forked, Ok(()))),
        };
        let pid = forked.map_err(exhausted)?;
        runner.reaper.watch(pid, kind, tree.ending.clone());
        Ok(Self { tree, pid, terminal, faults })
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub fn terminal(&self) -> Option<&Terminal> {
        self.terminal.as_deref()
    }

    pub fn cgroup(&self) -> Option<&cgroup::Command> {
        self.tree.cgroup.as_ref()
    }

    pub fn has_ended(&self) -> bool {
        self.tree.has_ended()
    }

    /// Waits until the child has executed its program, or has ended.
    pub async fn started(&self) -> Result<()> {
        let faults = self.faults.try_clone().and_then(Pipe::new).map_err(exhausted)?;
        self.check_fault(&faults.read().await.map_err(Fault::internal)?)
    }

    /// Signals the child's process group, or its terminal's foreground one, or with `SIGKILL` its whole tree.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        match self.cgroup() {
            _ if self.has_ended() => Ok(()),
            Some(_) if signal == Signal::KILL => {
                self.tree.kill(|| _ = rustix::process::kill_process(self.pid, signal))
            }
            Some(_) => {
                let group = self.terminal().and_then(Terminal::foreground).unwrap_or(self.pid);
                match rustix::process::kill_process_group(group, signal) {
                    // A foreground job has just ended, and its shell has yet to take the terminal back.
                    Err(Errno::SRCH) => Ok(()),
                    outcome => outcome.map_err(Fault::internal),
                }
            }
            None => self.signal_alone(signal),
        }
    }

    /// Kills what one that has ended has left running.
    pub fn kill_remains(&self) {
        self.tree.kill_remains();
    }

    /// Signals the child, and nothing that it has started.
    pub fn signal_alone(&self, signal: Signal) -> Result<()> {
        if self.has_ended() {
            Ok(())
        } else {
            rustix::process::kill_process(self.pid, signal).map_err(Fault::internal)
        }
    }

    /// Only a helper can report a fault in work that it has begun.
    fn check_fault(&self, bytes: &[u8]) -> Result<()> {
        parse_fault(bytes)
            .map_err(|fault| if self.tree.kind == Kind::Helper { fault } else { refused(fault) })
    }
}

impl Running for Process {
    async fn ended(&self) -> End {
        self.tree.ended().await
    }

    fn kill(&self) -> Result<()> {
        self.signal(Signal::KILL)
    }

    fn check_faults(&self) -> Result<()> {
        self.check_fault(&take_buffered(&self.faults).map_err(Fault::internal)?)
    }

    fn spent(&self) -> Spent {
        self.tree.spent()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.signal(Signal::KILL);
    }
}

/// Any user may open it again, as `echo > /dev/stderr` does.
pub fn open_pipe() -> Result<(OwnedFd, OwnedFd)> {
    let ends = rustix::pipe::pipe_with(PipeFlags::CLOEXEC).map_err(exhausted)?;
    rustix::fs::fchmod(&ends.0, Mode::from_raw_mode(0o666)).map_err(Fault::internal)?;
    Ok(ends)
}

fn detach(fault_writer: &File, terminal: Option<&File>) -> io::Result<()> {
    dsec_linux::signal::unblock_all();
    match terminal {
        Some(terminal) => log_in(terminal)?,
        None => rustix::process::setpgid(None, None)?,
    }
    close_on_exec(fault_writer)
}

pub fn send_fault(mut pipe: &File, fault: Fault) -> u8 {
    let body = Fault { message: format!("{:.MAX_FAULT_CHARS$}", fault.message), ..fault };
    let mut bytes = Vec::new();
    let _ = frame::encode(&Frame::new(0, true, body), &mut bytes).map(|_| pipe.write_all(&bytes));
    u8::MAX
}

pub fn parse_fault(bytes: &[u8]) -> Result<()> {
    let mut decoder = Decoder::default();
    decoder.feed(bytes);
    decoder.next::<Body>(MAX_FRAME_BYTES)?.map_or(Ok(()), |(frame, _)| Err(Fault::try_from(frame.body)?))
}

pub fn exhausted(cause: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Unavailable, format!("the node could not start a process: {cause}"))
}
