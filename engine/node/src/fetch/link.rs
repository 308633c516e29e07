//! A shard's end of its link to the supervisor's cache.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use dsec_cache::message::{self, Notice, Order};
use dsec_proto::socket::{self, Socket};
use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::sync::mpsc::{self, UnboundedSender};

use crate::runtime::{self, Watched};

const READ_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub struct Link {
    socket: Rc<Watched<OwnedFd>>,
    /// A read counts as under way until the cache has settled it, so the queue's limits bound this.
    outbox: UnboundedSender<Vec<u8>>,
}

impl Link {
    pub fn new(socket: OwnedFd) -> Self {
        let (socket, (outbox, mut unsent)) =
            (Rc::new(Watched::new(socket)), mpsc::unbounded_channel::<Vec<u8>>());
        let output = socket.clone();
        runtime::spawn(async move {
            while let Some(bytes) = unsent.recv().await
                && socket::write_all(&*output, &bytes).await.is_ok()
            {}
        });
        Self { socket, outbox }
    }

    /// If the supervisor has gone, the engine is about to end, and nothing needs an answer.
    pub fn send(&self, order: &Order, payload: &[u8]) {
        let _ = self.outbox.send(message::encode(order, payload));
    }

    /// Waits for notices, and gives all that have come. `unread` carries a partial one to the next call.
    pub async fn receive(&self, unread: &mut Vec<u8>) -> io::Result<Vec<Notice>> {
        self.socket.readable().await?;
        unread.reserve(READ_BYTES);
        match self.socket.try_read(unread) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
        let (mut rest, mut notices) = (&unread[..], Vec::new());
        while let Some(bytes) = message::length(rest).and_then(|length| rest.split_off(..length)) {
            notices.extend(message::decode(bytes).map(|(notice, _)| notice));
        }
        unread.drain(..unread.len() - rest.len());
        Ok(notices)
    }

    /// Asks the kernel, which knows before any task has been woken.
    pub fn is_broken(&self) -> bool {
        let mut socket = [PollFd::new(self.socket.get(), PollFlags::empty())];
        rustix::event::poll(&mut socket, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }
}
