//! Commands, as the steps of a sandbox's trajectory.
//!
//! ```text
//!               a new key, or none            the agent's result             the journal has it
//! Exec ─▶ Began ──────────────────▶ running ──────────────────▶ Finished ────────────────────▶ Forget
//!   └─ a known key joins here ─────────┘       or is replayed from here ─┘
//! ```
//!
//! Until `Forget` the agent holds the request and the result. So at every moment one of the two has them, and an
//! engine that dies in between costs neither a result nor a second run. A step belongs to its sandbox, and requests
//! only watch it. A streamed one is the exception: no agent holds it, and it ends with its request.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use dsec_journal::{Entry, Log, Record};
use dsec_proto::journal::{Began, Finished};
use dsec_proto::message::{Exec, Exit};
use dsec_proto::{Code, Fault, Result, SandboxId};

use super::context::{Context, Open};
use super::state::Sandbox;
use super::{Closing, Effect, Reply, RequestId, Run, rolled_back};
use crate::keys;

/// The most that a record holds of a command, or of its output. More goes to a file.
pub const INLINE_BYTES: usize = 1024;
const PREVIEW_CHARS: usize = 200;

/// A user's key is never forgotten while its sandbox lives, so their number has a limit.
const MAX_KEYED_STEPS: usize = 65_536;

/// How long a command with a transient key waits for its client, which connects again at once if it lives.
const GRACE_AFTER_LOSS: Duration = Duration::from_secs(1);
/// After a restart, thousands of clients come back together from their back-off.
const GRACE_AFTER_RESTART: Duration = Duration::from_secs(60);
/// How long an agent may take to hand over the results that it holds.
const HANDOVER: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Step {
    /// Each with whether it repeats an earlier request.
    watchers: Vec<(RequestId, bool)>,
    /// How long it runs on once its last watcher is disconnected. With a user's key, that is for ever.
    grace: Option<Duration>,
    cancel_at: Option<Duration>,
    was_adopted: bool,
    is_streamed: bool,
    pub result: Option<Arc<Finished>>,
}

/// What a sandbox's steps wait for, kept apart so that no event has to look at all of them.
#[derive(Debug, Default)]
pub(super) struct StepDeadlines {
    /// Each step's `cancel_at`, with its number.
    cancels: BTreeSet<(Duration, u64)>,
    /// The adopted steps that have no result yet. Until this time, they may have ended before their adoption.
    awaited: usize,
    handover_by: Duration,
}

impl StepDeadlines {
    pub fn next(&self) -> impl Iterator<Item = Duration> {
        let handover = (self.awaited > 0).then_some(self.handover_by);
        self.cancels.first().map(|(time, _)| *time).into_iter().chain(handover)
    }

    fn set_cancel(&mut self, number: u64, step: &mut Step, at: Option<Duration>) {
        if let Some(earlier) = std::mem::replace(&mut step.cancel_at, at) {
            self.cancels.remove(&(earlier, number));
        }
        self.cancels.extend(at.map(|time| (time, number)));
    }
}

impl Sandbox {
    /// Answers a command whose key is known, and gives whether it was.
    pub(super) fn repeat(&mut self, context: &mut Context, request: RequestId, exec: &Exec) -> bool {
        let reply = match find(context, self.id, exec) {
            Ok(None) => return false,
            Ok(Some((number, entry))) => match self.steps.get_mut(&number) {
                Some(Step { result: Some(result), grace, .. }) => repeated(result.clone(), grace.is_none()),
                Some(step) => {
                    step.watchers.push((request, true));
                    self.deadlines.set_cancel(number, step, None);
                    // Whoever asks for a paused command needs it to go on. An SDK's own repeat asks for nothing new.
                    self.wants_wake |= keys::is_users(exec);
                    context.reply(request, Reply::Watching(number), Open::Watching(self.id, number));
                    return true;
                }
                None => saved(entry, || self.end_reason().cloned().unwrap_or_else(|| self.id.unknown())),
            },
            Err(conflict) => Err(conflict),
        };
        context.finish(request, reply);
        true
    }

