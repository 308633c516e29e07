//! A `Connect` call: a TCP connection to a service on the sandbox's loopback.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr};

use dsec_proto::guest::Call;
use dsec_proto::{Result, on_tokio};
use tokio::net::TcpStream;

pub async fn relay(call: &Call, port: u16, vouch: impl Fn() -> Result<()>) -> Result<()> {
    on_tokio::relay_service(call, port, connect(port), vouch).await
}

async fn connect(port: u16) -> io::Result<TcpStream> {
    match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        // The first error stands, as a host may have no IPv6 at all.
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await.map_err(|_| error)
        }
        outcome => outcome,
    }
}
