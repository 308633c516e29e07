//! One step of a call, its compile or its run, from its start to its `Exit`.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use dsec_linux::channel::Channel;
use dsec_linux::process::{Fork, Forked, close_on_exec, confine_to_cores};
use dsec_linux::reap::Spent;
use dsec_proto::guest::{Due, Tick};
use dsec_proto::limits::{CHUNK_BYTES, stretched};
use dsec_proto::message::{Exec, Exit, Status, Stream};
use dsec_proto::{Code, Fault, Result};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, WaitOptions};

use super::frames::Frames;
use super::{ForkServer, unavailable};
use crate::capture::Capture;
use crate::process::{OUTPUT_GRACE, open_pipe, parse_fault, send_fault};
use crate::program;

/// Pipes mostly close a moment after the main process has ended, which is not worth a message.
const QUIET_GRACE: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub struct Step {
    pub main: Main,
    /// The reading ends of stdout and stderr.
    pub output: [OwnedFd; 2],
    pub started: Instant,
}

/// The step's main process.
#[derive(Debug)]
pub enum Main {
    Child(Pid),
    /// A child of the zygote, which sends its wait status and what it used here.
    Forked(Channel),
}

impl Step {
    /// Returns once the program has been executed, so that its time starts there.
    pub fn start(
        server: &ForkServer,
        exec: &Exec,
        stdin: &File,
        join_files: &[OwnedFd],
        cores: &[usize],
    ) -> Result<Self> {
        kill_all();
        let (stdout, stderr, (faults, fault_writer)) = (open_pipe()?, open_pipe()?, open_pipe()?);
        let child = |forked: Forked| {
            let joined = join_files.iter().try_for_each(|file| rustix::io::write(file, b"0").map(drop));
            let kept = [stdin.as_fd(), stdout.1.as_fd(), stderr.1.as_fd(), fault_writer.as_fd()];
            let Ok([_stdin, _stdout, stderr, fault_writer]) = forked.keep_only(kept) else { return u8::MAX };
            let execute = || {
                dsec_linux::signal::unblock_all();
                joined.and(rustix::process::setsid()).map_err(Fault::internal)?;
                close_on_exec(&fault_writer).map_err(Fault::internal)?;
                confine_to_cores(rustix::process::getpid(), cores).map_err(Fault::internal)?;
                server.user.assume()?;
                let code = program::execute_as(&server.user, exec, &server.defaults, &stderr)?;
                match exec.argv.iter().flatten().next() {
                    // Scoring this would fail every program. A path may be one that the call was to make.
                    Some(tool) if !tool.starts_with("./") => {
                        let cause = match code {
                            program::NOT_FOUND => "the image has no",
                            _ => "the image's user cannot execute",
                        };
                        Err(Fault::new(
                            Code::Unsupported,
                            format!("{cause} {tool}, which this language needs"),
                        ))
                    }
                    _ => Ok(code),
                }
            };
            execute().unwrap_or_else(|fault| send_fault(&fault_writer, fault))
        };
        let pid = server.alone.fork(Fork::PLAIN, child).map_err(unavailable)?;
        drop(fault_writer);
        let mut complaint = Vec::new();
        File::from(faults).read_to_end(&mut complaint).map_err(unavailable)?;
        parse_fault(&complaint)?;
        Ok(Self { main: Main::Child(pid), output: [stdout.0, stderr.0], started: Instant::now() })
    }

