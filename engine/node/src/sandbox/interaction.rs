//! An interactive command runs on between the calls on it. So a fault in between is raised by the next call.

use dsec_proto::Result;
use dsec_proto::message::{Action, Exec, Exit, Status};
use futures_lite::future;
use tokio::sync::oneshot;

use super::Sandbox;
use super::marks::Marks;
use crate::disk::Disk;
use crate::runtime;

/// As many as a sandbox can have sessions. A caller may name others, so the oldest make way.
const MAX_INTERACTIONS: usize = 64;

/// A session's interactive command, as its last call left it.
#[derive(Debug)]
pub struct Interaction {
    marks: Marks,
    /// Dropping it stops the clock, which watches a busy command for outages of the store.
    watch: Option<oneshot::Sender<()>>,
}

/// One call on a session's interactive command.
pub struct Exchange<'a> {
    sandbox: &'a Sandbox,
    disk: &'a Disk,
    session: u64,
    action: Action,
}

impl<'a> Exchange<'a> {
    /// `None` for any other command.
    pub fn of(disk: &'a Disk, sandbox: &'a Sandbox, exec: &Exec) -> Option<Self> {
        let session = exec.session.filter(|_| exec.action != Action::Run)?;
        Some(Self { sandbox, disk, session, action: exec.action })
    }

    /// Moves the call's `marks` back to the last call on its command.
    pub fn begin(&self, marks: &mut Marks) {
        let mut all = self.sandbox.interactions.borrow_mut();
        match (all.iter().find(|(session, _)| *session == self.session), self.action) {
            // For calls that wait in line behind this one.
            (None, Action::Interact) => all.push_back((self.session, Interaction::idle(marks.clone()))),
            (_, Action::Interact) | (None, Action::Kill) => {}
            (Some((_, Interaction { marks: earlier, watch: Some(_) })), _) => marks.clone_from(earlier),
            // At its prompt, it has read nothing from the store.
            (Some((_, idle)), _) => *marks = idle.marks.clone().with_outages_of(marks),
            // It began under an earlier engine, or in the sandbox that this one is a copy of.
            (None, _) => *marks = Marks::note(self.disk, self.sandbox, Some(self.last_call_began())),
        }
    }

    /// `status` is the agent's, and `judged` what the caller gets. A fault is raised once.
    pub fn end(self, marks: Marks, status: Option<Status>, judged: &Result<Exit>) {
        // A call that was refused leaves an earlier one's command as it was.
        if judged.as_ref().is_err_and(|fault| fault.had_no_effect) {
            return self.forget_oldest();
        }
        let marks = if judged.is_ok() { marks } else { Marks::note(self.disk, self.sandbox, None) };
        let left = match status {
            Some(Status::Waiting) => Some(Interaction::idle(marks)),
            Some(Status::Running) => Some(Interaction { marks, watch: Some(self.keep_clock_running()) }),
            _ => None,
        };
        self.sandbox.forget_interaction(self.session);
        self.sandbox.interactions.borrow_mut().extend(left.map(|left| (self.session, left)));
        self.forget_oldest();
    }

    fn forget_oldest(&self) {
        let mut all = self.sandbox.interactions.borrow_mut();
        if all.len() > MAX_INTERACTIONS {
            all.pop_front();
        }
    }

    fn keep_clock_running(&self) -> oneshot::Sender<()> {
        let (clock, (watch, dropped)) = (self.sandbox.clock.clone(), oneshot::channel());
        runtime::spawn(async move { _ = future::or(dropped, clock.run_for(None)).await });
        watch
    }

    /// As a Unix time. The sandbox's create stands in for a call that the journal has given up.
    fn last_call_began(&self) -> f64 {
        let (context, index) = (&self.sandbox.context, self.sandbox.context.state.index());
        let steps = index.history(self.sandbox.id()).into_iter().flat_map(|history| history.steps(0));
        let ended = steps.filter(|(_, entry)| entry.is_finished()).map(|(_, entry)| entry.began());
        let calls = ended.filter(|began| began.command.session == Some(self.session));
        calls.map(|began| began.unix_s).fold(context.about.created_unix_s, f64::max)
    }
}

impl Sandbox {
    pub(super) fn forget_interaction(&self, session: u64) {
        self.interactions.borrow_mut().retain(|(other, _)| *other != session);
    }
}

impl Interaction {
    fn idle(marks: Marks) -> Self {
        Self { marks, watch: None }
    }
}
