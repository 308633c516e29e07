//! One shell of a session: giving it a command, and getting it back from one.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use dsec_linux::reap::Spent;
use dsec_linux::thread;
use dsec_proto::message::Exec;
use dsec_proto::{Fault, Result};
use futures_lite::future;
use rustix::process::Signal;
use tokio::sync::SetOnce;

use super::dialect::{BEGUN, BREAK, Dialect, HELLO, Wiring};
use super::folder::Folder;
use super::foreground::{Foreground, may_interrupt};
use super::keyboard::Keyboard;
use crate::allowance::Allowance;
use crate::command::{KILLED, refused};
use crate::pipe::Pipe;
use crate::process::{End, Kind, Process, Running};
use crate::runner::Runner;
use crate::session_cgroups::{Killed, ShellCgroup};
use crate::streams::{Output, Streams};
use crate::{clock, program};

/// How long an interrupted shell may take to answer before it is replaced.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(5);

/// How often it is asked meanwhile.
const RECOVERY_STEP: Duration = Duration::from_millis(10);

/// The bounds on the time between two looks at a command's memory, which is otherwise an eighth of its age.
const SHORTEST_LOOK: Duration = Duration::from_millis(2);
const LONGEST_LOOK: Duration = Duration::from_millis(500);

/// Longer than any line that is awaited.
const MAX_LINE_BYTES: usize = 64;

#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// The command ended with this code, and the shell waits for the next.
    Finished(u8),
    ShellEnded(End),
}

/// What a command reads and writes.
#[derive(Debug)]
pub enum Attachment<'a> {
    /// The FIFOs in the session's folder. `input` is held until the shell has opened its own end.
    Pipes { input: Option<OwnedFd>, is_merged: bool },
    /// `foreground` is set once the command has begun.
    Terminal { keyboard: &'a Keyboard, foreground: &'a SetOnce<Foreground> },
}

#[derive(Debug)]
pub struct Shell {
    runner: Rc<Runner>,
    process: Process,
    keyboard: Rc<Pipe>,
    /// Its first stdout and stderr, until it has answered.
    first_output: Option<(Pipe, Pipe)>,
    known: Option<(Dialect, Rc<ShellCgroup>)>,
    /// Its user, once it is known.
    owner: u32,
    last_code: u8,
    /// Its own, when it was new.
    rss_bytes: u64,
}

/// The agent's side of one command.
struct Exchange<'a, 'b> {
    shell: &'a Shell,
    folder: &'a Folder,
    dialect: Dialect,
    group: &'a Rc<ShellCgroup>,
    reports: Lines<'a>,
    attachment: &'a mut Attachment<'b>,
    has_begun: bool,
}

impl Shell {
    pub fn spawn(runner: &Rc<Runner>, launch: &Exec) -> Result<Self> {
        let (defaults, shell) = (runner.defaults(), runner.image_shell()?);
        let (process, Streams { stdin, stdout, stderr }) =
            Process::spawn(runner, Kind::Shell, true, |stdio| {
                program::execute(launch, &defaults, shell, stdio)
            })?;
        let (keyboard, stderr) = (stdin.into_pipe().zip(stderr.map(Output::into_pipe)))
            .ok_or_else(|| Fault::internal("a shell lacks a stream"))?;
        let first_output = Some((stdout.into_pipe(), stderr));
        Ok(Self {
            runner: runner.clone(),
            process,
            keyboard: keyboard.into(),
            first_output,
            known: None,
            owner: 0,
            last_code: 0,
            rss_bytes: 0,
        })
    }

    pub async fn started(&self) -> Result<()> {
        self.process.started().await
    }

    pub fn has_ended(&self) -> bool {
        self.process.has_ended()
    }

    /// Ends a shell that runs no command, and spares its services.
    pub async fn end(self) {
        self.spare_services();
        if self.process.kill().is_ok() {
            self.process.ended().await;
        }
    }

    /// Runs the script that `folder` holds. After any outcome but `Finished`, the shell is of no more use.
    pub async fn run(
        &mut self,
        folder: &Folder,
        mut attachment: Attachment<'_>,
        interrupted: &SetOnce<()>,
        spent: &Cell<Spent>,
    ) -> Result<Outcome> {
        self.await_greeting(folder, interrupted).await.map_err(refused)?;
        let mut code = None;
        if let Some((dialect, group)) = &self.known {
            let is_interactive = matches!(attachment, Attachment::Terminal { .. });
            let (reports, attachment) = (Lines::new(&folder.reports), &mut attachment);
            let mut exchange = Exchange {
                shell: self,
                folder,
                dialect: *dialect,
                group,
                reports,
                attachment,
                has_begun: false,
            };
            self.runner.session_cgroups.spare(group).map_err(refused)?;
            let (cpu_before, peak_bytes) = (group.cpu_used(), Cell::new(self.rss_bytes));
            let follow_memory = async {
                // A sandbox that is left at a prompt must stay idle. Each call on it looks for itself.
                if is_interactive {
                    future::pending().await
                } else {
                    self.follow_memory(group, &peak_bytes).await
                }
            };
            code = future::or(exchange.run(interrupted), follow_memory).await?;
            spent.set(Spent {
                cpu: group.cpu_used().saturating_sub(cpu_before),
                max_rss_bytes: peak_bytes.get(),
            });
        }
        if let Some(code) = code {
            self.last_code = code;
            return Ok(Outcome::Finished(code));
        }
        self.process.kill()?;
        let end = self.process.ended().await;
        self.process.check_faults()?;
        if let Some((_, stderr)) = self.first_output.take() {
            let reason = stderr.take_buffered().map_err(Fault::internal)?;
            match attachment {
                Attachment::Pipes { is_merged, .. } => folder.append_error(&reason, is_merged)?,
                Attachment::Terminal { keyboard, .. } => keyboard.show(&reason),
            }
        }
        Ok(Outcome::ShellEnded(end))
    }

