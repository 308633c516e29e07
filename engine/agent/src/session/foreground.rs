//! The processes of a session's interactive command, and what Ctrl-C does to them. Its terminal is not their
//! controlling one, since the shell outlives it. So the kernel signals nobody, and the agent does.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use dsec_linux::thread::{self, State, Status};
use rustix::process::{Pid, Signal, getsid, kill_process};

use super::dialect::Dialect;
use crate::pipe::Pipe;
use crate::session_cgroups::{SessionCgroups, ShellCgroup};

/// A shell that has computed for this long is in a loop of its own, and not about to wait for a child.
const SPINNING: Duration = Duration::from_millis(20);

/// With this much unread, the shell has questions enough.
const MAX_UNREAD_BYTES: u64 = 1024;

#[derive(Debug)]
pub struct Foreground {
    dialect: Dialect,
    pub group: Rc<ShellCgroup>,
    /// What the cgroup had used before the command.
    cpu_before: Duration,
    shell_input: Rc<Pipe>,
    /// The line that asks the shell for the command's code.
    question: String,
    was_signalled: Cell<bool>,
    has_ended: Cell<bool>,
}

impl Foreground {
    pub fn new(dialect: Dialect, group: Rc<ShellCgroup>, shell_input: Rc<Pipe>, question: String) -> Self {
        let (cpu_before, was_signalled, has_ended) = (group.cpu_used(), false.into(), false.into());
        Self { dialect, group, cpu_before, shell_input, question, was_signalled, has_ended }
    }

    pub fn cpu_used(&self) -> Duration {
        self.group.cpu_used().saturating_sub(self.cpu_before)
    }

    /// No signal is sent after this. Gives whether the shell has had one.
    pub fn end(&self) -> bool {
        self.has_ended.set(true);
        self.was_signalled.get()
    }

    /// Spares earlier commands' services, and daemons that have left the shell's Unix session.
    pub async fn interrupt(&self, cgroups: &SessionCgroups) {
        let shell = self.group.shell();
        let cpu_before = thread::cpu_time(shell);
        while !may_interrupt(shell, cpu_before) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        if self.has_ended.get() {
            return;
        }
        let mut children = cgroups.children(&self.group);
        children.retain(|child| getsid(Some(*child)) == getsid(Some(shell)));
        // bash goes on if its child does. Other shells would drop the script, and its code, once the child has ended.
        let is_handled = |child: &Pid| Status::of(*child).is_some_and(|it| it.has_handler_for(Signal::INT));
        let with_shell = self.dialect == Dialect::Bash || !children.iter().any(is_handled);
        // The shell goes first, so that it does not take a child's death as its cue to go on.
        for process in with_shell.then_some(shell).into_iter().chain(children) {
            let _ = kill_process(process, Signal::INT);
        }
        self.was_signalled.update(|was_signalled| was_signalled || with_shell);
        // If the command has just ended, the signal may cut the line that asks for its code.
        if with_shell && rustix::io::ioctl_fionread(&self.shell_input).is_ok_and(|it| it < MAX_UNREAD_BYTES) {
            let _ = self.shell_input.write_all(self.question.as_bytes()).await;
        }
    }
}

/// A `SIGINT` that reaches bash just as it begins to wait for a child sends it round its own handler for ever. So a
/// shell that is running gets none until it sleeps, or has computed for a while since `cpu_before`.
pub fn may_interrupt(shell: Pid, cpu_before: Option<Duration>) -> bool {
    let has_spun = || {
        let cpu = thread::cpu_time(shell).zip(cpu_before);
        cpu.is_none_or(|(now, before)| now >= before + SPINNING)
    };
    Status::of(shell).is_none_or(|status| status.state() != State::Runnable) || has_spun()
}
