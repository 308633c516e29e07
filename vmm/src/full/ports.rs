//! Connections to a guest that has no agent, through its network card.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::poll_once;
use rustix::io::Errno;
use tokio::net::TcpStream;

use super::machine::Machine;

/// A guest that has no address yet never answers.
const TIMEOUT: Duration = Duration::from_secs(10);
const POLL_PERIOD: Duration = Duration::from_millis(3);

/// A failure of the platform's is an error that holds its `Fault`.
pub async fn connect(machine: &Arc<Machine>, port: u16) -> io::Result<TcpStream> {
    // To its end, so that no forwarding is left behind.
    tokio::spawn(forward_once(machine.clone(), port)).await?
}

async fn forward_once(machine: Arc<Machine>, port: u16) -> io::Result<TcpStream> {
    let order =
        async |line: String| machine.with_qemu(move |qmp| qmp.type_in(&line)).await.map_err(io::Error::other);
    // Each connection has an entrance of its own, by which QEMU's list shows it.
    let entrance = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
    let complaint = order(format!("hostfwd_add tcp:{entrance}-:{port}")).await?;
    if !complaint.is_empty() {
        return Err(io::Error::other(complaint));
    }
    let is_accepted = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["TCP[HOST_FORWARD]" | "TCP[SYN_SENT]", ..] => false,
        [state, _, "127.0.0.1", number, ..] => {
            state.starts_with("TCP") && number.parse() == Ok(entrance.port())
        }
        _ => false,
    };
    // QEMU accepts before it has asked the guest, and hangs up if that refuses.
    let connect = async {
        let stream = TcpStream::connect(entrance).await?;
        while !order("info usernet".into()).await?.lines().any(is_accepted) {
            match poll_once(stream.peek(&mut [0])).await {
                None => tokio::time::sleep(POLL_PERIOD).await,
                Some(Ok(1..)) => break,
                Some(_) => return Err(Errno::CONNREFUSED.into()),
            }
        }
        Ok(stream)
    };
    let connected = tokio::time::timeout(TIMEOUT, connect).await;
    order(format!("hostfwd_remove tcp:{entrance}")).await?;
    connected.unwrap_or_else(|_| Err(Errno::TIMEDOUT.into()))
}

/// Waits until the port takes a connection.
pub async fn until_open(machine: &Arc<Machine>, port: u16) {
    while connect(machine, port).await.is_err() {
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}
