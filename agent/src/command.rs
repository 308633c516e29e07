//! An `Exec` call, from fork to result.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use dsec_linux::cgroup::OutOfMemory;
use dsec_proto::message::{self, Exec, Exit, Started, Status, Stream};
use dsec_proto::{Call, Code, Fault, Result};
use futures_lite::future;
use rustix::process::Signal;

use crate::capture::Capture;
use crate::process::{End, Kind, Output, Process, Streams};
use crate::{Agent, program};

const KILLED: i32 = 128 + libc::SIGKILL;

pub async fn run(agent: &Rc<Agent>, call: &Call, exec: &Exec) -> Result<Exit> {
    let (timeout, cap_bytes) = (exec.timeout()?, exec.output_cap_bytes()?);
    check_text(exec)?;
    let defaults = agent.defaults();
    let kills_before = memory_kills(agent)?;
    let start = Instant::now();
    let (process, Streams { stdin, stdout, stderr }) =
        Process::spawn(agent, Kind::Command, exec.stdin, |[_, _, stderr]| {
            program::execute(exec, &defaults, stderr)
        })?;
    let process = Rc::new(process);

    // The verdict is reached when the command ends, however slowly the caller reads.
    let verdict = async {
        let (ending, timed_out) = wait(&process, timeout).await?;
        let duration_s = start.elapsed().as_secs_f64();
        let memory_ran_out = memory_kills(agent)? > kills_before;
        let (status, exit_code) = match ending {
            _ if timed_out => (Status::TimedOut, KILLED),
            // A shell reports its killed child by this code.
            End::Signal(libc::SIGKILL) | End::Code(KILLED) if memory_ran_out => (Status::OutOfMemory, KILLED),
            End::Signal(signal) => (Status::Signaled, 128 + signal),
            End::Code(code) => (Status::Exited, code),
        };
        Ok(Exit { status, exit_code, duration_s, ..Exit::default() })
    };
    let output = async {
        if exec.streamed {
            process.started().await?;
            call.send(Started { job: agent.jobs.add(&process) }).await?;
        }
        let collect =
            |output, stream| collect(output, stream, &process, exec.streamed.then_some(call), cap_bytes);
        future::try_zip(collect(stdout, Stream::Stdout), collect(stderr, Stream::Stderr)).await
    };
    let (exit, (stdout, stderr)) = future::or(future::try_zip(verdict, output), stdin.feed(call)).await?;
    process.check_complaints()?;

    for (capture, stream) in [(&stdout, Stream::Stdout), (&stderr, Stream::Stderr)] {
        for part in capture.parts() {
            call.send_bytes(stream, part).await?;
        }
    }
    Ok(Exit {
        stdout_dropped_bytes: stdout.dropped_bytes(),
        stderr_dropped_bytes: stderr.dropped_bytes(),
        ..exit
    })
}

/// Sends output to `live` as it comes. Without that, keeps it, so that a slow caller never slows the command.
async fn collect(
    output: Output,
    stream: Stream,
    process: &Process,
    live: Option<&Call>,
    cap_bytes: usize,
) -> Result<Capture> {
    let mut capture = Capture::new(cap_bytes);
    let sink = async |bytes: &[u8]| {
        match live {
            Some(call) => call.send_bytes(stream, bytes).await?,
            None => capture.push(bytes),
        }
        Ok(())
    };
    output.pump(process, sink).await?;
    Ok(capture)
}

/// How the main process ended, and whether its time had run out.
async fn wait(process: &Process, timeout: Option<Duration>) -> Result<(End, bool)> {
    let in_time = match timeout {
        Some(timeout) => tokio::time::timeout(timeout, process.ended()).await.is_ok(),
        None => true,
    };
    if !in_time {
        process.signal(Signal::KILL)?;
    }
    Ok((process.ended().await, !in_time))
}

/// After the host has taken one of its processes, even between calls, nothing that a sandbox does can be scored.
fn memory_kills(agent: &Agent) -> Result<u64> {
    match agent.cgroups.out_of_memory().map_err(Fault::internal)? {
        OutOfMemory { kills, by_host: false } => Ok(kills),
        _ => Err(Fault::new(
            Code::SandboxLost,
            "the node ran out of memory, and killed a process of this sandbox",
        )),
    }
}

fn check_text(exec: &Exec) -> Result<()> {
    let mut texts = exec.argv.iter().flatten().chain(&exec.script).chain(&exec.cwd);
    if texts.any(|text| text.contains('\0')) {
        return Err(Fault::invalid("a command cannot hold a NUL byte; pass binary data as stdin"));
    }
    message::check_env(&exec.env)
}

/// The streamed commands, which callers can signal.
#[derive(Debug, Default)]
pub struct Jobs {
    started: Cell<u64>,
    running: RefCell<HashMap<u64, Weak<Process>>>,
}

impl Jobs {
    fn add(&self, process: &Rc<Process>) -> u64 {
        let mut running = self.running.borrow_mut();
        running.retain(|_, process| process.strong_count() > 0);
        self.started.update(|count| count + 1);
        running.insert(self.started.get(), Rc::downgrade(process));
        self.started.get()
    }

    /// A job that has ended ignores every signal.
    pub fn signal(&self, request: &message::Signal) -> Result<()> {
        let signal = Signal::from_named_raw(request.number)
            .ok_or_else(|| Fault::invalid(format!("{} is not a signal from 1 to 31", request.number)))?;
        let process = self.running.borrow().get(&request.job).and_then(Weak::upgrade);
        process.map_or(Ok(()), |process| process.signal(signal))
    }
}
