//! The agent's non-blocking end of a pipe, socket or terminal.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use dsec_proto::limits::CHUNK_BYTES;
use rustix::buffer::spare_capacity;
use rustix::fs::OFlags;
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

    /// For a caller that then reads all there is. It may return when there is nothing.
    pub async fn until_readable(&self) -> io::Result<()> {
        self.0.readable().await.map(|mut ready| ready.clear_ready())
    }

    /// Exactly what is in the pipe now, however fast a writer refills it.
    pub fn take_buffered(&self) -> io::Result<Vec<u8>> {
        take_buffered(&self.0)
    }

    /// `WouldBlock` if it is empty and still open.
    pub fn read_now(&self, most_bytes: usize) -> io::Result<Vec<u8>> {
        read(&self.0, most_bytes)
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

/// As [`Pipe::take_buffered`], and also for a pipe that blocks if the agent is its only reader.
pub fn take_buffered(pipe: impl AsFd) -> io::Result<Vec<u8>> {
    match rustix::io::ioctl_fionread(&pipe)?.try_into().map_err(io::Error::other)? {
        0 => Ok(Vec::new()),
        length => read(pipe, length),
    }
}

fn read(pipe: impl AsFd, most_bytes: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(most_bytes);
    match rustix::io::read(pipe, spare_capacity(&mut bytes)) {
        // This is how a terminal ends.
        Ok(_) | Err(rustix::io::Errno::IO) => Ok(bytes),
        Err(errno) => Err(errno.into()),
    }
}
