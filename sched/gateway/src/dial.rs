//! How a gateway reaches its nodes. Tests put a network in memory here.

use std::io;
use std::time::Duration;

use dsec_proto::dial::Wire;
use dsec_proto::socket::Socket;
use dsec_proto::tls::Stream;
use dsec_proto::{Endpoint, Result};

/// It has two steps, since a node whose engine is restarting completes the first at once and the second late.
pub trait Dial: Clone + 'static {
    type Connected;
    type Secured: Socket;

    /// The connection is given up once the node's host has been silent for `timeout`.
    async fn connect(&self, endpoint: &Endpoint, timeout: Duration) -> io::Result<Self::Connected>;

    /// Encrypts it, if `endpoint` calls for that.
    async fn secure(&self, connected: Self::Connected, endpoint: &Endpoint) -> Result<Self::Secured>;
}

/// The host's own network.
#[derive(Clone, Copy, Debug)]
pub struct Sockets;

impl Dial for Sockets {
    type Connected = Wire;
    type Secured = Stream<Wire>;

    async fn connect(&self, endpoint: &Endpoint, timeout: Duration) -> io::Result<Wire> {
        let wire = Wire::connect(endpoint, timeout).await?;
        wire.limit_sending(timeout).map(|()| wire)
    }

    async fn secure(&self, wire: Wire, endpoint: &Endpoint) -> Result<Stream<Wire>> {
        wire.secure(endpoint).await
    }
}
