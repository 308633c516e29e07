//! The host's users that containers' agents run as. No two live ones on a node have the same.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use dsec_container::launcher::AGENT_USERS;
use dsec_proto::{Code, Fault, Result};

struct Users {
    taken: BTreeSet<u32>,
    /// They are given in turn, since the kernel frees a container's share of the per-user limits late.
    next: u32,
}

static USERS: Mutex<Users> = Mutex::new(Users { taken: BTreeSet::new(), next: AGENT_USERS.start });

/// It is free again once this is dropped.
#[derive(Debug)]
pub struct AgentUser(u32);

impl AgentUser {
    pub fn take() -> Result<Self> {
        let users = &mut *users();
        let mut candidates = (users.next..AGENT_USERS.end).chain(AGENT_USERS.start..users.next);
        let found = candidates.find(|user| users.taken.insert(*user)).ok_or_else(|| {
            Fault::new(
                Code::Overloaded,
                format!("the node has {} containers, which is the most", AGENT_USERS.len()),
            )
        })?;
        users.next = found + 1;
        Ok(Self(found))
    }

    /// That of an earlier engine's container. It must come before any [`Self::take`].
    pub fn keep(user: u32) -> Self {
        users().taken.insert(user);
        Self(user)
    }

    pub fn id(&self) -> u32 {
        self.0
    }
}

impl Drop for AgentUser {
    fn drop(&mut self) {
        users().taken.remove(&self.0);
    }
}

fn users() -> MutexGuard<'static, Users> {
    USERS.lock().unwrap_or_else(PoisonError::into_inner)
}