    /// The shell reaps its children, and tells nobody how large they were. So this looks at them while they live.
    async fn follow_memory<T>(&self, group: &ShellCgroup, peak_bytes: &Cell<u64>) -> T {
        let start = clock::now();
        loop {
            let now = clock::now();
            clock::sleep_until(now + ((now - start) / 8).clamp(SHORTEST_LOOK, LONGEST_LOOK)).await;
            peak_bytes.update(|peak| peak.max(self.runner.session_cgroups.peak_rss_bytes(group)));
        }
    }

    /// Waits for a new shell's first answer, unless it ends or is interrupted first.
    async fn await_greeting(&mut self, folder: &Folder, interrupted: &SetOnce<()>) -> Result<()> {
        let Some((stdout, _)) = &self.first_output else { return Ok(()) };
        let greeting = async {
            self.type_in(HELLO).await;
            Lines::new(stdout).find(Dialect::from_greeting).await
        };
        let greeting = future::or(self.unless_ended(greeting), async {
            interrupted.wait().await;
            // A short timeout is no reason to lose a shell that is still starting.
            Allowance::new(RECOVERY_TIMEOUT).spend_on(future::pending()).await.unwrap_or(Ok(None))
        });
        let Some(dialect) = greeting.await? else { return Ok(()) };

        let pid = self.process.pid();
        let owner = std::fs::metadata(format!("/proc/{}", pid.as_raw_pid())).map_err(Fault::internal)?.uid();
        folder.give_to(owner)?;
        folder.end.replace(&dialect.end_file(&folder.path))?;
        // What an earlier shell last reported.
        folder.reports.take_buffered().map_err(Fault::internal)?;
        let group = self.runner.session_cgroups.of_shell(pid).map_err(Fault::internal)?;
        (self.known, self.owner) = (Some((dialect, group.into())), owner);
        self.rss_bytes = thread::peak_rss_bytes([pid]);
        self.type_in(&dialect.set_up()).await;
        if let Some((stdout, stderr)) = self.first_output.take() {
            stdout.discard_rest();
            stderr.discard_rest();
        }
        Ok(())
    }

    async fn unless_ended<T>(&self, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        let ended = async {
            self.process.ended().await;
            Ok(None)
        };
        future::or(ended, async { work.await.map(Some) }).await
    }

    /// A shell that does not take it has ended, and that is seen elsewhere.
    async fn type_in(&self, line: &str) {
        let _ = self.keyboard.write_all(line.as_bytes()).await;
    }

    fn spare_services(&self) {
        if let Some((_, group)) = &self.known {
            let _ = self.runner.session_cgroups.spare(group);
        }
    }
}

impl Exchange<'_, '_> {
    /// The command's code, unless the shell has ended or could not be got back.
    async fn run(&mut self, interrupted: &SetOnce<()>) -> Result<Option<u8>> {
        let (shell, folder) = (self.shell, self.folder);
        let cgroups = &shell.runner.session_cgroups;
        folder.begin.replace(&self.dialect.begin_file(&folder.path, shell.last_code)).map_err(refused)?;

        let wiring = match *self.attachment {
            Attachment::Pipes { ref input, is_merged } => {
                Wiring::Pipes { with_input: input.is_some(), is_merged }
            }
            Attachment::Terminal { keyboard, .. } => {
                keyboard.give_to(shell.owner).map_err(refused)?;
                Wiring::Terminal(keyboard.path())
            }
        };
        let line = self.dialect.command(&folder.path, wiring);

        let finished = async {
            shell.type_in(&line).await;
            self.await_beginning().await?;
            // Any sooner, a shell that reads ahead would drop the question with the command's line on an error.
            match *self.attachment {
                Attachment::Pipes { .. } => self.ask_for_code(new_tag()).await,
                Attachment::Terminal { foreground, .. } => self.attend(foreground).await,
            }
        };
        let undisturbed = future::or(async { Some(shell.unless_ended(finished).await) }, async {
            interrupted.wait().await;
            None
        });
        if let Some(code) = undisturbed.await {
            return code;
        }

        let mut killed = Vec::new();
        let recovery = shell.unless_ended(self.recover(&mut killed));
        let recovered = Allowance::new(RECOVERY_TIMEOUT).spend_on(recovery).await.unwrap_or(Ok(None));
        if !matches!(recovered, Ok(Some(()))) {
            shell.process.kill()?;
        }
        if cgroups.has_any(self.group)? {
            killed.push(cgroups.kill(self.group)?);
        }
        cgroups.remove_when_empty(killed).await;
        Ok(recovered?.map(|()| KILLED))
    }

