//! What the sandbox has been refused since the engine was last told.

use std::cell::RefCell;

use dsec_proto::message::Refusal;
use dsec_proto::tally::Tally;

#[derive(Debug, Default)]
pub struct Refused(RefCell<Tally>);

impl Refused {
    pub fn take(&self) -> Vec<Refusal> {
        self.0.borrow_mut().take()
    }
}
