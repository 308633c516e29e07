//! The time at which a client wants a sandbox stopped or paused. The journal has it on the wall clock.

use std::time::Duration;

use dsec_proto::message::SetDeadline;

use super::Deadline;
use super::context::Context;
use super::state::Sandbox;
use crate::State;

#[derive(Clone, Copy, Debug)]
pub(super) struct Due {
    pub at: Duration,
    pauses: bool,
}

impl Due {
    pub(super) fn recorded(context: &Context, record: &SetDeadline) -> Option<Self> {
        let left = Duration::try_from_secs_f64(record.unix_s? - context.now.unix_s).unwrap_or_default();
        Some(Self { at: context.now.monotonic + left, pauses: record.pauses })
    }
}

impl Sandbox {
    pub(super) fn set_deadline(&mut self, context: &mut Context, deadline: Option<Deadline>) {
        let now = context.now;
        self.due = deadline.map(|Deadline { left, pauses }| Due { at: now.monotonic + left, pauses });
        context.append(SetDeadline {
            sandbox: self.id.to_string(),
            in_s: None,
            pauses: deadline.is_some_and(|deadline| deadline.pauses),
            unix_s: deadline.map(|deadline| now.unix_s + deadline.left.as_secs_f64()),
        });
    }

    /// A deadline pauses it once, so that a later call can wake it.
    pub(super) fn advance_deadline(&mut self, context: &mut Context) {
        if self.passed_deadline(context.now.monotonic).is_some_and(|due| due.pauses) {
            self.set_deadline(context, None);
            self.pause_unasked(context);
        }
    }

    pub(super) fn is_due_to_stop(&self, now: Duration) -> bool {
        self.passed_deadline(now).is_some_and(|due| !due.pauses)
    }

    fn passed_deadline(&self, now: Duration) -> Option<Due> {
        let runs = self.is_serving() && self.life.state() == State::Running && !self.is_to_be_paused();
        self.due.filter(|due| runs && due.at <= now)
    }
}
