//! The streamed commands, which callers can signal and resize.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use dsec_proto::message::{self, Resize};
use dsec_proto::process::signal_number;
use dsec_proto::{Fault, Result};
use rustix::process::Signal;
use tokio::sync::SetOnce;

use crate::process::Process;
use crate::terminal;

/// One that has ended ignores every request.
#[derive(Debug, Default)]
pub struct Targets {
    started: Cell<u64>,
    running: RefCell<HashMap<u64, Weak<Process>>>,
    /// The one whose first signal is awaited.
    watched: RefCell<Option<(u64, Rc<SetOnce<i32>>)>>,
}

impl Targets {
    pub fn number_from(&self, number: u64) {
        self.started.update(|started| started.max(number));
    }

    pub fn add(&self, process: &Rc<Process>) -> u64 {
        let mut running = self.running.borrow_mut();
        running.retain(|_, process| process.strong_count() > 0);
        self.started.update(|count| count + 1);
        running.insert(self.started.get(), Rc::downgrade(process));
        self.started.get()
    }

    pub fn signal(&self, request: &message::Signal) -> Result<()> {
        let signal = parse(&request.number.to_string())?;
        if let Some((_, first)) = self.watched.borrow().as_ref().filter(|(job, _)| *job == request.job) {
            let _ = first.set(request.number);
        }
        let Some(process) = self.find(request.job) else { return Ok(()) };
        if request.alone { process.signal_alone(signal) } else { process.signal(signal) }
    }

    /// The first that a caller sends it, even once it has ended. Only one job is watched at a time.
    pub fn first_signal(&self, job: u64) -> Rc<SetOnce<i32>> {
        self.watched.borrow_mut().insert((job, Rc::default())).1.clone()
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

/// From a name or a number.
pub fn parse(text: &str) -> Result<Signal> {
    let number = signal_number(text).map_err(Fault::invalid)?;
    // SAFETY: it is a valid number, and none of those that a C library keeps for itself.
    Ok(unsafe { Signal::from_raw_unchecked(number) })
}
