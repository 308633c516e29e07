//! Asks all nodes whether keys are new, by their hashes alone.
//!
//! It goes in rounds as the [locator](super::locator) does, but a key costs each node 8 bytes and one look-up.

use std::cell::{Cell, RefCell};
use std::collections::{HashSet, VecDeque};
use std::rc::Rc;

use tokio::sync::{Notify, SetOnce};
use tokio::time::timeout;

use super::locator::{MAX_NAMES, ROUND_TIMEOUT};
use crate::nodes::Nodes;

#[derive(Debug, Default)]
pub struct Screen {
    rounds: RefCell<VecDeque<(Vec<u64>, Known)>>,
    wanted: Notify,
    has_failed: Cell<bool>,
}

/// `None` if a node that was asked has not answered.
type Known = Rc<SetOnce<Option<HashSet<u64>>>>;

impl Screen {
    /// After a round has failed, this is `false` for as long as any node is stalled, or takes no batches.
    pub fn works(&self, nodes: &Nodes) -> bool {
        let all_work = || nodes.responsive().iter().all(|it| it.node.key_line.borrow().works());
        self.has_failed.update(|has_failed| has_failed && !all_work());
        !self.has_failed.get()
    }

    /// `false` only means that the nodes must be asked by name.
    pub async fn is_new(&self, hash: u64) -> bool {
        let known = {
            let mut rounds = self.rounds.borrow_mut();
            if rounds.back().is_none_or(|(hashes, _)| hashes.len() >= MAX_NAMES) {
                rounds.push_back(Default::default());
                self.wanted.notify_one();
            }
            let (hashes, known) = rounds.back_mut().expect("one was just added");
            hashes.push(hash);
            known.clone()
        };
        known.wait().await.as_ref().is_some_and(|known| !known.contains(&hash))
    }

    pub async fn run(&self, nodes: &Nodes) {
        loop {
            let round = self.rounds.borrow_mut().pop_front();
            let Some((hashes, known)) = round else {
                self.wanted.notified().await;
                continue;
            };
            if !self.works(nodes) {
                let _ = known.set(None);
                continue;
            }
            let asked = nodes.responsive();
            let replies: Vec<_> = asked.iter().map(|it| it.node.key_line.borrow().screen(&hashes)).collect();
            let gather = async {
                let mut all = HashSet::new();
                for reply in replies {
                    all.extend(&reply.wait().await.as_ref()?.known);
                }
                Some(all)
            };
            let all = timeout(ROUND_TIMEOUT, gather).await.ok().flatten();
            self.has_failed.set(all.is_none());
            let _ = known.set(all);
        }
    }
}