    /// Waits for the end, and sends the output and the `Exit`. The engine knows whether memory ran out.
    pub fn finish(self, server: &ForkServer, exec: &Exec, engine: &mut Frames) -> Result<()> {
        let cap_bytes = exec.output_cap_bytes()?;
        for pipe in &self.output {
            // The call can open its own pipes for reading, and empty one after we have polled it.
            rustix::io::ioctl_fionbio(pipe, true).map_err(Fault::internal)?;
        }
        let mut streams = self.output.map(|pipe| (Some(pipe), Capture::new(cap_bytes)));
        // Only the engine can see what holds the step back, so it says when the time is up.
        let timeout = exec.timeout()?.unwrap_or(Duration::ZERO);
        let (mut deadline, mut is_due) = (Some(self.started + stretched(timeout)), false);
        let (mut ended, mut killed_at, mut spent) = (None, None, Spent::default());
        let mut is_grace_open = false;
        let reports = match &self.main {
            Main::Child(_) => None,
            Main::Forked(reports) => Some(reports.as_fd()),
        };

        while ended.is_none() || streams.iter().any(|(pipe, _)| pipe.is_some()) {
            let [stdout, stderr] = [0, 1].map(|index| streams[index].0.as_ref().map(AsFd::as_fd));
            let (deaths, report) = (Some(server.deaths.as_fd()), reports.filter(|_| ended.is_none()));
            let [has_stdout, has_stderr, has_deaths, has_report, has_order] =
                wait([stdout, stderr, deaths, report, Some(engine.as_fd())], deadline)?;
            if has_order {
                Tick::try_from(engine.receive()?)?;
                if ended.is_none() && killed_at.is_none() {
                    (deadline, is_due) = (Some(self.started + timeout), true);
                }
            }
            for ((pipe, capture), is_ready) in streams.iter_mut().zip([has_stdout, has_stderr]) {
                pipe.take_if(|pipe| is_ready && !read_into(capture, pipe));
            }
            if has_order && is_grace_open {
                break;
            }

            let mut status = None;
            for reaped in has_deaths.then(|| server.reap()).into_iter().flatten() {
                spent = spent.plus(reaped.spent);
                if matches!(self.main, Main::Child(main) if main == reaped.pid) {
                    status = Some(reaped.status.into_raw());
                }
            }
            if let (Main::Forked(reports), true) = (&self.main, has_report) {
                let report = reports.receive_text().ok().as_deref().and_then(parse_report);
                let (reported, used) =
                    report.ok_or_else(|| unavailable("the preloaded interpreter ended"))?;
                (status, spent) = (Some(reported), spent.plus(used));
            }

            let now = Instant::now();
            if let (None, Some(status)) = (ended, status) {
                ended = Some((status, killed_at.unwrap_or(now) - self.started));
                deadline = Some(now + QUIET_GRACE);
            } else if deadline.is_some_and(|deadline| now >= deadline) {
                if is_grace_open {
                    return Err(Fault::overstretched(OUTPUT_GRACE));
                } else if ended.is_some() {
                    engine.send(Due { in_s: Some(OUTPUT_GRACE.as_secs_f64()) })?;
                    engine.flush()?;
                    (deadline, is_grace_open) = (Some(now + stretched(OUTPUT_GRACE)), true);
                    continue;
                }
                // Only its status tells whether it was still running: the zygote may be late with it.
                signal_all();
                (killed_at, deadline) = (Some(now), None);
            }
        }

        if killed_at.is_some() && !is_due {
            return Err(Fault::overstretched(timeout));
        }
        let [(_, stdout), (_, stderr)] = streams;
        for (capture, stream) in [(&stdout, Stream::Stdout), (&stderr, Stream::Stderr)] {
            capture.parts().iter().try_for_each(|part| engine.send_bytes(stream, part))?;
        }
        let (status, duration) = ended.unwrap_or_default();
        let (status, exit_code) = match libc::WTERMSIG(status) {
            _ if libc::WIFEXITED(status) => (Status::Exited, libc::WEXITSTATUS(status)),
            libc::SIGKILL if killed_at.is_some() => (Status::TimedOut, 128 + libc::SIGKILL),
            signal => (Status::Signaled, 128 + signal),
        };
        engine.send(Exit {
            status,
            exit_code,
            duration_s: duration.as_secs_f64(),
            stdout_dropped_bytes: stdout.dropped_bytes(),
            stderr_dropped_bytes: stderr.dropped_bytes(),
            cpu_s: spent.cpu.as_secs_f64(),
            max_rss_bytes: spent.max_rss_bytes,
            ..Exit::default()
        })
    }
}

/// The zygote's: a wait status, microseconds of CPU, and kilobytes.
fn parse_report(text: &str) -> Option<(i32, Spent)> {
    let mut words = text.split(' ');
    let status = words.next()?.parse().ok()?;
    let mut number = || words.next()?.parse::<u64>().ok();
    Some((
        status,
        Spent { cpu: Duration::from_micros(number()?), max_rss_bytes: number()?.saturating_mul(1024) },
    ))
}

/// Ends every other process of the call container.
pub fn kill_all() {
    // Signalling looks at every process of the host, and most calls leave none.
    if rustix::process::wait(WaitOptions::NOHANG).is_ok() {
        signal_all();
        while rustix::process::wait(WaitOptions::empty()).is_ok() {}
    }
}

pub fn signal_all() {
    // Group 1 stands for every process in the caller's pid namespace but the caller.
    let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
}

/// Which of `watched` can be read, which is none at the deadline.
fn wait<const N: usize>(watched: [Option<BorrowedFd>; N], deadline: Option<Instant>) -> Result<[bool; N]> {
    let mut polled: Vec<_> = watched.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).try_into());
    let left = left.transpose().map_err(Fault::internal)?;
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, left.as_ref())).map_err(unavailable)?;
    let mut ready = polled.iter().map(|fd| !fd.revents().is_empty());
    Ok(watched.map(|fd| fd.is_some() && ready.next() == Some(true)))
}

/// Returns whether the pipe is still open.
pub fn read_into(capture: &mut Capture, pipe: impl AsFd) -> bool {
    let mut bytes = Vec::with_capacity(CHUNK_BYTES);
    let outcome = rustix::io::read(pipe, spare_capacity(&mut bytes));
    capture.push(&bytes);
    matches!(outcome, Ok(1..) | Err(rustix::io::Errno::AGAIN))
}
