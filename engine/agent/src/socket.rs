//! The sockets by which engines reach the agent.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::fs::OFlags;
use rustix::net::SocketFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::coop::consume_budget;

/// It is watched for room only while it is full. Otherwise the engine would wake the agent by reading.
#[derive(Debug)]
pub struct Socket(AsyncFd<OwnedFd>);

impl Socket {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        rustix::fs::fcntl_setfl(&fd, OFlags::NONBLOCK)?;
        watch(fd, Interest::READABLE).map(Self)
    }

    /// The next connection to a socket that listens. Safe to cancel.
    pub async fn accept(&self) -> io::Result<Self> {
        let accept = |listener: &OwnedFd| Ok(rustix::net::accept_with(listener, SocketFlags::CLOEXEC)?);
        Self::new(self.0.async_io(Interest::READABLE, accept).await?)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl dsec_proto::socket::Socket for Socket {
    async fn readable(&self) -> io::Result<()> {
        consume_budget().await;
        self.0.readable().await.map(drop)
    }

    async fn writable(&self) -> io::Result<()> {
        match self.0.get_ref().try_clone().and_then(|copy| watch(copy, Interest::WRITABLE)) {
            Ok(copy) => copy.writable().await.map(drop),
            // To give up for the lack of a descriptor would cut a frame in two.
            Err(_) => {
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
                Ok(())
            }
        }
    }

    fn try_read(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        self.0.try_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, spare_capacity(buffer))?))
    }

    fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::io::write(&self.0, bytes)?)
    }
}

fn watch(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
