//! Collects every process that ends in the sandbox, and tells those who wait for one.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::rc::Rc;

use dsec_linux::reap::{Reaped, reap};
use dsec_linux::signal::Signals;
use dsec_proto::{Fault, Result};
use rustix::process::{Pid, Signal, WaitOptions};
use tokio::sync::SetOnce;

use crate::pipe::Pipe;
use crate::process::Kind;

/// Set at the moment that a process is reaped. Until then its pid cannot be reused.
pub type Ending = Rc<SetOnce<Reaped>>;

#[derive(Debug)]
pub struct Reaper {
    signals: Pipe,
    watched: RefCell<HashMap<Pid, (Kind, Ending)>>,
}

impl Reaper {
    pub fn new() -> Result<Self> {
        let signals = Signals::capture(&[Signal::CHILD]).map_err(Fault::internal)?;
        Ok(Self { signals: Pipe::new(signals.into()).map_err(Fault::internal)?, watched: RefCell::default() })
    }

    /// Call it straight after the fork, with no `await` between.
    pub fn watch(&self, child: Pid, kind: Kind) -> Ending {
        self.watched.borrow_mut().entry(child).or_insert((kind, Ending::default())).1.clone()
    }

    pub async fn run(&self) -> Result<()> {
        loop {
            self.signals
                .read_at_most(2 * size_of::<libc::signalfd_siginfo>())
                .await
                .map_err(Fault::internal)?;
            while let Ok(Some(reaped @ Reaped { pid, status, .. })) =
                reap(WaitOptions::NOHANG | WaitOptions::UNTRACED)
            {
                let mut watched = self.watched.borrow_mut();
                if status.stopped_signal().is_some() {
                    // A file call has no timeout, so a helper that a command has stopped would hang it for ever.
                    if let Some((Kind::Helper, _)) = watched.get(&pid) {
                        let _ = rustix::process::kill_process(pid, Signal::KILL);
                    }
                } else if let Some((_, ending)) = watched.remove(&pid) {
                    ending.set(reaped).map_err(Fault::internal)?;
                }
            }
        }
    }
}
