//! A [`Mux`] as futures: a [`Link`] is one end of a connection, and a [`Call`] one exchange on it.
//!
//! Dropping a call that is still open cancels it, so cancellation follows ownership through
//! every hop. The mutex makes a client `Send`; on a shard only one thread ever takes it.

mod call;
mod meter;
mod shed;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use event_listener::Event as Signal;

use self::meter::{Charge, Meter};
use crate::mux::{CallId, Event, Mux};
use crate::schema::{Control, Protocol};
use crate::{Body, Fault, Result};

pub use self::call::Call;

/// About what a message takes in memory beyond its frame, and what an open call takes.
const MESSAGE_BYTES: u32 = 128;
const CALL_BYTES: u32 = 4096;

/// Senders wait while this much is unwritten, however much credit the peer hands out.
const BACKLOG_BYTES: usize = 1024 * 1024;

/// Last messages never wait, so a callee also stops reading requests while this much is unwritten.
const STALLED_BYTES: usize = 16 * BACKLOG_BYTES;

/// Begins a connection that takes up a detached link. No frame begins so, since none is empty.
pub const REATTACHMENT: [u8; 4] = [0; 4];

#[derive(Clone, Debug)]
pub struct Link<S: Protocol>(Arc<Shared<S>>);

#[derive(Debug)]
struct Shared<S> {
    state: Mutex<State<S>>,
    /// There are bytes to write, or the link has closed.
    to_write: Signal,
    /// The handshake ended, bytes were written, or the link has closed.
    progress: Signal,
    meter: Meter,
}

#[derive(Debug)]
struct State<S> {
    mux: Mux<S>,
    inboxes: HashMap<CallId, Inbox<S>>,
    version: Option<u16>,
    writing: bool,
    /// While the link is detached: what was sent before that, and is still to be written.
    sent_before_detach: Option<Vec<u8>>,
    closed: Option<Fault>,
}

#[derive(Debug)]
struct Inbox<S> {
    charge: Charge,
    messages: VecDeque<(S, u32)>,
    /// The peer's last message, which comes after all of `messages`.
    last: Option<Result<S>>,
    answered: bool,
    changed: Arc<Signal>,
}

/// A message from the peer.
#[derive(Debug, PartialEq)]
pub enum Received<S = Body> {
    More(S),
    /// The call is over.
    Last(S),
}

impl<S> Received<S> {
    pub fn into_body(self) -> S {
        let (Self::More(body) | Self::Last(body)) = self;
        body
    }
}

impl<S: Protocol> Link<S> {
    pub fn new(mux: Mux<S>) -> Self {
        let inboxes = HashMap::new();
        let state =
            State { mux, inboxes, version: None, writing: false, sent_before_detach: None, closed: None };
        Self(Arc::new(Shared {
            state: Mutex::new(state),
            to_write: Signal::new(),
            progress: Signal::new(),
            meter: Meter::default(),
        }))
    }

    /// Opens a call.
    pub async fn call(&self, request: impl Into<S>) -> Result<Call<S>> {
        self.call_for(None, request).await
    }

    /// Opens a call that is confined to a project.
    pub async fn call_for(&self, project: Option<&str>, request: impl Into<S>) -> Result<Call<S>> {
        self.has_room(BACKLOG_BYTES).await?;
        self.update(|state| {
            state.check_open()?;
            let id = state.mux.open_for(project, request.into())?;
            Ok(self.track(state, id))
        })
    }

    /// Makes a call that has a single answer.
    pub async fn ask<T: TryFrom<S, Error = Fault>>(&self, request: impl Into<S>) -> Result<T> {
        self.call(request).await?.expect().await
    }

    /// Waits for the handshake, and gives the version that was agreed.
    pub async fn established(&self) -> Result<u16> {
        self.wait(&self.0.progress, |state| state.version.map(Ok).or_else(|| state.closed.clone().map(Err)))
            .await
    }

    /// Waits until all that was sent has been handed to the transport.
    pub async fn flushed(&self) -> Result<()> {
        self.wait(&self.0.progress, |state| match state.check_open() {
            Ok(()) if state.writing || state.mux.outgoing_bytes() > 0 => None,
            outcome => Some(outcome),
        })
        .await
    }

    /// Tells the peer why and closes the link, unless it has closed already.
    pub fn refuse(&self, reason: Fault) {
        self.update(|state| {
            state.check_open().map(|()| state.mux.refuse(reason.clone())).unwrap_or_default()
        });
        self.close(reason);
    }

    pub async fn closed(&self) -> Fault {
        self.wait(&self.0.progress, |state| state.closed.clone()).await
    }

    /// Holds back all that is sent from now on, so that the link can move to another connection.
    pub fn detach(&self) {
        self.update(|state| state.sent_before_detach = Some(state.take_outgoing()));
        self.0.to_write.notify(usize::MAX);
    }

    pub fn reattach(&self) {
        self.update(|state| state.sent_before_detach = None);
    }

    pub fn is_detached(&self) -> bool {
        self.lock().sent_before_detach.is_some()
    }

