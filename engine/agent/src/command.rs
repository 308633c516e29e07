//! An `Exec` call, from its start to its result.

use std::rc::Rc;
use std::time::{Duration, Instant};

use dsec_linux::reap::Spent;
use dsec_proto::guest::Call;
use dsec_proto::message::{self, Exec, Exit, Started, Status, Stream};
use dsec_proto::{Fault, Result};
use futures_lite::future;

use crate::allowance::{Allowance, Lapse};
use crate::caller::Caller;
use crate::capture::Capture;
use crate::mounts::{self, Stubs};
use crate::process::{End, Kind, Process, Running, Stdio};
use crate::runner::Runner;
use crate::spawned::Spawned;
use crate::streams::{Output, Streams};
use crate::{clock, program, terminal};

/// The code of a command that `SIGKILL` has ended.
pub const KILLED: u8 = 128 + 9;

/// The code of one that has not ended, which must not pass for a success.
const NO_CODE: i32 = -1;

/// How far a command has come when its call is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Ended(End),
    TimedOut,
    // The others are only for a session's interactive command.
    Killed,
    Waiting,
    Running,
}

/// All that a command's caller is told at its end.
#[derive(Debug)]
pub struct Report {
    pub exit: Exit,
    stdout: Capture,
    stderr: Capture,
}

impl Report {
    /// Of a write, which has no output.
    pub fn written(start: Instant) -> Self {
        let exit = Exit { duration_s: (clock::now() - start).as_secs_f64(), ..Exit::default() };
        Self { exit, stdout: Capture::new(0), stderr: Capture::new(0) }
    }

    /// Of a command that has only one stream.
    pub fn merged(exit: Exit, stdout: Capture) -> Self {
        Self {
            exit: Exit { stdout_dropped_bytes: stdout.dropped_bytes(), ..exit },
            stdout,
            stderr: Capture::new(0),
        }
    }

    /// Sends the output, and gives the message that ends the call.
    pub async fn send(&self, call: &Call) -> Result<Exit> {
        for (capture, stream) in [(&self.stdout, Stream::Stdout), (&self.stderr, Stream::Stderr)] {
            for part in capture.parts() {
                call.send_bytes(stream, part).await?;
            }
        }
        Ok(self.exit.clone())
    }

    pub fn output_bytes(&self) -> usize {
        self.stdout.kept_bytes() + self.stderr.kept_bytes()
    }
}

/// Marks a fault that has kept a command from starting.
pub fn refused(fault: Fault) -> Fault {
    Fault { had_no_effect: true, ..fault }
}

/// Runs a command in a process of its own.
pub async fn run(runner: &Rc<Runner>, caller: Caller<'_>, exec: &Exec) -> Result<Report> {
    let forked = async || {
        let mounts = exec.mounts.as_deref().unwrap_or_default();
        let _stubs = Stubs::make(mounts, &runner.defaults()).map_err(refused)?;
        let (watch, process, streams) = start(runner, exec).map_err(refused)?;
        let announce = async {
            if exec.streamed {
                process.started().await?;
                let pid = process.pid().as_raw_pid().cast_unsigned();
                caller.send(Started { job: runner.targets.add(&process), pid }).await?;
            }
            Ok(())
        };
        watch.follow(runner, caller, &*process, streams, announce).await
    };
    let work = async {
        match run_spawned(runner, caller, exec).await? {
            Some(report) => Ok(report),
            None => Box::pin(forked()).await,
        }
    };
    future::or(async { Err(caller.gave_up().await) }, work).await
}

/// `None` if it needs a fork, and nothing has run.
async fn run_spawned(runner: &Rc<Runner>, caller: Caller<'_>, exec: &Exec) -> Result<Option<Report>> {
    let watch = WatchOptions::of(exec).and_then(|options| Watch::begin(runner, options)).map_err(refused)?;
    let Some((spawned, streams)) = Spawned::start(runner, exec).map_err(refused)? else { return Ok(None) };
    let declined = async {
        spawned.declined().await;
        Ok(None)
    };
    let follow = async { watch.follow(runner, caller, &spawned, streams, async { Ok(()) }).await.map(Some) };
    future::or(declined, follow).await
}

pub fn start(runner: &Rc<Runner>, exec: &Exec) -> Result<(Watch, Rc<Process>, Streams)> {
    let watch = Watch::begin(runner, WatchOptions::of(exec)?)?;
    let (defaults, shell) = (runner.defaults(), runner.image_shell()?);
    let execute = |stdio: &Stdio| {
        mounts::enter(exec.mounts.as_deref().unwrap_or_default())?;
        program::execute(exec, &defaults, shell, stdio)
    };
    let (process, streams) = match &exec.terminal {
        None => {
            Process::spawn_on(runner, Kind::Command, Streams::open(exec.stdin, exec.merge_output)?, execute)?
        }
        Some(size) if exec.streamed => terminal::spawn(runner, size, exec.stdin, execute)?,
        Some(_) => return Err(Fault::invalid("only a streamed command can have a terminal")),
    };
    Ok((watch, Rc::new(process), streams))
}

/// How a request wants its command watched.
#[derive(Clone, Copy, Debug)]
pub struct WatchOptions {
    pub timeout: Option<Duration>,
    pub cap_bytes: usize,
    streamed: bool,
}

