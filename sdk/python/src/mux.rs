//! The calling end of a connection: bytes go in, events and bytes come out.

use dsec_proto::message::{Chunk, Done, EndOfInput, Stream};
use dsec_proto::mux::{self, CallId, Event};
use dsec_proto::{Body, Code, Fault};
use pyo3::prelude::*;

use crate::argument::Argument;
use crate::part::Part;
use crate::request::Request;
use crate::{exception, reply};

/// The call that stands for the connection. It ends with `Done` when the handshake succeeds, and with
/// an error when the connection fails.
const CONNECTION: CallId = 0;

/// A call, its message, and the message's cost. No cost marks the last message, and no message
/// means that the call's window has opened.
type Delivery = (CallId, Option<Py<PyAny>>, Option<u32>);

#[pyclass(module = "libdsec._native")]
#[derive(Debug)]
pub struct Mux(mux::Mux);

#[pymethods]
impl Mux {
    #[new]
    fn new(token: Argument<Option<String>>) -> PyResult<Self> {
        mux::Mux::caller(token.read("token")?).map(Self).map_err(exception)
    }

    fn open(&mut self, request: &mut Request) -> PyResult<CallId> {
        self.0.open(request.next_sending()).map_err(exception)
    }

    fn can_send(&self, call: CallId) -> bool {
        self.0.can_send(call)
    }

    /// `None` is the end of the input.
    fn send(&mut self, call: CallId, piece: Option<&Bound<PyAny>>) -> PyResult<()> {
        let body = match piece {
            Some(piece) => match piece.cast::<Part>() {
                Ok(part) => part.get().0.clone().into(),
                Err(_) => Chunk { stream: Stream::Data, data: piece.extract::<&[u8]>()?.to_vec() }.into(),
            },
            None => EndOfInput {}.into(),
        };
        self.0.send(call, body).map_err(exception)
    }

    fn confirm(&mut self, call: CallId) {
        self.0.finish(call, Done {}.into());
    }

    fn cancel(&mut self, call: CallId) {
        self.0.finish(call, Fault::new(Code::Cancelled, "the call was cancelled").into());
    }

    fn consumed(&mut self, call: CallId, cost: u32) {
        self.0.consumed(call, cost);
    }

    fn take_outgoing(&mut self) -> Vec<u8> {
        self.0.take_outgoing()
    }

    fn receive(&mut self, py: Python, bytes: &[u8]) -> PyResult<Vec<Delivery>> {
        self.0.feed(bytes);
        let delivery = |call, body: Body, cost| PyResult::Ok((call, Some(reply::to_python(py, body)?), cost));
        let mut deliveries = Vec::new();
        while let Some(event) = self.0.next_event().transpose() {
            deliveries.push(match event {
                Ok(Event::Established { .. }) => delivery(CONNECTION, Done {}.into(), None)?,
                Ok(Event::Message { call, body, cost }) => delivery(call, body, Some(cost))?,
                Ok(Event::Ended { call, body }) => delivery(call, body, None)?,
                Ok(Event::Writable { call }) => (call, None, None),
                Ok(Event::Opened { .. }) => unreachable!("a caller accepts no calls"),
                Err(fault) => {
                    deliveries.push(delivery(CONNECTION, fault.into(), None)?);
                    break;
                }
            });
        }
        Ok(deliveries)
    }
}
