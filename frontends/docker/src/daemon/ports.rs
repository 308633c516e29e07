//! Published ports: listeners of this machine that lead into a sandbox.

use std::rc::Rc;

use std::io;

use tokio::net::TcpListener;

use super::container::{Container, Status};
use super::record::Record;
use crate::failure::{Failure, Result};
use crate::spec::ports::{self, Binding, MAX_PORTS};

/// Those that its next run is to have.
pub fn wanted(record: &Record) -> Result<Vec<Binding>> {
    let mut all = record.behaviour.ports.clone();
    for port in record.config.exposed_ports.keys().filter(|_| record.behaviour.publishes_all).take(MAX_PORTS)
    {
        let port = ports::tcp_number(port)?;
        all.extend(all.iter().all(|other| other.port != port).then(|| Binding::any(port)));
    }
    Ok(all)
}

/// Gives the binding with the one port that it got.
pub async fn listen(binding: &Binding) -> Result<(Binding, TcpListener)> {
    let mut outcome = Err(io::ErrorKind::InvalidInput.into());
    for port in binding.host_ports.clone() {
        outcome = TcpListener::bind((binding.address, port)).await;
        if outcome.is_ok() {
            break;
        }
    }
    let place = format!("{}:{}", binding.address, binding.host_ports.start());
    let listener = outcome.map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => {
            Failure::conflict(format!("Bind for {place} failed: port is already allocated"))
        }
        _ => Failure::invalid(format!("Bind for {place} failed: {error}")),
    })?;
    let port = listener.local_addr()?.port();
    Ok((Binding { host_ports: port..=port, ..binding.clone() }, listener))
}

/// While the container is paused connections wait, since they would wake it.
pub async fn forward(container: Rc<Container>, listener: TcpListener, port: u16) {
    let Ok(listener) = listener.into_std() else { return };
    container.after_head_start().await;
    loop {
        container.until(|state| state.status != Status::Paused).await;
        let Ok(copy) = listener.try_clone().and_then(TcpListener::from_std) else { return };
        tokio::select! {
            _ = container.sandbox.forward(copy, port) => return,
            _ = container.until(|state| state.status == Status::Paused) => {}
        }
    }
}
