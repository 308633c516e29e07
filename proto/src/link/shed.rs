//! What a gateway needs of a link to keep one peer from using up what all share.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Link, State};
use crate::limits::CHUNK_BYTES;
use crate::mux::CallId;
use crate::schema::Protocol;
use crate::{Code, Fault};

impl<S: Protocol> Link<S> {
    /// About how much memory the peer's calls hold, with those that were [made for them](super::Call::charge_to).
    pub fn held_bytes(&self) -> usize {
        self.lock().mux.held_bytes() + self.0.meter.load(Ordering::Relaxed)
    }

    pub fn open_calls(&self) -> usize {
        self.lock().mux.open_calls()
    }

    /// Whether the peer has left much unread, or a large frame unfinished.
    pub fn is_held_up(&self) -> bool {
        let state = self.lock();
        state.mux.held_bytes() > 2 * CHUNK_BYTES || state.open().any(|id| !state.mux.can_send(id))
    }

    /// Fails as many of the peer's calls as are likely to hold `bytes` between them, and gives how many that was. Those
    /// that it does not read go first, and then the newest.
    pub fn refuse_calls(&self, bytes: usize, reason: &Fault) -> usize {
        let held_bytes = self.0.meter.load(Ordering::Relaxed).max(1);
        self.update(|state| {
            let (unread, others): (Vec<_>, Vec<_>) = state.open().partition(|id| !state.mux.can_send(*id));
            let mut calls = if unread.is_empty() { others } else { unread };
            calls.sort_unstable_by_key(|id| Reverse(*id));
            calls.truncate(calls.len().saturating_mul(bytes).div_ceil(held_bytes));
            calls.iter().for_each(|id| state.fail(*id, reason, reason));
            calls.len()
        })
    }

    /// On a link that carries calls for many peers: cancels the newest calls of the one that has the most. Gives how many
    /// that was.
    pub fn cancel_for_busiest(&self, reason: &Fault) -> usize {
        self.update(|state| {
            let mut by_peer = HashMap::<_, Vec<_>>::new();
            for id in state.open() {
                by_peer.entry(Arc::as_ptr(&state.inboxes[&id].charge.meter)).or_default().push(id);
            }
            by_peer.remove(&Arc::as_ptr(&self.0.meter));
            let mut calls = by_peer.into_values().max_by_key(Vec::len).unwrap_or_default();
            calls.sort_unstable_by_key(|id| Reverse(*id));
            calls.truncate(calls.len().div_ceil(8));
            let cancel = Fault::new(Code::Cancelled, "the call was cancelled");
            calls.iter().for_each(|id| state.fail(*id, &cancel, reason));
            calls.len()
        })
    }
}

impl<S: Protocol> State<S> {
    fn open(&self) -> impl Iterator<Item = CallId> {
        self.inboxes.iter().filter(|(_, inbox)| inbox.last.is_none()).map(|(id, _)| *id)
    }

    fn fail(&mut self, call: CallId, for_peer: &Fault, for_owner: &Fault) {
        self.mux.finish(call, for_peer.clone().into());
        self.deliver(call, |inbox| inbox.last = Some(Err(for_owner.clone())));
    }
}
