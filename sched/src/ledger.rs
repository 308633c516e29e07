//! What a project's gateways share, so that together they grant no more than one would. One node keeps it.
//!
//! A gateway knows the nodes' reports and its own grants. The ledger adds what the other gateways have granted and no
//! report shows yet, and has the one clock for the project's rate.

use std::collections::HashMap;
use std::time::Duration;

use dsec_proto::message::{Book, Booked, Project};
use dsec_proto::{Code, Fault, Result};

use crate::quota::{Accounts, Amount, Tree};

/// A create that was refused counts as waiting for this long, in which it asks again.
const CREATE_WAITS: Duration = Duration::from_millis(150);

#[derive(Debug, Default)]
pub struct Ledger {
    rates: Accounts,
    by_gateway: HashMap<u64, Accounts>,
    /// Until when a create waits, by project.
    waiting_creates: HashMap<String, Duration>,
}

impl Ledger {
    /// A refusal for lack of room `had_no_effect`, and is worth asking again. One for the rate is final.
    pub fn book(&mut self, request: &Book, now: Duration) -> Result<Booked> {
        let (project, amount) = (&request.amount.project, Amount::from(&*request.amount));
        let tree = Tree(request.lineage.iter().map(|it| (it.name.clone(), (&*it.quota).into())).collect());
        let used = |name: &str| {
            let known = request.lineage.iter().filter(|it| it.name == name);
            let known = known.filter_map(|Project { used, .. }| used.as_deref().map(Amount::from));
            let others = self.by_gateway.iter().filter(|(gateway, _)| **gateway != request.gateway);
            known.chain(others.map(|(_, accounts)| accounts.used(name))).sum()
        };
        let room = tree.check(project, amount, used).map_err(Fault::from);
        self.waiting_creates.retain(|_, until| *until > now);
        if room.is_err() && request.is_create {
            self.waiting_creates.insert(project.clone(), now + CREATE_WAITS);
        }
        let turn = match request.yields && self.waiting_creates.contains_key(project) {
            true => Err(Fault::new(
                Code::QuotaExceeded,
                format!("a create waits for room in the quota of '{project}'"),
            )),
            false => Ok(()),
        };
        room.and(turn).map_err(|fault| Fault { had_no_effect: true, ..fault })?;
        let longest_wait = Duration::try_from_secs_f64(request.longest_wait_s).unwrap_or_default();
        let wait = self.rates.pace(&tree, project, request.count, now, longest_wait)?;
        self.by_gateway.entry(request.gateway).or_default().add(project, amount);
        Ok(Booked { wait_s: wait.as_secs_f64() })
    }

    /// Gives back the room that [`Self::book`] took.
    pub fn release(&mut self, Book { gateway, amount, .. }: &Book) {
        let accounts = self.by_gateway.entry(*gateway).or_default();
        accounts.remove(&amount.project, (&**amount).into());
        if accounts.all_used().next().is_none() {
            self.by_gateway.remove(gateway);
        }
    }
}
