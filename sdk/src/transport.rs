//! A connection to a node.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dsec_proto::dial::Wire;
use dsec_proto::mux::Mux;
use dsec_proto::{Code, Endpoint, Fault, Link, socket};

use crate::Result;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// How soon a vanished host is noticed.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    to_connect: Duration,
    silence: Duration,
    /// With another endpoint to go to, a connection is not worth a long wait.
    is_replaceable: bool,
}

impl Timeouts {
    pub fn among(endpoints: &[Endpoint]) -> Self {
        match endpoints {
            [_] => {
                Self { to_connect: CONNECT_TIMEOUT, silence: Duration::from_secs(60), is_replaceable: false }
            }
            _ => Self {
                to_connect: Duration::from_secs(3),
                silence: Duration::from_secs(8),
                is_replaceable: true,
            },
        }
    }
}

/// Dropping it closes the connection.
#[derive(Debug)]
pub struct Connection {
    pub link: Link,
    has_ended: Arc<AtomicBool>,
}

impl Connection {
    pub async fn open(endpoint: &Endpoint, token: Option<&str>, timeouts: Timeouts) -> Result<Self> {
        let link = Link::new(Mux::caller(token.map(str::to_owned))?);
        let connection = Self { link, has_ended: Arc::default() };
        let open = async {
            connection.connect(endpoint, timeouts).await?;
            connection.link.established().await
        };
        let opened = tokio::time::timeout(timeouts.to_connect, open).await;
        opened.map_err(|_| unreachable(endpoint, &ErrorKind::TimedOut.into()))??;
        Ok(connection)
    }

    pub fn live_link(&self) -> Option<Link> {
        (!self.has_ended.load(Ordering::Acquire)).then(|| self.link.clone())
    }

    async fn connect(&self, endpoint: &Endpoint, timeouts: Timeouts) -> dsec_proto::Result<()> {
        let wire =
            Wire::connect(endpoint, timeouts.silence).await.map_err(|error| unreachable(endpoint, &error))?;
        if timeouts.is_replaceable {
            wire.limit_sending(timeouts.silence).map_err(|error| unreachable(endpoint, &error))?;
        }
        let stream = wire.secure(endpoint).await;
        let stream = stream.map_err(|fault| Fault { message: format!("{endpoint}: {fault}"), ..fault })?;
        let (link, has_ended) = (self.link.clone(), self.has_ended.clone());
        tokio::spawn(async move {
            let reason = socket::drive(&link, &stream, |_, _| ()).await;
            has_ended.store(true, Ordering::Release);
            // If the node gave a reason, that has closed the link already, and stands.
            link.close(reason.into_loss());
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
