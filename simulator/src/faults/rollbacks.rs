//! The driver's part in a rollback: it holds every member, and replaces them one by one when it is told to.

use dsec_proto::journal::Relaunched;
use dsec_proto::{Result, SandboxId};
use dsec_sched::sandbox::{Access, Closing, Event, Reply, Request, RequestId, rolled_back};

use super::host::Guest;
use super::{Bug, Local, World};

#[derive(Debug)]
pub struct Rollback {
    head: SandboxId,
    attempt: u64,
    /// A request for each member, and how many of those have yet to be granted.
    holds: Vec<RequestId>,
    awaited: usize,
}

impl World {
    pub(super) fn hold_for_rollback(&mut self, request: RequestId, head: SandboxId, attempt: u64) {
        let members = self.checks.group_of(head);
        let holds: Vec<_> = (1..=members.len() as u64).map(|place| RequestId(self.serial + place)).collect();
        self.serial += holds.len() as u64;
        self.engine()
            .rollbacks
            .insert(request, Rollback { head, attempt, holds: holds.clone(), awaited: holds.len() });
        for (hold, member) in holds.into_iter().zip(members) {
            self.step(Event::Request(hold, Request::Access(member, Access::Snapshot)));
        }
    }

    /// Gives whether the reply was for a rollback.
    pub(super) fn hear_of_rollback(&mut self, answered: RequestId, reply: &Result<Reply>) -> bool {
        let is_its = |(request, it): &(&RequestId, &mut Rollback)| {
            **request == answered || it.holds.contains(&answered)
        };
        let Some((&request, rollback)) = self.engine().rollbacks.iter_mut().find(is_its) else {
            return false;
        };
        let (head, attempt) = (rollback.head, rollback.attempt);
        if request != answered && reply.is_ok() {
            rollback.awaited -= 1;
            if rollback.awaited == 0 {
                if self.bug == Some(Bug::RollsBackUnrecorded) {
                    self.guests.entry(head).and_modify(|guest| guest.is_half_made = true);
                }
                self.step(Event::Request(
                    request,
                    Request::Rollback { sandbox: head, checkpoint: attempt.to_string(), attempt },
                ));
            }
            return true;
        }
        if reply.is_ok() {
            self.count("rollbacks");
            self.checks.rolled_back(head, &attempt.to_string());
        }
        let Rollback { holds, .. } = self.engine().rollbacks.remove(&request).expect("it was just found");
        self.engine().calls.remove(&request);
        for open in holds.into_iter().chain((request == answered).then_some(request)) {
            self.step(Event::Close(open, Closing::Done));
        }
        true
    }

    pub(super) fn begin_restore(&mut self, ids: Vec<SandboxId>, checkpoint: String) {
        for &id in &ids {
            self.checks.restoring(id, &checkpoint);
            self.fail_steps(id, &rolled_back(id));
            self.guests.entry(id).and_modify(|guest| {
                *guest = Guest { permit: guest.permit, is_half_made: true, ..Guest::default() }
            });
        }
        self.soon(Local::Restored(ids, 0, checkpoint));
    }

    /// The engine may die between any two members.
    pub(super) fn restore_member(&mut self, ids: Vec<SandboxId>, place: usize, checkpoint: String) {
        let Some(&id) = ids.get(place) else {
            let relaunched =
                ids.iter().map(|id| Relaunched { sandbox: id.to_string(), ..Relaunched::default() });
            return self.step(Event::Restored(ids[0], Ok(relaunched.collect())));
        };
        if let Err(fault) = self.outcome("restores failed") {
            self.checks.excuse(id);
            return self.step(Event::Restored(ids[0], Err(fault)));
        }
        if self.strikes(self.rates.crash * 4.0, "crashes in a rollback") {
            return self.crash();
        }
        self.checks.restored(id, &checkpoint);
        self.guests.entry(id).and_modify(|guest| guest.is_half_made = false);
        self.soon(Local::Restored(ids, place + 1, checkpoint));
    }
}
