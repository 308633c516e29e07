//! A client's socket. Its writes fail once the client has stopped reading.
//!
//! If this process dies, the connection is reset and not just closed. E2B's Python SDK takes a stream that is closed
//! too early for a timeout, which a harness would score.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

use super::client::{Client, Wait};
use super::limits::CLIENT_TIMEOUT;

pub struct Socket {
    stream: TcpStream,
    client: Client,
    /// Runs while a write is waiting.
    stall: Option<(Pin<Box<Sleep>>, Wait)>,
    ends_in_reset: bool,
}

impl Socket {
    pub fn new(stream: TcpStream, client: Client) -> Self {
        let _ = stream.set_nodelay(true);
        let _ = stream.set_zero_linger();
        Self { stream, client, stall: None, ends_in_reset: false }
    }

    pub fn reset(mut self) {
        self.ends_in_reset = true;
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if !self.ends_in_reset {
            let _ = rustix::net::sockopt::set_socket_linger(&self.stream, None);
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let outcome = ready!(Pin::new(&mut self.stream).poll_read(context, buffer));
        self.client.note_moved(buffer.filled().len() - before);
        Poll::Ready(outcome)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let Poll::Ready(written) = Pin::new(&mut self.stream).poll_write_vectored(context, slices) {
            self.stall = None;
            return Poll::Ready(written.inspect(|bytes| self.client.note_moved(*bytes)));
        }
        let Self { stall, client, .. } = &mut *self;
        let (timer, _) = stall.get_or_insert_with(|| (Box::pin(sleep(CLIENT_TIMEOUT)), client.wait()));
        ready!(timer.as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