impl WatchOptions {
    pub fn of(exec: &Exec) -> Result<Self> {
        let (timeout, cap_bytes) = (exec.timeout()?, exec.output_cap_bytes()?);
        check_text(exec).map(|()| Self { timeout, cap_bytes, streamed: exec.streamed })
    }
}

/// Takes a command to its result. It begins just before the command does.
#[derive(Debug)]
pub struct Watch {
    options: WatchOptions,
    kills_before: u64,
    start: Instant,
}

impl Watch {
    pub fn begin(runner: &Runner, options: WatchOptions) -> Result<Self> {
        Ok(Self { options, kills_before: runner.vouch()?, start: clock::now() })
    }

    /// For a later call on the same command, which may have run out of memory in between.
    pub fn resume(&self, options: WatchOptions) -> Self {
        Self { options, kills_before: self.kills_before, start: clock::now() }
    }

    /// Relays the command's input, and after `announce` its output.
    pub async fn follow(
        self,
        runner: &Runner,
        caller: Caller<'_>,
        command: &impl Running,
        Streams { stdin, stdout, stderr }: Streams,
        announce: impl Future<Output = Result<()>>,
    ) -> Result<Report> {
        let output = async {
            announce.await?;
            let collect = |output, stream| self.collect(output, stream, command, caller);
            future::try_zip(collect(Some(stdout), Stream::Stdout), collect(stderr, Stream::Stderr)).await
        };
        // The verdict is reached when the command ends, however slowly the caller reads.
        let result = future::try_zip(self.verdict(runner, command), output);
        let (exit, (stdout, stderr)) = future::or(result, stdin.feed(caller)).await?;
        command.check_faults()?;

        let (stdout_dropped_bytes, stderr_dropped_bytes) = (stdout.dropped_bytes(), stderr.dropped_bytes());
        let exit = Exit { stdout_dropped_bytes, stderr_dropped_bytes, ..exit };
        Ok(Report { exit, stdout, stderr })
    }

    async fn verdict(&self, runner: &Runner, command: &impl Running) -> Result<Exit> {
        let (ending, timed_out) = wait(command, self.options.timeout).await?;
        self.exit(
            runner,
            if timed_out { Progress::TimedOut } else { Progress::Ended(ending) },
            command.spent(),
        )
    }

    pub fn exit(&self, runner: &Runner, progress: Progress, spent: Spent) -> Result<Exit> {
        let duration_s = (clock::now() - self.start).as_secs_f64();
        let kills = runner.vouch()?;
        let memory_ran_out = kills > self.kills_before;
        let killed = KILLED.into();
        // A shell reports its killed child by this code.
        let was_killed = |ending| ending == End::Signal(libc::SIGKILL) || ending == End::Code(killed);
        let (status, exit_code) = match progress {
            Progress::Waiting => (Status::Waiting, NO_CODE),
            Progress::Running => (Status::Running, NO_CODE),
            Progress::TimedOut => (Status::TimedOut, killed),
            Progress::Killed => (Status::Signaled, killed),
            Progress::Ended(ending) if was_killed(ending) && memory_ran_out => (Status::OutOfMemory, killed),
            Progress::Ended(ending @ End::Signal(_)) => (Status::Signaled, ending.exit_code()),
            Progress::Ended(End::Code(code)) => (Status::Exited, code),
        };
        if exit_code != 0 {
            runner.refused.look_for_full_spaces();
        }
        let refusals =
            Some(runner.refused.take(runner.cgroups, kills)).filter(|refusals| !refusals.is_empty());
        let Spent { cpu, max_rss_bytes } = spent;
        Ok(Exit {
            status,
            exit_code,
            duration_s,
            refusals,
            cpu_s: cpu.as_secs_f64(),
            max_rss_bytes,
            ..Exit::default()
        })
    }

    /// Sends streamed output as it comes. Other output is kept, so that a slow caller never slows the command.
    async fn collect(
        &self,
        output: Option<Output>,
        stream: Stream,
        command: &impl Running,
        caller: Caller<'_>,
    ) -> Result<Capture> {
        let mut capture = Capture::new(self.options.cap_bytes);
        let sink = async |bytes: &[u8]| {
            if self.options.streamed {
                return caller.send_bytes(stream, bytes).await;
            }
            capture.push(bytes);
            Ok(())
        };
        if let Some(output) = output {
            output.pump(command, sink).await?;
        }
        Ok(capture)
    }
}

/// How the command ended, and whether its time had run out.
async fn wait(command: &impl Running, timeout: Option<Duration>) -> Result<(End, bool)> {
    let Some(timeout) = timeout else { return Ok((command.ended().await, false)) };
    let lapse = match Allowance::new(timeout).spend_on(command.ended()).await {
        Ok(ending) => return Ok((ending, false)),
        Err(lapse) => lapse,
    };
    command.kill()?;
    let ending = command.ended().await;
    if lapse == Lapse::Spent { Ok((ending, true)) } else { Err(Fault::overstretched(timeout)) }
}

pub fn check_text(exec: &Exec) -> Result<()> {
    let mut texts = exec.argv.iter().flatten().chain(&exec.script).chain(&exec.cwd);
    if texts.any(|text| text.contains('\0')) {
        return Err(
            Fault::invalid("a command cannot hold a NUL byte; pass binary data as stdin").by_workload()
        );
    }
    exec.env_files.as_deref().map_or(Ok(()), message::check_env)?;
    message::check_env(&exec.env).map_err(Fault::by_workload)
}
