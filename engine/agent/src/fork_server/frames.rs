//! Frames on a blocking socket. There is one exchange on it, so it needs no call numbers and no windows.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use dsec_proto::frame::{self, Decoder};
use dsec_proto::guest::{Body, Frame};
use dsec_proto::limits::{CHUNK_BYTES, MAX_FRAME_BYTES};
use dsec_proto::message::{Chunk, Stream};
use dsec_proto::{Code, Fault, Result};
use rustix::buffer::spare_capacity;

#[derive(Debug)]
pub struct Frames {
    socket: UnixStream,
    decoder: Decoder,
    unsent: Vec<u8>,
}

impl Frames {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket: socket.into(), decoder: Decoder::default(), unsent: Vec::new() }
    }

    /// Sends what is unsent before it waits.
    pub fn receive(&mut self) -> Result<Body> {
        loop {
            if let Some((frame, _)) = self.decoder.next(MAX_FRAME_BYTES)? {
                return Ok(frame.body);
            }
            self.flush()?;
            let mut bytes = Vec::with_capacity(CHUNK_BYTES);
            if rustix::io::read(&self.socket, spare_capacity(&mut bytes)).unwrap_or(0) == 0 {
                return Err(hung_up());
            }
            self.decoder.feed(&bytes);
        }
    }

    pub fn send(&mut self, body: impl Into<Body>) -> Result<()> {
        frame::encode(&Frame::new(0, false, body), &mut self.unsent)?;
        if self.unsent.len() < CHUNK_BYTES { Ok(()) } else { self.flush() }
    }

    pub fn send_bytes(&mut self, stream: Stream, bytes: &[u8]) -> Result<()> {
        bytes.chunks(CHUNK_BYTES).try_for_each(|data| self.send(Chunk { stream, data: data.to_vec() }))
    }

    pub fn flush(&mut self) -> Result<()> {
        self.socket.write_all(&self.unsent).map(|()| self.unsent.clear()).map_err(|_| hung_up())
    }
}

fn hung_up() -> Fault {
    Fault::new(Code::Cancelled, "the engine hung up")
}

impl AsFd for Frames {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl From<Frames> for OwnedFd {
    fn from(frames: Frames) -> Self {
        frames.socket.into()
    }
}
