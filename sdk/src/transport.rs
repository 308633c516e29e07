//! A connection to a node.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dsec_proto::mux::Mux;
use dsec_proto::socket::{self, Socket};
use dsec_proto::{Code, Endpoint, Fault, Link};
use tokio::net::{TcpStream, UnixStream};

use crate::Result;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Marks the fault of a lost connection. No `Unavailable` that a node sends has an error number.
const ECONNRESET: i32 = 104;

/// Whether a call failed with its connection, and so not on the node's word.
pub fn is_loss(fault: &Fault) -> bool {
    fault.code == Code::Unavailable && fault.errno == ECONNRESET
}

/// Dropping it closes the connection.
#[derive(Debug)]
pub struct Connection {
    pub link: Link,
    has_ended: Arc<AtomicBool>,
}

impl Connection {
    pub async fn open(endpoint: &Endpoint, token: Option<&str>) -> Result<Self> {
        let link = Link::new(Mux::caller(token.map(str::to_owned))?);
        let connection = Self { link, has_ended: Arc::default() };
        let open = async {
            connection.connect(endpoint).await.map_err(|error| unreachable(endpoint, &error))?;
            connection.link.established().await
        };
        let opened = tokio::time::timeout(CONNECT_TIMEOUT, open).await;
        opened.map_err(|_| unreachable(endpoint, &ErrorKind::TimedOut.into()))??;
        Ok(connection)
    }

    pub fn live_link(&self) -> Option<Link> {
        (!self.has_ended.load(Ordering::Acquire)).then(|| self.link.clone())
    }

    async fn connect(&self, endpoint: &Endpoint) -> io::Result<()> {
        let stream = match endpoint {
            Endpoint::Unix(path) => Stream::Unix(UnixStream::connect(path).await?),
            Endpoint::Tcp(address) => {
                let stream = TcpStream::connect(address).await?;
                stream.set_nodelay(true)?;
                Stream::Tcp(stream)
            }
        };
        let (link, has_ended) = (self.link.clone(), self.has_ended.clone());
        tokio::spawn(async move {
            let reason = socket::drive(&link, &stream, |_, _| ()).await;
            has_ended.store(true, Ordering::Release);
            // If the node gave a reason, that has closed the link already, and stands.
            link.close(Fault { errno: ECONNRESET, ..reason });
        });
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.link.close(Fault::new(Code::Cancelled, "the client was dropped"));
    }
}

fn unreachable(endpoint: &Endpoint, error: &io::Error) -> Fault {
    let (code, advice) = match error.kind() {
        ErrorKind::PermissionDenied => (Code::Unauthenticated, "use sudo, or join the node's socket_group"),
        _ => (Code::Unavailable, "start one with `sudo dsec serve`, or set DSEC_ENDPOINT"),
    };
    Fault::new(code, format!("cannot reach a node at {endpoint}: {error}; {advice}"))
}

enum Stream {
    Unix(UnixStream),
    Tcp(TcpStream),
}

macro_rules! either {
    ($stream:expr, $name:ident => $call:expr) => {
        match $stream {
            Stream::Unix($name) => $call,
            Stream::Tcp($name) => $call,
        }
    };
}

impl Socket for Stream {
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
