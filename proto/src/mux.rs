//! Many calls on one connection, as a state machine: bytes go in, events and bytes come out.
//!
//! ```text
//! caller                                callee
//!   Hello ─────────────────────────────▶        call 0; calls may follow at once
//!         ◀───────────────────────────── Welcome, or a Fault that ends the connection
//!   request ───────────────────────────▶        a new, higher call number
//!   messages ◀─────────────────────────▶ messages, each side within its window
//!   Credit ◀───────────────────────────▶ Credit, as messages are consumed
//!   last ──────────────▶ or ◀─────────── last   ends the call for both
//! ```
//!
//! A caller cancels by sending a fault as its last message. Frames that were on their way
//! to a call that has ended are dropped.

use std::collections::HashMap;
use std::marker::PhantomData;

use subtle::ConstantTimeEq;

use crate::frame::{self, Decoder, Frame};
use crate::limits::{MAX_CALLS, MAX_FRAME_BYTES, MAX_HANDSHAKE_BYTES, WINDOW_BYTES};
use crate::message::{Credit, Hello, Welcome};
use crate::schema::{Control, Protocol};
use crate::{Body, Code, Fault, Result};

/// The oldest version of the protocol that this build speaks.
pub const MIN_VERSION: u16 = 1;
/// The newest version of the protocol that this build speaks.
pub const MAX_VERSION: u16 = 1;

const CONNECTION: CallId = 0;

pub type CallId = u64;

#[derive(Debug, PartialEq)]
pub enum Event<S = Body> {
    /// The handshake succeeded.
    Established { version: u16 },
    /// The peer made a call.
    Opened { call: CallId, request: S, project: Option<String>, cost: u32 },
    /// Pass `cost` to [`Mux::consumed`] once the message no longer takes up memory.
    Message { call: CallId, body: S, cost: u32 },
    /// The peer ended the call.
    Ended { call: CallId, body: S },
    /// The call's window, which was shut, is open again.
    Writable { call: CallId },
}

#[derive(Debug)]
enum Role {
    Caller,
    Callee { token: Option<String> },
}

/// The two windows of a call. A sender may start a frame of any size while its window is above zero.
#[derive(Debug)]
struct Flow {
    may_send: i64,
    may_receive: i64,
    consumed: u32,
}

#[derive(Debug)]
pub struct Mux<S = Body> {
    role: Role,
    established: bool,
    decoder: Decoder,
    outgoing: Vec<u8>,
    calls: HashMap<CallId, Flow>,
    newest_call: CallId,
    send_window_bytes: u32,
    receive_window_bytes: u32,
    schema: PhantomData<S>,
}

impl<S: Protocol> Mux<S> {
    /// The end that makes calls. Its greeting is already among the outgoing bytes.
    pub fn caller(token: Option<String>) -> Result<Self> {
        Self::caller_with_window(token, None)
    }

    /// The same, and the callee may send only `window_bytes` ahead on each call.
    pub fn caller_with_window(token: Option<String>, window_bytes: Option<u32>) -> Result<Self> {
        let mut mux =
            Self { receive_window_bytes: window_bytes.unwrap_or(WINDOW_BYTES), ..Self::new(Role::Caller) };
        let window_bytes = window_bytes.unwrap_or(0);
        let hello = Hello { min_version: MIN_VERSION, max_version: MAX_VERSION, token, window_bytes };
        mux.write(CONNECTION, false, hello.into()).map(|_| mux)
    }

    /// The end that answers calls, from a caller that knows `token` if there is one.
    pub fn callee(token: Option<String>) -> Self {
        Self::new(Role::Callee { token })
    }

    fn new(role: Role) -> Self {
        Self {
            role,
            established: false,
            decoder: Decoder::default(),
            outgoing: Vec::new(),
            calls: HashMap::new(),
            newest_call: CONNECTION,
            send_window_bytes: WINDOW_BYTES,
            receive_window_bytes: WINDOW_BYTES,
            schema: PhantomData,
        }
    }

    pub fn is_caller(&self) -> bool {
        matches!(self.role, Role::Caller)
    }

