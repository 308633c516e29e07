//! A network in memory, whose hosts can fail.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dsec_proto::socket::Socket;
use dsec_proto::{Endpoint, Result};
use tokio::sync::Notify;
use tokio::task::spawn_local;

use crate::dial::Dial;
use crate::stand_in::StandIn;

/// One direction of a connection.
#[derive(Default)]
struct Buffer {
    bytes: RefCell<VecDeque<u8>>,
    is_closed: Cell<bool>,
    changed: Notify,
}

impl Buffer {
    fn close(&self) {
        self.is_closed.set(true);
        self.changed.notify_one();
    }
}

/// One end of a connection, which closes when it is dropped.
pub struct Pipe {
    incoming: Rc<Buffer>,
    outgoing: Rc<Buffer>,
}

impl Pipe {
    pub fn pair() -> (Self, Self) {
        let [one, other] = <[Rc<Buffer>; 2]>::default();
        (Self { incoming: one.clone(), outgoing: other.clone() }, Self { incoming: other, outgoing: one })
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.outgoing.close();
    }
}

impl Socket for Pipe {
    async fn readable(&self) -> io::Result<()> {
        if self.incoming.bytes.borrow().is_empty() && !self.incoming.is_closed.get() {
            self.incoming.changed.notified().await;
        }
        Ok(())
    }

    async fn writable(&self) -> io::Result<()> {
        Ok(())
    }

    fn try_read(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        let mut bytes = self.incoming.bytes.borrow_mut();
        if bytes.is_empty() && !self.incoming.is_closed.get() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let length = bytes.len().min(buffer.capacity() - buffer.len());
        buffer.extend(bytes.drain(..length));
        Ok(length)
    }

    fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        if self.outgoing.is_closed.get() {
            return Err(ErrorKind::BrokenPipe.into());
        }
        self.outgoing.bytes.borrow_mut().extend(bytes);
        self.outgoing.changed.notify_one();
        Ok(bytes.len())
    }
}

/// A node, and the way to it. Its sandboxes and its journal outlive its connections.
pub struct Host {
    pub node: Arc<StandIn>,
    pub endpoint: Endpoint,
    is_down: Cell<bool>,
    buffers: RefCell<Vec<Rc<Buffer>>>,
}

impl Host {
    pub fn new(node: Arc<StandIn>) -> Self {
        let endpoint = Endpoint::Tcp(format!("node-{}:7600", node.id));
        Self { node, endpoint, is_down: Cell::new(false), buffers: RefCell::default() }
    }

    /// Ends its connections with what was on the way, as a restart of its engine does.
    pub fn hang_up(&self) {
        for buffer in self.buffers.take() {
            buffer.bytes.take();
            buffer.close();
        }
    }

    pub fn go_down(&self) {
        self.is_down.set(true);
        self.hang_up();
    }

    pub fn come_back(&self) {
        self.is_down.set(false);
    }
}

#[derive(Clone)]
pub struct Network(pub Rc<[Host]>);

impl Dial for Network {
    type Connected = Pipe;
    type Secured = Pipe;

    async fn connect(&self, endpoint: &Endpoint, _: Duration) -> io::Result<Pipe> {
        let host = self.0.iter().find(|host| host.endpoint == *endpoint && !host.is_down.get());
        let (host, (near, far)) = (host.ok_or(ErrorKind::ConnectionRefused)?, Pipe::pair());
        host.buffers.borrow_mut().extend([near.incoming.clone(), near.outgoing.clone()]);
        spawn_local(host.node.clone().serve(far, None));
        Ok(near)
    }

    async fn secure(&self, pipe: Pipe, _: &Endpoint) -> Result<Pipe> {
        Ok(pipe)
    }
}
