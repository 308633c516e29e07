//! Where the sandboxes are that have left the nodes which their ids name. It only saves asking the nodes again.

use std::cell::RefCell;
use std::collections::HashMap;

use dsec_proto::SandboxId;

const MAX_ENTRIES: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Moved(RefCell<HashMap<SandboxId, u32>>);

impl Moved {
    pub fn node_of(&self, id: SandboxId) -> u32 {
        self.0.borrow().get(&id).copied().unwrap_or(id.node())
    }

    pub fn note(&self, id: SandboxId, node: u32) {
        let mut known = self.0.borrow_mut();
        if known.len() >= MAX_ENTRIES {
            known.clear();
        }
        known.insert(id, node);
    }
}
