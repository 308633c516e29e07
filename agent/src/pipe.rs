//! The agent's non-blocking end of a pipe, socket or terminal.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use dsec_proto::limits::CHUNK_BYTES;
use dsec_proto::socket::Socket;
use rustix::buffer::spare_capacity;
use rustix::fs::OFlags;
use rustix::net::SocketFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::coop::consume_budget;

#[derive(Debug)]
pub struct Pipe(AsyncFd<OwnedFd>);

impl Pipe {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        rustix::fs::fcntl_setfl(&fd, OFlags::NONBLOCK)?;
        // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned.
        Ok(Self(unsafe { AsyncFd::register(fd) }?))
    }

    /// The next bytes, which are empty once every writer has gone. Safe to cancel.
    pub async fn read(&self) -> io::Result<Vec<u8>> {
        self.read_at_most(CHUNK_BYTES).await
    }

    pub async fn read_at_most(&self, most_bytes: usize) -> io::Result<Vec<u8>> {
        // A flood of output must not keep timeouts and other calls waiting.
        consume_budget().await;
        loop {
            let mut ready = self.0.readable().await?;
            let was_closed = ready.ready().is_read_closed();
            match ready.try_io(|_| self.read_now(most_bytes)) {
                Ok(outcome) => return outcome,
                // A FIFO or a terminal can be opened again, but it counts as ready for ever once it has closed.
                Err(_) if was_closed => return Ok(Vec::new()),
                Err(_) => {}
            }
        }
    }

    /// Exactly what is in the pipe now, however fast a writer refills it.
    pub fn take_buffered(&self) -> io::Result<Vec<u8>> {
        match rustix::io::ioctl_fionread(&self.0)?.try_into().map_err(io::Error::other)? {
            0 => Ok(Vec::new()),
            length => self.read_now(length),
        }
    }

    /// `WouldBlock` if it is empty and still open.
    pub fn read_now(&self, most_bytes: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(most_bytes);
        match rustix::io::read(&self.0, spare_capacity(&mut bytes)) {
            // This is how a terminal ends.
            Ok(_) | Err(rustix::io::Errno::IO) => Ok(bytes),
            Err(errno) => Err(errno.into()),
        }
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut ready = self.0.writable().await?;
            let was_closed = ready.ready().is_write_closed();
            match ready.try_io(|fd| Ok(rustix::io::write(fd, bytes)?)) {
                Ok(written) => bytes = &bytes[written?..],
                Err(_) if was_closed => return Err(io::ErrorKind::BrokenPipe.into()),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// The next connection to a socket that listens. Safe to cancel.
    pub async fn accept(&self) -> io::Result<Self> {
        let accept = |listener: &OwnedFd| Ok(rustix::net::accept_with(listener, SocketFlags::CLOEXEC)?);
        Self::new(self.0.async_io(Interest::READABLE, accept).await?)
    }

    /// Reads on in the background, so that a service that still writes here neither blocks nor gets `SIGPIPE`.
    pub fn discard_rest(self) {
        tokio::task::spawn_local(
            async move { while self.read().await.is_ok_and(|bytes| !bytes.is_empty()) {} },
        );
    }
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Socket for Pipe {
    async fn readable(&self) -> io::Result<()> {
        consume_budget().await;
        self.0.readable().await.map(drop)
    }

    async fn writable(&self) -> io::Result<()> {
        self.0.writable().await.map(drop)
    }

    fn try_read(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        self.0.try_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, spare_capacity(buffer))?))
    }

    fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.0.try_io(Interest::WRITABLE, |fd| Ok(rustix::io::write(fd, bytes)?))
    }
}
