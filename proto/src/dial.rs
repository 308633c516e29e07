//! Connections to an [`Endpoint`], on Tokio.

use std::io;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, UnixStream};

use crate::socket::Socket;
use crate::tls::{Stream, Trust};
use crate::{Endpoint, Result};

#[derive(Debug)]
pub enum Wire {
    Unix(UnixStream),
    Tcp(TcpStream),
}

impl Wire {
    /// The kernel gives the connection up once the peer's host has not answered for `timeout`.
    pub async fn connect(endpoint: &Endpoint, timeout: Duration) -> io::Result<Self> {
        match endpoint {
            Endpoint::Unix(path) => UnixStream::connect(path).await.map(Self::Unix),
            Endpoint::Tcp(address) | Endpoint::Tls(address) => {
                Self::tuned(TcpStream::connect(address).await?, timeout)
            }
        }
    }

    pub fn tuned(stream: TcpStream, timeout: Duration) -> io::Result<Self> {
        let (socket, period) = (SockRef::from(&stream), (timeout / 4).max(Duration::from_secs(1)));
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(
            &TcpKeepalive::new().with_time(period).with_interval(period).with_retries(3),
        )?;
        Ok(Self::Tcp(stream))
    }

    /// Keepalive covers only an idle connection. This also ends one whose peer has taken nothing for `timeout`.
    pub fn limit_sending(&self, timeout: Duration) -> io::Result<()> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Tcp(stream) => SockRef::from(stream).set_tcp_user_timeout(Some(timeout)),
            _ => Ok(()),
        }
    }

    /// Encrypts it, if `endpoint` calls for that.
    pub async fn secure(self, endpoint: &Endpoint) -> Result<Stream<Self>> {
        match endpoint {
            Endpoint::Tls(address) => Stream::connect(self, &Trust::from_env()?, address).await,
            _ => Ok(Stream::plain(self)),
        }
    }
}

macro_rules! either {
    ($wire:expr, $name:ident => $call:expr) => {
        match $wire {
            Wire::Unix($name) => $call,
            Wire::Tcp($name) => $call,
        }
    };
}

impl Socket for Wire {
    async fn readable(&self) -> io::Result<()> {
        either!(self, stream => Socket::readable(stream).await)
    }

    async fn writable(&self) -> io::Result<()> {
        either!(self, stream => stream.writable().await)
    }

    fn try_read(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        either!(self, stream => Socket::try_read(stream, buffer))
    }

    fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        either!(self, stream => stream.try_write(bytes))
    }
}
