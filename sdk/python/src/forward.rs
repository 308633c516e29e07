//! The Rust client's port forwarding, on a thread and a connection of its own.

use std::net::{Ipv4Addr, TcpListener};
use std::num::NonZeroU16;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use dsec_proto::Fault;
use dsec_sdk::Client;
use pyo3::prelude::*;
use tokio::sync::Notify;

use crate::argument::Argument;
use crate::exception;

#[pyclass(frozen, module = "libdsec._native")]
#[derive(Debug)]
pub struct Forwarder {
    #[pyo3(get)]
    port: u16,
    closed: Arc<Notify>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[pymethods]
impl Forwarder {
    /// Blocks until it has reached the node.
    #[new]
    fn new(
        py: Python,
        endpoint: String,
        token: Option<String>,
        sandbox: String,
        port: Argument<NonZeroU16>,
        local_port: Argument<u16>,
    ) -> PyResult<Self> {
        let (port, local_port) = (port.read("port")?.get(), local_port.read("local_port")?);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local_port)).map_err(|error| {
            exception(Fault::invalid(format!("cannot listen on local_port {local_port}: {error}")))
        })?;
        let (local_port, closed) = (listener.local_addr()?.port(), Arc::new(Notify::new()));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;

        let ((report, reported), heard) = (mpsc::channel(), closed.clone());
        let serve = async move {
            let found =
                async { Client::connect(&endpoint, token.as_deref()).await?.attach(&sandbox).await }.await;
            let _ = report.send(found.as_ref().map(drop).map_err(Clone::clone));
            if let Ok(sandbox) = found {
                tokio::spawn(async move { sandbox.forward(listener, port).await });
                heard.notified().await;
            }
        };
        let thread = std::thread::Builder::new().spawn(move || runtime.block_on(serve))?;
        let reached =
            py.detach(move || reported.recv()).map_err(|error| exception(Fault::internal(error)))?;
        reached.map_err(|error| exception(error.into()))?;
        Ok(Self { port: local_port, closed, thread: Mutex::new(Some(thread)) })
    }

    /// Returns once the port is free.
    fn close(&self, py: Python) {
        self.closed.notify_one();
        let thread = self.thread.lock().ok().and_then(|mut thread| thread.take());
        py.detach(|| thread.map(JoinHandle::join));
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        self.closed.notify_one();
    }
}
