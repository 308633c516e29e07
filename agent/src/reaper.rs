//! Collects every process that ends in the sandbox, and tells those who wait for one.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use dsec_linux::signal::Signals;
use dsec_proto::{Fault, Result};
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};
use tokio::sync::SetOnce;

use crate::pipe::Pipe;

/// Set at the moment that a process is reaped. Until then its pid cannot be reused.
pub type Ending = Rc<SetOnce<WaitStatus>>;

#[derive(Debug)]
pub struct Reaper {
    signals: Pipe,
    watched: RefCell<HashMap<Pid, Ending>>,
}

impl Reaper {
    pub fn new() -> Result<Self> {
        let signals = Signals::capture(&[Signal::CHILD]).map_err(Fault::internal)?;
        Ok(Self { signals: Pipe::new(signals.into()).map_err(Fault::internal)?, watched: RefCell::default() })
    }

    /// Call it straight after the fork, with no `await` between.
    pub fn watch(&self, child: Pid) -> Ending {
        self.watched.borrow_mut().entry(child).or_default().clone()
    }

    pub async fn run(&self) -> Result<()> {
        loop {
            self.signals
                .read_at_most(2 * size_of::<libc::signalfd_siginfo>())
                .await
                .map_err(Fault::internal)?;
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                if let Some(ending) = self.watched.borrow_mut().remove(&pid) {
                    ending.set(status).map_err(Fault::internal)?;
                }
            }
        }
    }
}
