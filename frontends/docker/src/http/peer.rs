//! A client's socket, which can be made to fail.
//!
//! docker-py takes any end of a hijacked stream for the end of the output, and raises only if the connection is reset.
//! A Unix socket is reset if it is closed with bytes unread. So the last byte of each short request is only peeked at.

use std::io;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{RecvFlags, Shutdown};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::UnixStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, timeout};

/// A byte of a longer one would keep its whole packet in the sender's buffer, and could stall that.
const SHORT_REQUEST_BYTES: usize = 4096;

/// How long a client has to take a reply's head, and to stop sending after the last reply.
const LINGER: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Peer {
    stream: UnixStream,
    /// The first byte in the socket has been handed out already.
    has_peeked_byte: AtomicBool,
    /// Read since the last write.
    unanswered_bytes: AtomicUsize,
    is_streaming_input: AtomicBool,
    _permit: OwnedSemaphorePermit,
}

#[derive(Debug)]
pub struct Io(pub Arc<Peer>);

impl Peer {
    pub fn new(stream: UnixStream, permit: OwnedSemaphorePermit) -> Arc<Self> {
        let (has_peeked_byte, unanswered_bytes, is_streaming_input) = Default::default();
        Arc::new(Self { stream, has_peeked_byte, unanswered_bytes, is_streaming_input, _permit: permit })
    }

    pub fn unanswered_bytes(&self) -> usize {
        self.unanswered_bytes.load(Relaxed)
    }

    /// Without this, dropping it resets the connection.
    pub async fn close(self: &Arc<Self>) {
        self.expect_stream();
        let _ = rustix::net::shutdown(&self.stream, Shutdown::Write);
        let _ = timeout(LINGER, tokio::io::copy(&mut Io(self.clone()), &mut tokio::io::sink())).await;
    }

    /// All that comes is read from here on.
    pub fn expect_stream(&self) {
        self.is_streaming_input.store(true, Relaxed);
    }

    /// Waits until the client has read all that was written. docker-py reads a reply's head through a buffer and the
    /// stream without it, and so loses output that comes with the head.
    pub async fn until_read(&self) {
        let deadline = Instant::now() + LINGER;
        while self.unread_bytes() > 0 && Instant::now() < deadline {
            sleep(Duration::from_micros(100)).await;
        }
    }

    /// Resolves once the client has closed both directions. To end its input, it closes only one.
    pub async fn hung_up(&self) {
        while !self.has(PollFlags::HUP) {
            sleep(Duration::from_secs(1)).await;
        }
    }

    fn unread_bytes(&self) -> libc::c_int {
        let mut bytes = 0;
        // SAFETY: this request writes one `int`, and the descriptor is open.
        unsafe { libc::ioctl(self.stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        bytes
    }

    fn has(&self, flag: PollFlags) -> bool {
        let mut polled = [PollFd::new(&self.stream, flag)];
        rustix::event::poll(&mut polled, Some(&Timespec::default())).is_ok()
            && polled[0].revents().contains(flag)
    }

    fn receive(&self, buffer: &mut [u8], flags: RecvFlags) -> io::Result<usize> {
        Ok(rustix::net::recv(&self.stream, buffer, flags | RecvFlags::DONTWAIT)?.0)
    }

    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let room = SHORT_REQUEST_BYTES.saturating_sub(self.unanswered_bytes()).min(buffer.len());
        if room == 0 || self.is_streaming_input.load(Relaxed) {
            if self.has_peeked_byte.swap(false, Relaxed) {
                self.receive(&mut [0], RecvFlags::empty())?;
            }
            return self.receive(buffer, RecvFlags::empty());
        }
        let (known, mut seen) =
            (usize::from(self.has_peeked_byte.load(Relaxed)), [0; SHORT_REQUEST_BYTES + 1]);
        let length = self.receive(&mut seen[..known + room], RecvFlags::PEEK)?;
        if length <= known {
            if length > 0 && !self.has(PollFlags::RDHUP) {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            // More may have come ahead of the end.
            if self.receive(&mut seen[..known + 1], RecvFlags::PEEK)? > known {
                return self.read(buffer);
            }
            return Ok(0);
        }
        buffer[..length - known].copy_from_slice(&seen[known..length]);
        if length > 1 {
            self.receive(&mut seen[..length - 1], RecvFlags::empty())?;
        }
        self.has_peeked_byte.store(true, Relaxed);
        Ok(length - known)
    }
}

impl AsyncRead for Io {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self(peer) = &*self;
        loop {
            ready!(peer.stream.poll_read_ready(context))?;
            match peer.stream.try_io(Interest::READABLE, || peer.read(buffer.initialize_unfilled())) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => {
                    let length = read?;
                    peer.unanswered_bytes.fetch_add(length, Relaxed);
                    buffer.advance(length);
                    return Poll::Ready(Ok(()));
                }
            }
        }
    }
}

impl AsyncWrite for Io {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Self(peer) = &*self;
        peer.unanswered_bytes.store(0, Relaxed);
        loop {
            ready!(peer.stream.poll_write_ready(context))?;
            match peer.stream.try_write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => return Poll::Ready(written),
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
