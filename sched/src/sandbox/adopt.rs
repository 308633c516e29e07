//! Taking over the sandboxes of an earlier engine.
//!
//! The journal says which sandboxes clients were told of, and each agent says what ran in it since the last write.

use std::time::Duration;

use dsec_proto::journal::Ended;
use dsec_proto::message::MarkKind;
use dsec_proto::{Code, Fault, Result, SandboxId};

use super::context::{Context, Party};
use super::deadline::Due;
use super::state::{Phase, Sandbox};
use super::{Effect, Lifetimes, Operation, Rejoined, Sandboxes};
use crate::{Ending, State};

impl Sandboxes {
    pub(super) fn adopt(&mut self, id: SandboxId, found: Result<(), &str>) {
        let context = &mut self.context;
        let group = context.recorded_group(id);
        if let Err(why) = found {
            let reason = Fault::new(Code::SandboxLost, format!("sandbox {id} was lost: {why}"));
            context.emit(Effect::End(id, Ending::Lost, reason.clone()));
            context.advance_rest_of(group.as_ref());
            let unix_s = context.now.unix_s;
            return context.append(Ended {
                sandbox: id.to_string(),
                unix_s,
                reason: reason.into(),
                frees_key: false,
                moved_to: None,
            });
        }
        let (now, history) = (context.now, context.history(id).expect("it was found by its history"));
        let created = history.created();
        let seconds = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
        let lifetimes = Lifetimes {
            idle: seconds(created.info.ttl_running_stop_s),
            paused: seconds(created.info.ttl_paused_stop_s),
        };
        let due = history.deadline().and_then(|record| Due::recorded(context, &record));
        let mut sandbox = Sandbox { group, due, ..Sandbox::new(id, lifetimes, Phase::Adopting) };
        // A create that repeats an attempt never got the id. One that repeats a key may have.
        sandbox.claims = created.key.is_some().into();
        sandbox.life.started(now.monotonic);
        // It is not idle while its calls are kept waiting.
        sandbox.life.adopt_call();
        if let Some(since) = history.paused_unix_s() {
            let left = lifetimes.paused.saturating_sub(seconds(now.unix_s - since));
            sandbox.is_asleep = sandbox.life.pause(now.monotonic, left);
        }
        let members = sandbox.group.as_deref().unwrap_or(&[id]).to_vec();
        let pending = context.history(members[0]).and_then(|head| head.marks().pending());
        if let Some(pending) = pending.clone().filter(|pending| pending.mark.kind == MarkKind::Rollback) {
            sandbox.phase = Phase::RollingBack { is_relaunching: false };
            context.due.push_back(Party::Sandbox(id));
            self.live.insert(id, sandbox.into());
            return self.adopt_rollback(members[0], members, pending);
        }
        sandbox.is_leaving = pending.is_some();
        let has_all_results = history.steps(0).all(|(_, entry)| entry.is_finished());
        sandbox.operate(context, Operation::Rejoin { may_stay_saved: sandbox.is_asleep && has_all_results });
        context.due.push_back(Party::Sandbox(id));
        self.live.insert(id, sandbox.into());
    }
}

impl Sandbox {
    pub(super) fn note_rejoined(&mut self, context: &mut Context, outcome: Result<Rejoined>) {
        let adopted = match outcome {
            Ok(Rejoined::Saved) => return self.note_settled(context, Ok(false)),
            Ok(Rejoined::Holding(held)) => self.adopt_steps(context, held, None),
            Ok(Rejoined::Restarted(fault)) => self.adopt_steps(context, Vec::new(), Some(fault)),
            Err(fault) => Err(fault),
        };
        match adopted {
            Ok(()) => self.operate(
                context,
                Operation::Settle { is_paused: self.is_leaving || self.life.state() == State::Paused },
            ),
            Err(fault) => self.note_settled(context, Err(fault)),
        }
    }

    pub(super) fn note_settled(&mut self, context: &mut Context, outcome: Result<bool>) {
        match outcome {
            Ok(is_in_swap) => {
                self.is_asleep |= is_in_swap;
                self.is_frozen = self.life.state() == State::Paused;
                self.phase = Phase::Serving;
                self.life.finish_call(context.now.monotonic);
                context.emit(Effect::Adopted(self.id));
            }
            Err(fault) => self.lose(context, format_args!("its agent failed ({fault:.256})")),
        }
    }
}