    pub(super) fn start_step(&mut self, context: &mut Context, request: RequestId, exec: Exec) {
        let (number, run) = match self.begin_call().and_then(|()| self.number_step(context, exec)) {
            Ok(begun) => begun,
            Err(fault) => return context.finish(request, Err(fault)),
        };
        let step = Step { watchers: vec![(request, false)], ..step_of(&run.exec) };
        self.steps.insert(number, step);
        let reply = if run.exec.streamed {
            Reply::Stream(number, run)
        } else {
            context.emit(Effect::Run(self.id, run));
            Reply::Watching(number)
        };
        context.reply(request, reply, Open::Watching(self.id, number));
    }

    /// For a call that has been counted. After a failure it is not.
    fn number_step(&mut self, context: &mut Context, exec: Exec) -> Result<(u64, Box<Run>)> {
        let history = context.history(self.id).expect("a live sandbox is never forgotten");
        let number = history.next_number();
        let allowed = match history.lasting_steps() >= MAX_KEYED_STEPS && keys::is_users(&exec) {
            true => {
                Err(Fault::invalid(format!("a sandbox takes at most {MAX_KEYED_STEPS} commands with keys")))
            }
            false => Ok(()),
        };
        let unix_s = context.now.unix_s;
        let begun =
            context.journal.check_room().and(allowed).and_then(|()| begin(context, number, exec, unix_s));
        begun.map(|run| (number, run)).inspect_err(|_| self.life.finish_call(context.now.monotonic))
    }

    /// Takes over the steps that the agent holds. Any other that began never reached it, unless it was `lost` with an
    /// earlier agent.
    pub(super) fn adopt_steps(
        &mut self,
        context: &mut Context,
        held: Vec<Exec>,
        lost: Option<Fault>,
    ) -> Result<()> {
        let id = self.id;
        for mut exec in held {
            let number =
                exec.step.take().filter(|number| *number < u64::MAX / 2 && !self.steps.contains_key(number));
            let number =
                number.ok_or_else(|| Fault::protocol("the agent holds a step with no number of its own"))?;
            // An agent is not trusted to name another sandbox.
            (exec.sandbox, exec.streamed) = (id.to_string(), false);
            keys::check_command(&exec)?;
            let history = context.history(id).expect("a live sandbox is never forgotten");
            if history.step(number).is_some_and(Entry::is_finished) {
                context.emit(Effect::Forget(id, number));
                continue;
            }
            // The journal may lack it, or have a withdrawn step of the same number.
            let began = history.step(number).map(|entry| entry.began().unix_s);
            let adopted = Some(began.unwrap_or_else(|| history.created().info.created_unix_s));
            let run = begin(context, number, exec, began.unwrap_or(context.now.unix_s))?;
            let (mut step, now) = (Step { was_adopted: true, ..step_of(&run.exec) }, context.now.monotonic);
            let cancel_at = step.grace.map(|_| now + GRACE_AFTER_RESTART);
            self.deadlines.set_cancel(number, &mut step, cancel_at);
            (self.deadlines.awaited, self.deadlines.handover_by) =
                (self.deadlines.awaited + 1, now + HANDOVER);
            self.life.adopt_call();
            self.steps.insert(number, step);
            context.emit(Effect::Run(id, Run { adopted, ..*run }.into()));
        }

        for (number, is_streamed) in self.unadopted_steps(context) {
            let fault = match is_streamed {
                true => Fault::new(
                    Code::Unavailable,
                    "the engine was restarted, and the command ran on unwatched",
                ),
                false => never_started(Code::Unavailable),
            };
            context.append(conclusion(id, number, Err(lost.clone().unwrap_or(fault))));
        }
        Ok(())
    }

    /// For a taint that comes before the agent has said what it holds. They were under way as much as any.
    pub(super) fn fail_unadopted_steps(&self, context: &mut Context) {
        let Some(cause) = self.fault_for_results() else { return };
        for (number, _) in self.unadopted_steps(context) {
            context.append(conclusion(self.id, number, Err(cause.clone())));
        }
    }

    /// Those that an earlier engine began, each with whether it is streamed.
    fn unadopted_steps(&self, context: &Context) -> Vec<(u64, bool)> {
        let steps = context.history(self.id).into_iter().flat_map(|history| history.steps(0));
        let unfinished =
            steps.filter(|(number, entry)| !entry.is_finished() && !self.steps.contains_key(number));
        unfinished.map(|(number, entry)| (number, entry.began().command.streamed)).collect()
    }