    /// Waits for the code of a command that others may interrupt meanwhile.
    async fn attend(&mut self, published: &SetOnce<Foreground>) -> Result<u8> {
        let (shell, tag) = (self.shell, new_tag());
        let question = self.dialect.ask_for_code(&self.folder.path, tag);
        shell.type_in(&question).await;
        let _ = published.set(Foreground::new(
            self.dialect,
            self.group.clone(),
            shell.keyboard.clone(),
            question,
        ));
        let code = self.await_code(tag).await?;
        if published.get().is_some_and(Foreground::end) {
            // Only an answer to a later question shows that the signals are spent, and will not hit the next command.
            let tag = new_tag();
            loop {
                if let Some(answer) =
                    clock::before(clock::now() + RECOVERY_STEP, self.ask_for_code(tag)).await
                {
                    return answer.map(|_| code);
                }
            }
        }
        Ok(code)
    }

    /// Interrupts the command and kills what it has started, until the shell answers.
    async fn recover(&mut self, killed: &mut Vec<Killed>) -> Result<()> {
        let (process, cgroups) = (&self.shell.process, &self.shell.runner.session_cgroups);
        // A shell that was interrupted before it had read the command would then run it.
        process.signal_alone(Signal::CONT)?;
        self.await_beginning().await?;

        let (mut tag, mut pause, mut next_signal) = (0, 5 * RECOVERY_STEP, clock::now());
        let cpu_before = thread::cpu_time(process.pid());
        loop {
            let has_children = cgroups.has_any(self.group)?;
            let may_interrupt = may_interrupt(process.pid(), cpu_before);
            // The signals go first, so that the shell does not take a child's death as its cue to go on.
            if has_children || clock::now() >= next_signal {
                let interrupt = may_interrupt.then_some(Signal::INT);
                for signal in interrupt.into_iter().chain([BREAK, Signal::CONT]) {
                    process.signal_alone(signal)?;
                }
                // Only an answer to a later question shows that they are spent, and will not hit the next command.
                (tag, next_signal) = (new_tag(), clock::now() + pause);
                pause = (2 * pause).min(RECOVERY_TIMEOUT);
            }
            if has_children && may_interrupt {
                killed.push(cgroups.kill(self.group)?);
            }
            if let Some(answer) = clock::before(clock::now() + RECOVERY_STEP, self.ask_for_code(tag)).await {
                return answer.map(drop);
            }
        }
    }

    async fn await_beginning(&mut self) -> Result<()> {
        if !self.has_begun {
            self.reports.find(|line| (line == BEGUN.as_bytes()).then_some(())).await?;
            self.has_begun = true;
            if let Attachment::Pipes { input, .. } = self.attachment {
                *input = None;
            }
        }
        Ok(())
    }

    async fn ask_for_code(&mut self, tag: u64) -> Result<u8> {
        self.shell.type_in(&self.dialect.ask_for_code(&self.folder.path, tag)).await;
        self.await_code(tag).await
    }

    async fn await_code(&mut self, tag: u64) -> Result<u8> {
        let prefix = format!("{tag}:");
        self.reports.find(|line| str::from_utf8(line).ok()?.strip_prefix(&prefix)?.parse().ok()).await
    }
}

/// Marks a question to a shell, so that a late answer to an earlier one is not taken for its own.
fn new_tag() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The ends of a pipe's lines.
struct Lines<'a> {
    pipe: &'a Pipe,
    unread: Vec<u8>,
}

impl<'a> Lines<'a> {
    fn new(pipe: &'a Pipe) -> Self {
        Self { pipe, unread: Vec::new() }
    }

    /// Skips lines until `parse` knows one, for ever if the pipe ends. Safe to cancel.
    async fn find<T>(&mut self, parse: impl Fn(&[u8]) -> Option<T>) -> Result<T> {
        loop {
            while let Some(length) = self.unread.iter().position(|byte| *byte == b'\n') {
                let found = parse(&self.unread[..length]);
                self.unread.drain(..=length);
                if let Some(found) = found {
                    return Ok(found);
                }
            }
            self.unread.drain(..self.unread.len().saturating_sub(MAX_LINE_BYTES));
            match self.pipe.read_at_most(16 * MAX_LINE_BYTES).await.map_err(Fault::internal)? {
                bytes if bytes.is_empty() => return future::pending().await,
                bytes => self.unread.extend(bytes),
            }
        }
    }
}
