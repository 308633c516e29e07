//! What has happened lately, for `docker events` and for Compose.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use tokio::sync::broadcast;

use crate::time::now_unix_s;

/// For a client that asks for the past, and for one that is slow to read.
const MAX_KEPT: usize = 4096;

#[derive(Debug)]
pub struct Event {
    pub kind: &'static str,
    pub action: String,
    pub id: String,
    pub attributes: BTreeMap<String, String>,
    pub unix_s: f64,
}

#[derive(Debug)]
pub struct Events {
    kept: RefCell<VecDeque<Rc<Event>>>,
    new: broadcast::Sender<Rc<Event>>,
}

impl Default for Events {
    fn default() -> Self {
        Self { kept: RefCell::default(), new: broadcast::Sender::new(MAX_KEPT) }
    }
}

impl Events {
    pub fn publish(
        &self,
        kind: &'static str,
        action: &str,
        id: &str,
        attributes: impl IntoIterator<Item = (String, String)>,
    ) {
        let (action, id, attributes) = (action.into(), id.into(), attributes.into_iter().collect());
        let (event, mut kept) =
            (Rc::new(Event { kind, action, id, attributes, unix_s: now_unix_s() }), self.kept.borrow_mut());
        if kept.len() == MAX_KEPT {
            kept.pop_front();
        }
        kept.push_back(event.clone());
        let _ = self.new.send(event);
    }

    /// Those that are kept, and all that follow them.
    pub fn subscribe(&self) -> (Vec<Rc<Event>>, broadcast::Receiver<Rc<Event>>) {
        (self.kept.borrow().iter().cloned().collect(), self.new.subscribe())
    }
}
