//! Long work of the Rust client's, on a connection of its own. It blocks its thread, and any other can cancel it.

use std::time::Duration;

use dsec_proto::Fault;
use dsec_sdk::{Client, Error};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tokio::sync::Notify;

use crate::exception;

/// How often Python gets to run its signal handlers.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub struct Job {
    cancelled: Notify,
}

impl Job {
    pub fn run<T: Send, F: Future<Output = dsec_sdk::Result<T>> + Send>(
        &self,
        py: Python,
        endpoint: &str,
        token: Option<&str>,
        work: impl FnOnce(Client) -> F + Send,
    ) -> PyResult<T> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut work = Box::pin(async { work(Client::connect(endpoint, token).await?).await });
        let mut interruption = None;
        let outcome = loop {
            let slice = || runtime.block_on(async { tokio::time::timeout(SIGNAL_INTERVAL, &mut work).await });
            if let Ok(outcome) = py.detach(slice) {
                break outcome.map_err(|error| raise(py, error));
            }
            if let Err(error) = py.check_signals() {
                self.cancel();
                // A second interrupt does not wait for the work to clear up.
                if let Some(first) = interruption.replace(error) {
                    break Err(first);
                }
            }
        };
        drop(work);
        runtime.shutdown_background();
        interruption.map_or(outcome, Err)
    }

    pub fn cancel(&self) {
        self.cancelled.notify_one();
    }

    pub async fn cancelled(&self) {
        self.cancelled.notified().await;
    }
}

fn raise(py: Python, error: Error) -> PyErr {
    let Some(failure) = error.build_failure() else { return exception(Fault::from(error)) };
    let fields = (error.to_string(), failure.line, failure.exit_code, PyBytes::new(py, &failure.output));
    let made = py.import("libdsec._errors").and_then(|errors| errors.call_method1("BuildFailed", fields));
    made.map_or_else(|error| error, PyErr::from_value)
}
