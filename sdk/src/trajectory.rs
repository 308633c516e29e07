//! The commands that a sandbox has run, with their results.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use dsec_proto::limits::MAX_OUTPUT_BYTES;
use dsec_proto::link::Received;
use dsec_proto::message::{self, Action, ReadTrajectory, Stream};
use dsec_proto::{Body, Call};

use crate::info::{after_epoch, by_name, seconds};
use crate::reconnect::Losses;
use crate::sandbox::append;
use crate::{Error, Exit, Result, Sandbox};

/// One command.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// Rises from 1 in the order that the commands were started.
    pub number: u64,
    pub started: SystemTime,
    /// `None` unless the user gave one.
    pub key: Option<String>,
    /// A command has either this or a script.
    pub argv: Option<Vec<String>>,
    pub script: Option<String>,
    /// In place of both, for a write or an upload that has a key.
    pub path: Option<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub timeout: Option<Duration>,
    /// The number of the persistent shell that ran it.
    pub session: Option<u64>,
    /// Whether it was [started](Sandbox::start), so that its output came as it was written.
    pub streamed: bool,
    pub merge_output: bool,
    /// `run` for a plain command. For an [interactive](crate::Session::interact) one: `interact`, `send`, `send_eof`,
    /// `interrupt`, `wait` or `kill`.
    pub action: &'static str,
    /// What a `send` typed.
    pub input: Option<String>,
    /// `None` while it runs.
    pub outcome: Option<std::result::Result<Exit, Error>>,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    /// The node no longer has its output, or has only the start of a long command.
    pub incomplete: bool,
    /// What the sandbox was refused from the start of this command to that of the next.
    pub refusals: Vec<Refusal>,
}

/// Something that a sandbox tried and was not let to do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// `connection`, `lookup`, `system_call` or `limit`; or `other`, from a newer node.
    pub kind: &'static str,
    /// What was tried, in printable ASCII, or `(others)` for all that there was no room to name.
    pub target: String,
    pub count: u64,
    pub first: SystemTime,
}

/// Reads steps one at a time, since together they can be large.
#[derive(Debug)]
pub struct Trajectory {
    sandbox: Sandbox,
    call: Option<Call>,
    /// The step whose output is arriving.
    reading: Option<Step>,
    /// The number of the last step given out. After a lost connection, reading goes on from there.
    given: u64,
    last: Option<u64>,
    losses: Losses,
}

impl Sandbox {
    /// Its commands in order. They can be read for a time after it has ended, too.
    pub fn trajectory(&self) -> Trajectory {
        let (call, reading, given, last, losses) = Default::default();
        Trajectory { sandbox: self.clone(), call, reading, given, last, losses }
    }
}

impl Trajectory {
    /// Has it read only the steps with these numbers.
    #[must_use]
    pub fn only(self, numbers: RangeInclusive<u64>) -> Self {
        let (given, last) = (numbers.start().saturating_sub(1), Some(*numbers.end()));
        Self { call: None, reading: None, given, last, ..self }
    }

    /// Gives `None` after the last.
    pub async fn next_step(&mut self) -> Result<Option<Step>> {
        loop {
            match self.read().await {
                Ok(Some(step)) if step.number <= self.given => {}
                Ok(step) => return Ok(step.inspect(|step| self.given = step.number)),
                Err(error) => {
                    (self.call, self.reading) = (None, None);
                    self.losses.count(self.sandbox.client(), error)?;
                }
            }
        }
    }

    async fn read(&mut self) -> Result<Option<Step>> {
        let call = match &mut self.call {
            Some(call) => call,
            none => {
                let request = ReadTrajectory {
                    sandbox: self.sandbox.id().to_owned(),
                    first_step: self.given.saturating_add(1),
                    last_step: self.last,
                    without_output: false,
                };
                none.insert(self.sandbox.client().call(request).await?)
            }
        };
        loop {
            match (call.receive().await?, &mut self.reading) {
                (Received::More(Body::Step(next)), reading) => {
                    if let Some(whole) = reading.replace(Step::from_wire(*next)) {
                        return Ok(Some(whole));
                    }
                }
                (Received::More(Body::Chunk(chunk)), Some(Step { stdout, stderr, .. })) => {
                    let kept = if chunk.stream == Stream::Stderr { stderr } else { stdout };
                    append(kept, &chunk.data, MAX_OUTPUT_BYTES)?;
                }
                (Received::Last(Body::Done(_)), reading) => return Ok(reading.take()),
                (other, _) => return Err(other.into_body().unexpected().into()),
            }
        }
    }
}

impl Step {
    fn from_wire(step: message::Step) -> Self {
        let command = *step.command;
        let fault = step.fault.map(|fault| Err((*fault).into()));
        let (script, input) =
            if command.action == Action::Send { (None, command.script) } else { (command.script, None) };
        Self {
            number: step.number,
            started: after_epoch(seconds(step.started_unix_s)),
            key: command.key.filter(|_| !command.key_is_transient),
            argv: command.argv,
            script,
            path: command.destination.map(|to| to.path),
            env: by_name(command.env),
            cwd: command.cwd,
            user: command.user,
            timeout: command.timeout_s.map(seconds),
            session: command.session,
            streamed: command.streamed,
            merge_output: command.merge_output,
            action: command.action.label(),
            input,
            outcome: fault.or_else(|| step.exit.map(|exit| Exit::from_wire(&exit))),
            stdout: Vec::new(),
            stderr: Vec::new(),
            incomplete: step.incomplete,
            refusals: step.refusals.into_iter().flatten().map(Refusal::from_wire).collect(),
        }
    }
}

impl Refusal {
    fn from_wire(message::Refusal { kind, target, count, unix_s }: message::Refusal) -> Self {
        Self { kind: kind.label(), target, count, first: after_epoch(seconds(unix_s)) }
    }
}