    pub fn open(&mut self, request: S) -> Result<CallId> {
        self.open_for(None, request)
    }

    /// Opens a call that is confined to a project.
    pub fn open_for(&mut self, project: Option<&str>, request: S) -> Result<CallId> {
        if self.calls.len() >= MAX_CALLS {
            return Err(too_many_calls());
        }
        let call = self.newest_call + 1;
        let frame =
            Frame::<S> { project: project.map(str::to_owned), ..Frame::new(call, false, request.wrapped()) };
        frame::encode(&frame, &mut self.outgoing)?;
        self.newest_call = call;
        self.start_flow(call);
        Ok(call)
    }

    fn start_flow(&mut self, call: CallId) {
        let (may_send, may_receive) = (self.send_window_bytes.into(), self.receive_window_bytes.into());
        self.calls.insert(call, Flow { may_send, may_receive, consumed: 0 });
    }

    /// Whether the call is open and its window has room.
    pub fn can_send(&self, call: CallId) -> bool {
        self.calls.get(&call).is_some_and(|flow| flow.may_send > 0)
    }

    /// Sends a message that does not end the call. [`Self::can_send`] must hold.
    pub fn send(&mut self, call: CallId, body: S) -> Result<()> {
        if !self.can_send(call) {
            return Err(Fault::internal("sent on a call that has ended or has no room"));
        }
        let cost = self.write(call, false, body)?;
        self.calls.entry(call).and_modify(|flow| flow.may_send -= i64::from(cost));
        Ok(())
    }

    /// Ends the call, whatever its window, unless it has ended already.
    pub fn finish(&mut self, call: CallId, body: S) {
        if self.calls.remove(&call).is_some() {
            self.write_last(call, body);
        }
    }

    /// Gives the peer back the room that a message took.
    pub fn consumed(&mut self, call: CallId, cost: u32) {
        let Some(flow) = self.calls.get_mut(&call) else { return };
        flow.consumed = flow.consumed.saturating_add(cost);
        if flow.consumed >= self.receive_window_bytes / 2 {
            let bytes = std::mem::take(&mut flow.consumed);
            flow.may_receive += i64::from(bytes);
            self.write_small(call, false, Credit { bytes }.into());
        }
    }

    pub fn open_calls(&self) -> usize {
        self.calls.len()
    }

    pub fn outgoing_bytes(&self) -> usize {
        self.outgoing.len()
    }

    /// Those that are unwritten, and those of a frame that has not come whole.
    pub fn held_bytes(&self) -> usize {
        self.outgoing.len() + self.decoder.held_bytes()
    }