    pub(super) fn stop_watching(
        &mut self,
        context: &mut Context,
        request: RequestId,
        number: u64,
        closing: Closing,
    ) {
        let Some(step) = self.steps.get_mut(&number) else { return };
        step.watchers.retain(|(watcher, _)| *watcher != request);
        if step.is_streamed {
            // Its caller reports any step that it has been given, so this one has left before that.
            self.note_finish(context, conclusion(self.id, number, Err(never_started(Code::Cancelled))));
        } else if step.watchers.is_empty() && closing == Closing::Cancelled {
            // Not the caller's own fault, which could claim that the command had no effect.
            context.emit(Effect::Cancel(
                self.id,
                number,
                Fault::new(Code::Cancelled, "the call was cancelled"),
            ));
        } else if step.watchers.is_empty() {
            let cancel_at = step.grace.map(|grace| context.now.monotonic + grace);
            self.deadlines.set_cancel(number, step, cancel_at);
        }
    }

    pub(super) fn advance_steps(&mut self, context: &mut Context) {
        while let Some(&(_, number)) =
            self.deadlines.cancels.first().filter(|(time, _)| *time <= context.now.monotonic)
        {
            self.deadlines.cancels.pop_first();
            let message =
                "the command was killed, since its client lost the connection and did not return in time";
            context.emit(Effect::Cancel(self.id, number, Fault::new(Code::Unavailable, message)));
        }
    }

    /// Every result leaves through here, or is replayed from the journal.
    pub(super) fn note_exit(&mut self, context: &mut Context, result: &Arc<Finished>) {
        let cause = self.fault_for_results();
        let Some(step) = self.steps.get_mut(&result.number).filter(|step| step.result.is_none()) else {
            return;
        };
        let result = match cause {
            Some(cause) => Arc::new(conclusion(self.id, result.number, Err(cause))),
            None => result.clone(),
        };
        step.result = Some(result.clone());
        self.deadlines.set_cancel(result.number, step, None);
        self.deadlines.awaited -= usize::from(step.was_adopted);
        self.life.finish_call(context.now.monotonic);
        for (request, is_repeat) in step.watchers.drain(..) {
            context.finish(request, repeated(result.clone(), is_repeat && step.grace.is_none()));
        }
    }

    pub(super) fn note_finish(&mut self, context: &mut Context, finished: Finished) {
        // One that was delivered before the taint stands.
        let was_delivered = self.early_result(finished.number).is_some_and(|result| result.exit.is_some());
        let finished = Arc::new(match self.fault_for_results().filter(|_| !was_delivered) {
            Some(cause) => conclusion(self.id, finished.number, Err(cause)),
            None => finished,
        });
        self.note_exit(context, &finished);
        let (number, is_withdrawn) =
            (finished.number, finished.fault.as_ref().is_some_and(|fault| fault.had_no_effect));
        let is_held = self.steps.remove(&number).is_some_and(|step| !step.is_streamed && !is_withdrawn);
        context.append(Arc::unwrap_or_clone(finished));
        if is_held {
            context.forget_once_written(self.id, number);
        }
    }

    /// What takes the place of each result from now on. In a rollback that is once it has been recorded, since no new
    /// engine would then ask the agent.
    fn fault_for_results(&self) -> Option<Fault> {
        self.taint.as_deref().cloned().or_else(|| self.discards_results.then(|| rolled_back(self.id)))
    }

    /// Whether its agent may have results that are about to come, and that no record has.
    pub(super) fn awaits_handover(&self, context: &Context) -> bool {
        self.deadlines.awaited > 0 && self.deadlines.handover_by > context.now.monotonic
    }

    /// Whether callers have had a result that the journal's index lacks.
    pub(super) fn has_unrecorded_results(&self, context: &Context) -> bool {
        self.awaits_handover(context) || self.steps.values().any(|step| step.result.is_some())
    }

    /// Whether the journal is still to get the result of a step that its agent held.
    pub(super) fn has_unrecorded_steps(&self) -> bool {
        self.steps.values().any(|step| !step.is_streamed)
    }

    /// For a sandbox that is gone.
    pub(super) fn dismiss_watchers(&mut self, context: &mut Context, reason: &Fault) {
        self.deadlines = StepDeadlines::default();
        for (request, _) in std::mem::take(&mut self.steps).into_values().flat_map(|step| step.watchers) {
            context.finish(request, Err(reason.clone()));
        }
    }
}

