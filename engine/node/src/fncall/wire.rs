//! Frames on the socket of a fork server or a container. There is one exchange on each, so the socket's own
//! buffer is the only window. What comes from it is untrusted.

use std::io::ErrorKind::WouldBlock;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use dsec_proto::frame::{self, Decoder};
use dsec_proto::guest::{Body, Frame};
use dsec_proto::limits::{CHUNK_BYTES, MAX_FRAME_BYTES};
use dsec_proto::socket::Socket;
use dsec_proto::{Code, Fault, Result};

use crate::runtime::Watched;

#[derive(Debug)]
pub struct Wire {
    socket: Watched<UnixStream>,
    decoder: Decoder,
    unsent: Vec<u8>,
}

impl Wire {
    pub fn new(socket: Watched<UnixStream>) -> Self {
        Self { socket, decoder: Decoder::default(), unsent: Vec::new() }
    }

    /// Small messages wait for the next [`Self::receive`], so that the peer wakes once.
    pub async fn send(&mut self, body: impl Into<Body>) -> Result<()> {
        frame::encode(&Frame::new(0, false, body), &mut self.unsent)?;
        if self.unsent.len() >= CHUNK_BYTES {
            self.flush().await;
        }
        Ok(())
    }

    /// A fault that the peer sends is the error.
    pub async fn receive(&mut self) -> Result<Body> {
        self.flush().await;
        loop {
            match self.decoder.next(MAX_FRAME_BYTES)? {
                Some((Frame { body: Body::Fault(fault), .. }, _)) => return Err(*fault),
                Some((frame, _)) => return Ok(frame.body),
                None => {
                    let bytes = self.read().await;
                    self.decoder.feed(&bytes.ok_or_else(lost)?);
                }
            }
        }
    }

    /// Tells the peer to end, and waits until it has.
    pub async fn close(self) {
        let _ = self.socket.get().shutdown(std::net::Shutdown::Write);
        while self.read().await.is_some() {}
    }

    /// A failed write is left for the reader to report, after the peer's last words. If this is dropped, the next
    /// call goes on where it was.
    async fn flush(&mut self) {
        while !self.unsent.is_empty() {
            match self.socket.try_write(&self.unsent) {
                Ok(written) => drop(self.unsent.drain(..written)),
                Err(error) if error.kind() == WouldBlock && self.socket.writable().await.is_ok() => {}
                Err(_) => self.unsent.clear(),
            }
        }
        self.unsent = Vec::new();
    }

    pub async fn read(&self) -> Option<Vec<u8>> {
        loop {
            self.socket.readable().await.ok()?;
            let mut bytes = Vec::with_capacity(CHUNK_BYTES);
            match self.socket.try_read(&mut bytes) {
                Err(error) if error.kind() == WouldBlock => {}
                Ok(1..) => return Some(bytes),
                _ => return None,
            }
        }
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.get().as_fd()
    }
}

pub fn lost() -> Fault {
    Fault::new(Code::Unavailable, "the function call's container ended by a failure of the node")
}
