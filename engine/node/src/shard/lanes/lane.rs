//! One shard's share of a client's connection. To its link it is a socket like any other.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use dsec_proto::frame::{self, Frame};
use dsec_proto::mux::Mux;
use dsec_proto::socket::{self, Socket};
use dsec_proto::{Body, Call, Code, Link};
use futures_lite::future;

use super::pipe::Pipe;

#[derive(Debug)]
pub struct Lane {
    requests: Arc<Pipe>,
    /// All the lanes of a connection write here, and only whole frames.
    answers: Arc<Pipe>,
    must_wait: Cell<bool>,
}

impl Lane {
    pub(super) fn new(requests: Arc<Pipe>, answers: Arc<Pipe>) -> Self {
        Self { requests, answers, must_wait: Cell::new(false) }
    }

    /// On the shard that it leads to, until its connection closes it. `hello` is the greeting that the connection's own
    /// shard has accepted.
    pub async fn serve(self, hello: Arc<[u8]>, on_call: impl FnMut(Call, Body)) {
        let link = Link::new(Mux::callee(None));
        link.receive(&hello).expect("it was accepted with a token to check");
        let _welcome = link.outgoing().await;
        let reason = socket::drive(&link, &self, on_call).await;
        if reason.code != Code::Unavailable {
            // The client has broken the protocol, and this frame ends the whole connection.
            let mut refusal = Vec::new();
            let _ = frame::encode(&Frame::<Body>::new(0, true, reason.clone()), &mut refusal);
            self.answers.push(&refusal);
        }
        link.close(reason);
    }
}

impl Drop for Lane {
    /// Also for one that a stopping shard never served, or its connection would wait for room in it.
    fn drop(&mut self) {
        self.requests.close();
    }
}

impl Socket for Lane {
    async fn readable(&self) -> io::Result<()> {
        if self.requests.is_readable() {
            // A flood must not keep the shard from its other tasks.
            future::yield_now().await;
        }
        self.requests.until_readable().await;
        Ok(())
    }

    async fn writable(&self) -> io::Result<()> {
        self.answers.until_drained().await;
        self.must_wait.set(false);
        Ok(())
    }

    fn try_read(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        if !self.requests.is_readable() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let bytes = self.requests.take(buffer.capacity() - buffer.len());
        buffer.extend_from_slice(&bytes);
        Ok(bytes.len())
    }

    fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        if self.must_wait.get() && self.answers.is_full() {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.must_wait.set(self.answers.push(bytes));
        Ok(bytes.len())
    }
}