/// The end of a step, as yet without its output.
pub fn conclusion(id: SandboxId, number: u64, outcome: Result<Exit>) -> Finished {
    let (exit, fault) = match outcome {
        Ok(exit) => (Some(exit.into()), None),
        // An agent may have written it.
        Err(fault) => (None, Some(Fault { message: format!("{:.1024}", fault.message), ..fault }.into())),
    };
    Finished { sandbox: id.to_string(), number, exit, fault, ..Finished::default() }
}

/// Answers a command for a sandbox that has been removed.
pub(super) fn replay(context: &Context, id: SandboxId, exec: &Exec) -> Result<Reply> {
    let (_, entry) = find(context, id, exec)?.ok_or_else(|| context.recorded_end(id))?;
    saved(entry, || context.recorded_end(id))
}

/// The step that has the command's key.
pub(super) fn find<'a>(context: &'a Context, id: SandboxId, exec: &Exec) -> Result<Option<(u64, &'a Entry)>> {
    let found = exec.key.as_deref().zip(context.history(id)).and_then(|(key, history)| {
        let number = history.step_of_key(key)?;
        Some((key, number, history.step(number)?))
    });
    match found {
        Some((key, _, entry)) if entry.began().digest != keys::command_digest(exec) => {
            Err(keys::conflict(key, "command"))
        }
        found => Ok(found.map(|(_, number, entry)| (number, entry))),
    }
}

fn saved(entry: &Entry, end_reason: impl FnOnce() -> Fault) -> Result<Reply> {
    repeated(entry.finished().ok_or_else(end_reason)?.into(), keys::is_users(&entry.began().command))
}

/// A user who repeats a key is told that trying once more cannot help.
fn repeated(result: Arc<Finished>, is_users_repeat: bool) -> Result<Reply> {
    match result.fault.as_deref() {
        Some(fault) if is_users_repeat && !fault.had_no_effect => Err(Fault {
            message: format!("{fault}; the command may have had effects, so its key will never run it again"),
            retryable: false,
            ..fault.clone()
        }),
        _ => Ok(Reply::Finished(result)),
    }
}

fn step_of(exec: &Exec) -> Step {
    let grace = if exec.key.is_some() { GRACE_AFTER_LOSS } else { Duration::ZERO };
    Step { grace: (!keys::is_users(exec)).then_some(grace), is_streamed: exec.streamed, ..Step::default() }
}

fn never_started(code: Code) -> Fault {
    Fault { had_no_effect: true, ..Fault::new(code, "it never reached the sandbox") }
}

/// Journals the start of a step.
fn begin(context: &mut Context, number: u64, exec: Exec, unix_s: f64) -> Result<Box<Run>> {
    let (command, whole) = match shorten(&exec) {
        Some(short) => (short, Some(Record::new(exec.clone())?)),
        None => (exec.clone(), None),
    };
    let (digest, spilled_bytes) = (keys::command_digest(&exec), whole.as_ref().map_or(0, Log::length_with));
    context.try_append(Began { number, unix_s, command: command.into(), digest, spilled_bytes })?;
    Ok(Run { exec: Exec { step: (!exec.streamed).then_some(number), ..exec }, whole, adopted: None }.into())
}

/// The start of a command that is too long for a record.
fn shorten(exec: &Exec) -> Option<Exec> {
    let variables =
        exec.env.iter().chain(exec.env_files.iter().flatten()).flat_map(|pair| [&pair.name, &pair.value]);
    let mounts = exec.mounts.iter().flatten().flat_map(|mount| mount.source.iter().chain([&mount.target]));
    let texts = exec
        .argv
        .iter()
        .flatten()
        .chain(&exec.script)
        .chain(&exec.cwd)
        .chain(&exec.user)
        .chain(variables)
        .chain(mounts);
    let start = |text: &String| format!("{text:.PREVIEW_CHARS$}");
    (texts.map(|text| text.len() + 8).sum::<usize>() > INLINE_BYTES).then(|| Exec {
        sandbox: exec.sandbox.clone(),
        job: None,
        argv: exec.argv.as_ref().map(|argv| argv.iter().take(2).map(start).collect()),
        script: exec.script.as_ref().map(start),
        env: Vec::new(),
        cwd: exec.cwd.as_ref().map(start),
        user: exec.user.as_ref().map(start),
        key: exec.key.clone(),
        stdin_digest: exec.stdin_digest.clone(),
        terminal: exec.terminal.clone(),
        destination: exec.destination.clone(),
        mounts: None,
        env_files: None,
        ..*exec
    })
}