    /// Fails every open call, and every later one, with `reason`. The first reason stands.
    pub fn close(&self, reason: Fault) {
        let state = &mut *self.lock();
        let reason = state.closed.get_or_insert(reason);
        for inbox in state.inboxes.values_mut() {
            inbox.last.get_or_insert_with(|| Err(reason.clone()));
            inbox.changed.notify(usize::MAX);
        }
        self.0.to_write.notify(usize::MAX);
        self.0.progress.notify(usize::MAX);
    }

    /// For the transport: takes bytes from the peer, and gives the calls that they open.
    /// An error has closed the link.
    pub fn receive(&self, bytes: &[u8]) -> Result<Vec<(Call<S>, S)>> {
        // Outlives the lock, which a call takes when it is dropped.
        let mut opened = Vec::new();
        let outcome = self.update(|state| {
            state.check_open()?;
            state.mux.feed(bytes);
            while let Some(event) = state.mux.next_event()? {
                match event {
                    Event::Established { version } => {
                        state.version = Some(version);
                        self.0.progress.notify(usize::MAX);
                    }
                    Event::Opened { call: id, request, project, cost } => {
                        let mut call = self.track(state, id);
                        call.project = project;
                        state.inbox(id).charge.add(CALL_BYTES + cost);
                        opened.push((call, request));
                    }
                    Event::Message { call, body, cost } => {
                        state.deliver(call, |inbox| {
                            inbox.charge.add(MESSAGE_BYTES + cost);
                            inbox.messages.push_back((body, cost));
                            inbox.answered = true;
                        });
                    }
                    Event::Ended { call, body } => {
                        let last = match body.control() {
                            Some(Control::Fault(fault)) => Err(fault.clone()),
                            _ => Ok(body),
                        };
                        state.deliver(call, |inbox| inbox.last = Some(last));
                    }
                    Event::Writable { call } => state.deliver(call, |_| ()),
                }
            }
            Ok(())
        });
        outcome.inspect_err(|fault: &Fault| self.close(fault.clone())).map(|()| opened)
    }

    /// For the transport: the next bytes to write, asked for once the previous ones are written.
    /// An error means that the link has closed and nothing is left.
    pub async fn outgoing(&self) -> Result<Vec<u8>> {
        self.wait(&self.0.to_write, |state| {
            let bytes = state.take_outgoing();
            state.writing = !bytes.is_empty();
            self.0.progress.notify(usize::MAX);
            if state.writing { Some(Ok(bytes)) } else { state.closed.clone().map(Err) }
        })
        .await
    }

    /// For the transport: waits until it should read on. A caller always should, so the two ends
    /// never wait for each other.
    pub(crate) async fn wants_input(&self) -> Result<()> {
        let is_caller = self.lock().mux.is_caller();
        self.has_room(if is_caller { usize::MAX } else { STALLED_BYTES }).await
    }

    pub(crate) fn take_outgoing(&self) -> Vec<u8> {
        self.lock().take_outgoing()
    }

    async fn has_room(&self, limit_bytes: usize) -> Result<()> {
        self.wait(&self.0.progress, |state| match state.check_open() {
            Ok(()) if state.mux.outgoing_bytes() >= limit_bytes => None,
            outcome => Some(outcome),
        })
        .await
    }

    fn track(&self, state: &mut State<S>, id: CallId) -> Call<S> {
        let (changed, charge) = (Arc::<Signal>::default(), Charge::new(self.0.meter.clone()));
        let inbox = Inbox {
            charge,
            messages: VecDeque::new(),
            last: None,
            answered: false,
            changed: changed.clone(),
        };
        state.inboxes.insert(id, inbox);
        Call { link: self.clone(), id, changed, project: None }
    }

    fn lock(&self) -> MutexGuard<'_, State<S>> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and wakes the transport if that left something to write.
    fn update<T>(&self, change: impl FnOnce(&mut State<S>) -> T) -> T {
        let mut state = self.lock();
        let value = change(&mut state);
        // What a detached link holds back must not count, or `outgoing` would wake itself for ever.
        if state.sent_before_detach.is_none() && state.mux.outgoing_bytes() > 0 {
            self.0.to_write.notify(usize::MAX);
        }
        value
    }

    async fn wait<T>(&self, signal: &Signal, mut ready: impl FnMut(&mut State<S>) -> Option<T>) -> T {
        loop {
            match self.update(|state| ready(state).ok_or_else(|| signal.listen())) {
                Ok(value) => return value,
                Err(listener) => listener.await,
            }
        }
    }
}

impl<S: Protocol> State<S> {
    fn take_outgoing(&mut self) -> Vec<u8> {
        self.sent_before_detach.as_mut().map_or_else(|| self.mux.take_outgoing(), std::mem::take)
    }

    fn check_open(&self) -> Result<()> {
        self.closed.clone().map_or(Ok(()), Err)
    }

    fn deliver(&mut self, call: CallId, put: impl FnOnce(&mut Inbox<S>)) {
        if let Some(inbox) = self.inboxes.get_mut(&call) {
            put(inbox);
            inbox.changed.notify(usize::MAX);
        }
    }

    fn inbox(&mut self, call: CallId) -> &mut Inbox<S> {
        self.inboxes.get_mut(&call).expect("an inbox lives as long as its call")
    }
}