    pub fn take_outgoing(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.outgoing)
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.decoder.feed(bytes);
    }

    /// The next event in what was fed. An error ends the connection: send what is outgoing,
    /// which tells a caller why, and close it.
    pub fn next_event(&mut self) -> Result<Option<Event<S>>> {
        self.decode_event().inspect_err(|fault| {
            if !self.is_caller() {
                self.refuse(fault.clone());
            }
        })
    }

    /// Tells the caller why its connection is about to be closed.
    pub fn refuse(&mut self, reason: Fault) {
        self.write_last(CONNECTION, reason.into());
    }

    fn decode_event(&mut self) -> Result<Option<Event<S>>> {
        loop {
            let limit_bytes = if self.established { MAX_FRAME_BYTES } else { MAX_HANDSHAKE_BYTES };
            let Some((frame, cost)) = self.decoder.next::<S>(limit_bytes)? else { return Ok(None) };
            if let (CONNECTION, Some(Control::Fault(fault))) = (frame.call, frame.body.control()) {
                return Err(fault.clone());
            }
            let event = match frame {
                Frame { call: CONNECTION, body, .. } if !self.established => Some(self.shake_hands(body)?),
                Frame { call, body, .. } if call == CONNECTION || !self.established => {
                    return Err(body.unexpected());
                }
                frame if frame.call > self.newest_call => {
                    self.accept(Frame { body: frame.body.unwrapped(), ..frame }, cost)?
                }
                frame => self.continue_call(frame, cost)?,
            };
            if event.is_some() {
                return Ok(event);
            }
        }
    }

    fn shake_hands(&mut self, body: S) -> Result<Event<S>> {
        let version = match (&self.role, body.control()) {
            (Role::Caller, Some(Control::Welcome(&Welcome { version }))) => common_version(version, version)?,
            (Role::Callee { token }, Some(Control::Hello(hello))) => {
                let version = common_version(hello.min_version, hello.max_version)?;
                check_token(token.as_deref(), hello.token.as_deref())?;
                if hello.window_bytes > 0 {
                    self.send_window_bytes = hello.window_bytes.min(WINDOW_BYTES);
                }
                self.write_small(CONNECTION, false, Welcome { version }.into());
                version
            }
            _ => return Err(body.unexpected()),
        };
        self.established = true;
        Ok(Event::Established { version })
    }

    fn accept(
        &mut self,
        Frame { call, last, body, project }: Frame<S>,
        cost: u32,
    ) -> Result<Option<Event<S>>> {
        if self.is_caller() || last {
            return Err(Fault::protocol(format!("a frame for call {call}, which was never opened")));
        }
        self.newest_call = call;
        if self.calls.len() >= MAX_CALLS {
            self.write_last(call, too_many_calls().into());
            return Ok(None);
        }
        self.start_flow(call);
        Ok(Some(Event::Opened { call, request: body, project, cost }))
    }

    fn continue_call(
        &mut self,
        Frame { call, last, body, .. }: Frame<S>,
        cost: u32,
    ) -> Result<Option<Event<S>>> {
        let Some(flow) = self.calls.get_mut(&call) else { return Ok(None) };
        if last {
            self.calls.remove(&call);
            return Ok(Some(Event::Ended { call, body }));
        }
        if let Some(Control::Credit(credit)) = body.control() {
            let was_shut = flow.may_send <= 0;
            flow.may_send = (flow.may_send + i64::from(credit.bytes)).min(self.send_window_bytes.into());
            return Ok((was_shut && flow.may_send > 0).then_some(Event::Writable { call }));
        }
        if flow.may_receive <= 0 {
            return Err(Fault::protocol(format!("the peer overran the window of call {call}")));
        }
        flow.may_receive -= i64::from(cost);
        Ok(Some(Event::Message { call, body, cost }))
    }

    fn write(&mut self, call: CallId, last: bool, body: S) -> Result<u32> {
        frame::encode(&Frame::<S>::new(call, last, body), &mut self.outgoing)
    }

    fn write_small(&mut self, call: CallId, last: bool, body: S) {
        self.write(call, last, body).expect("a control message is far below the frame limit");
    }

    /// A call must end even if its last message does not fit: the peer then hears that instead.
    fn write_last(&mut self, call: CallId, body: S) {
        if let Err(too_long) = self.write(call, true, body) {
            self.write_small(call, true, too_long.into());
        }
    }
}

fn too_many_calls() -> Fault {
    Fault::new(Code::Overloaded, format!("{MAX_CALLS} calls are open on this connection already"))
}

fn common_version(oldest: u16, newest: u16) -> Result<u16> {
    let version = newest.min(MAX_VERSION);
    if version >= oldest.max(MIN_VERSION) {
        return Ok(version);
    }
    let message =
        format!("no common protocol version: {oldest} to {newest} against {MIN_VERSION} to {MAX_VERSION}");
    Err(Fault::new(Code::Unsupported, message))
}

pub fn check_token(expected: Option<&str>, given: Option<&str>) -> Result<()> {
    match (expected, given) {
        (None, _) => Ok(()),
        (Some(expected), Some(given)) if bool::from(expected.as_bytes().ct_eq(given.as_bytes())) => Ok(()),
        (Some(_), Some(_)) => Err(Fault::new(Code::Unauthenticated, "the token is wrong")),
        (Some(_), None) => {
            Err(Fault::new(Code::Unauthenticated, "this endpoint needs a token: set DSEC_TOKEN"))
        }
    }
}
