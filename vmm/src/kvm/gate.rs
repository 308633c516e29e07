//! Holds the vCPUs and the devices still.

use std::sync::{Condvar, Mutex, MutexGuard};

#[derive(Debug, Default)]
pub struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    is_closed: bool,
    inside: usize,
}

impl Gate {
    /// Runs `work` once the gate is open.
    pub fn pass<T>(&self, work: impl FnOnce() -> T) -> T {
        self.wait(|state| !state.is_closed).inside += 1;
        let outcome = work();
        let mut state = self.wait(|_| true);
        state.inside -= 1;
        if state.is_closed {
            self.changed.notify_all();
        }
        outcome
    }

    /// Returns once nobody is inside. `hurry` tells those who are to leave.
    pub fn close(&self, hurry: impl FnOnce()) {
        self.wait(|_| true).is_closed = true;
        hurry();
        drop(self.wait(|state| state.inside == 0));
    }

    pub fn open(&self) {
        self.wait(|_| true).is_closed = false;
        self.changed.notify_all();
    }

    fn wait(&self, until: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let state = self.state.lock().and_then(|state| self.changed.wait_while(state, |state| !until(state)));
        state.expect("a panic ends the monitor")
    }
}
