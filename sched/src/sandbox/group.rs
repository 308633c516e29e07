//! Groups: sandboxes that live, sleep and end as one.
//!
//! Each member is a sandbox like any other. Whenever one is moved on all are, and each is first told how the group
//! stands. So no rule depends on which member an event was about, and a crash between two members' records is put right
//! like any other difference.
//!
//! | If one member | Then |
//! |---|---|
//! | Has ended, or is tainted | All end for that reason |
//! | Is in use | None is idle |
//! | Is to be paused | All are |
//! | Is needed for a call, or runs on | All are woken, and the call waits for that |

use std::sync::Arc;
use std::time::Duration;

use dsec_proto::{Code, Fault, SandboxId};

use super::Sandboxes;
use super::context::{Context, Party};
use super::state::Sandbox;
use crate::{Ending, State};

/// The infra container first.
pub(super) type Members = Arc<[SandboxId]>;

/// How a sandbox's group stands. For one that is in none, nothing here holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Standing {
    pub is_adopting: bool,
    /// An agent may have results that no record has.
    pub awaits_handover: bool,
    /// One is asleep, or is about to be paused.
    pub is_asleep: bool,
    /// A call is under way in one that runs, or waits for one.
    pub is_busy: bool,
    /// A service has not yet been removed, and may still use the infra container's volumes.
    pub has_services: bool,
    has_waiting_call: bool,
    has_running_member: bool,
    last_active: Option<Duration>,
    ended: usize,
}

impl Sandboxes {
    /// Those that it lives and ends with, itself included.
    pub fn group_of(&self, id: SandboxId) -> Vec<SandboxId> {
        self.get(id).and_then(|sandbox| sandbox.group.as_deref()).unwrap_or(&[id]).to_vec()
    }

    pub(super) fn advance_sandbox(&mut self, id: SandboxId) {
        let Some(sandbox) = self.live.get_mut(&id) else { return };
        let Some(members) = sandbox.group.clone() else { return sandbox.advance(&mut self.context) };
        let (mut standing, mut is_settled) = (self.standing(&members), false);
        while !is_settled {
            is_settled = true;
            self.end_together(&members);
            for id in members.iter() {
                if let Some(member) = self.live.get_mut(id) {
                    member.follow(standing);
                    member.advance(&mut self.context);
                }
                let before = std::mem::replace(&mut standing, self.standing(&members));
                is_settled &= before == standing;
            }
        }
    }

    fn standing(&self, members: &[SandboxId]) -> Standing {
        let mut sum = Standing::default();
        for id in members {
            let Some(member) = self.get(*id) else {
                // It has yet to be reported as found.
                sum.is_adopting |= self.context.history(*id).is_some_and(|history| history.is_alive());
                continue;
            };
            let is_running = member.life.state() == State::Running;
            sum.is_adopting |= member.is_adopting();
            sum.awaits_handover |= member.awaits_handover(&self.context);
            sum.is_asleep |= member.is_asleep || member.is_to_be_paused();
            sum.has_waiting_call |= member.has_waiting_call();
            sum.is_busy |= member.has_waiting_call() || (is_running && member.life.calls() > 0);
            sum.has_running_member |= is_running && !member.is_to_be_paused();
            sum.has_services |= *id != members[0];
            sum.last_active = sum.last_active.max(member.life.last_active());
            sum.ended += usize::from(member.end_reason().is_some());
        }
        sum
    }

    fn end_together(&mut self, members: &[SandboxId]) {
        let taint = members.iter().find_map(|id| self.get(*id)?.taint.as_deref().cloned());
        let end = members.iter().find_map(|id| match self.get(*id) {
            Some(member) => match member.life.state() {
                State::Ended(ending) => Some((ending, member.end_reason()?.clone())),
                _ => None,
            },
            None => recorded_end(&self.context, *id),
        });
        let Some((ending, reason)) = end else { return };
        let moved_to = members.iter().find_map(|id| match self.get(*id) {
            Some(member) => member.moved_to,
            None => self.context.history(*id)?.moved_to(),
        });
        for id in members {
            match (self.live.get_mut(id), &taint) {
                (Some(member), Some(cause)) => member.taint(&mut self.context, cause.clone()),
                (Some(member), None) => match moved_to {
                    Some(node) => member.end_by_move(&mut self.context, node),
                    None => member.end(&mut self.context, ending, reason.clone()),
                },
                (None, _) => {}
            }
        }
    }

    /// Has the others of its group pause too, in the same step.
    pub(super) fn pause_group_of(&mut self, id: SandboxId) {
        for other in self.group_of(id).into_iter().filter(|other| *other != id) {
            self.with(other, Sandbox::pause_unasked);
        }
    }
}

impl Sandbox {
    fn follow(&mut self, standing: Standing) {
        self.standing = standing;
        standing.last_active.into_iter().for_each(|time| self.life.share_activity(time));
        let is_left_behind = standing.has_running_member && self.life.state() == State::Paused;
        self.wants_wake |= standing.has_waiting_call || is_left_behind;
    }

    pub(super) fn is_infra(&self) -> bool {
        self.group.as_ref().is_some_and(|members| members[0] == self.id)
    }
}

impl Context {
    /// The members of its group, as far as the journal has them.
    pub(super) fn recorded_group(&self, id: SandboxId) -> Option<Members> {
        let infra: SandboxId = self.history(id)?.created().info.group?.parse().ok()?;
        let Some(info) = self.history(infra).map(|history| history.created().info) else {
            return Some([infra, id].into());
        };
        let services = info.services().iter().filter_map(|service| service.sandbox.as_ref()?.parse().ok());
        Some([infra].into_iter().chain(services).collect())
    }

    /// For a member that is no longer there to be moved on.
    pub(super) fn advance_rest_of(&mut self, group: Option<&Members>) {
        self.due.extend(group.iter().flat_map(|members| members.iter()).map(|id| Party::Sandbox(*id)));
    }
}

/// Of a member that an earlier engine ended, or never got as far as recording.
fn recorded_end(context: &Context, id: SandboxId) -> Option<(Ending, Fault)> {
    let Some(history) = context.history(id) else { return Some((Ending::Abandoned, id.unknown())) };
    let ended = history.ended()?;
    let ending = match ended.reason.code {
        _ if ended.frees_key => Ending::Abandoned,
        Code::SandboxLost => Ending::Lost,
        _ => Ending::Stopped,
    };
    Some((ending, *ended.reason))
}
