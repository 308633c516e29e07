//! Bytes on their way from one thread to another.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use tokio::sync::Notify;

/// A push is never refused, but one that leaves this much makes its writer wait.
const FULL_BYTES: usize = 256 << 10;

/// It has one reader, and holds no memory while it is empty.
#[derive(Debug, Default)]
pub struct Pipe {
    state: Mutex<State>,
    filled: Notify,
    drained: Notify,
}

#[derive(Debug, Default)]
struct State {
    bytes: VecDeque<u8>,
    is_closed: bool,
}

impl Pipe {
    /// Gives whether it is full now. A closed one drops the bytes.
    pub fn push(&self, bytes: &[u8]) -> bool {
        let mut state = self.lock();
        if state.is_closed || bytes.is_empty() {
            return false;
        }
        let was_empty = state.bytes.is_empty();
        state.bytes.extend(bytes);
        let is_full = state.bytes.len() >= FULL_BYTES;
        drop(state);
        if was_empty {
            self.filled.notify_one();
        }
        is_full
    }

    /// Waits until there is room, or has been. So writers take turns, however quickly one of them fills it again.
    pub async fn until_drained(&self) {
        let drained = self.drained.notified();
        if self.is_full() {
            drained.await;
        }
    }

    /// Whether it has bytes or has closed.
    pub fn is_readable(&self) -> bool {
        let state = self.lock();
        state.is_closed || !state.bytes.is_empty()
    }

    pub async fn until_readable(&self) {
        while !self.is_readable() {
            self.filled.notified().await;
        }
    }

    /// Takes the oldest bytes, `most` at most.
    pub fn take(&self, most: usize) -> Vec<u8> {
        let mut state = self.lock();
        let was_full = state.bytes.len() >= FULL_BYTES;
        let taken = if state.bytes.len() <= most {
            std::mem::take(&mut state.bytes).into()
        } else {
            let (front, _) = state.bytes.as_slices();
            let taken = front[..most.min(front.len())].to_vec();
            state.bytes.drain(..taken.len());
            taken
        };
        let has_room = state.bytes.len() < FULL_BYTES;
        drop(state);
        if was_full && has_room {
            self.drained.notify_waiters();
        }
        taken
    }

    /// What it has can still be read.
    pub fn close(&self) {
        self.lock().is_closed = true;
        self.filled.notify_one();
        self.drained.notify_waiters();
    }

    pub fn is_full(&self) -> bool {
        let state = self.lock();
        !state.is_closed && state.bytes.len() >= FULL_BYTES
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }
}
