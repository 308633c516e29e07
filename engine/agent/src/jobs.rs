//! The streamed commands, which callers can signal and resize.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use dsec_proto::message::{self, Resize};
use dsec_proto::{Fault, Result};
use rustix::process::Signal;

use crate::process::Process;
use crate::terminal;

/// A job that has ended ignores every request.
#[derive(Debug, Default)]
pub struct Jobs {
    started: Cell<u64>,
    running: RefCell<HashMap<u64, Weak<Process>>>,
}

impl Jobs {
    pub fn add(&self, process: &Rc<Process>) -> u64 {
        let mut running = self.running.borrow_mut();
        running.retain(|_, process| process.strong_count() > 0);
        self.started.update(|count| count + 1);
        running.insert(self.started.get(), Rc::downgrade(process));
        self.started.get()
    }

    pub fn signal(&self, request: &message::Signal) -> Result<()> {
        let signal = Signal::from_named_raw(request.number)
            .ok_or_else(|| Fault::invalid(format!("{} is not a signal from 1 to 31", request.number)))?;
        self.find(request.job).map_or(Ok(()), |process| process.signal(signal))
    }

    pub fn resize(&self, request: &Resize) -> Result<()> {
        let Some(process) = self.find(request.job) else { return Ok(()) };
        let terminal = process.terminal().ok_or_else(|| Fault::invalid("the command has no terminal"))?;
        terminal::resize(terminal, &request.size)
    }

    fn find(&self, job: u64) -> Option<Rc<Process>> {
        self.running.borrow().get(&job).and_then(Weak::upgrade)
    }
}
