//! The Rust client's Dockerfile builder, on a connection of its own.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use dsec_proto::Fault;
use dsec_proto::message::{NetworkRule, Pair};
use dsec_sdk::{BuildArgs, Client, Error};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use tokio::sync::Notify;

use crate::argument::Argument;
use crate::exception;

/// How often Python gets to run its signal handlers.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

#[pyclass(frozen, module = "libdsec._native")]
#[derive(Debug)]
pub struct Build {
    args: BuildArgs,
    cancelled: Notify,
}

#[pymethods]
impl Build {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "they are those of `build_image`")]
    fn new(
        context: Argument<PathBuf>,
        name: Argument<String>,
        dockerfile: Argument<Option<PathBuf>>,
        build_args: Argument<Vec<Pair>>,
        secrets: BTreeMap<String, PyBackedBytes>,
        target: Argument<Option<String>>,
        no_cache: bool,
        network_rules: Argument<Vec<NetworkRule>>,
    ) -> PyResult<Self> {
        let mut args = BuildArgs::new(context.read("context")?, name.read("name")?).no_cache(no_cache);
        if let Some(path) = dockerfile.read("dockerfile")? {
            args = args.dockerfile(path);
        }
        if let Some(stage) = target.read("target")? {
            args = args.target(stage);
        }
        for pair in build_args.read("build_args")? {
            args = args.build_arg(pair.name, pair.value);
        }
        for (id, value) in secrets {
            args = args.secret(id, &*value);
        }
        for rule in network_rules.read("network_rules")? {
            args = args.network_rule(rule.target, rule.allow);
        }
        Ok(Self { args, cancelled: Notify::new() })
    }

    /// Blocks until the build is over, and gives the image's name.
    fn run(&self, py: Python, endpoint: &str, token: Option<&str>) -> PyResult<String> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut build = Box::pin(async {
            let client = Client::connect(endpoint, token).await?;
            client.build_image(self.args.clone(), |_| (), self.cancelled.notified()).await
        });
        let mut interruption = None;
        let outcome = loop {
            let slice =
                || runtime.block_on(async { tokio::time::timeout(SIGNAL_INTERVAL, &mut build).await });
            if let Ok(outcome) = py.detach(slice) {
                break outcome.map(|image| image.name).map_err(|error| raise(py, error));
            }
            if let Err(error) = py.check_signals() {
                self.cancel();
                // A second interrupt does not wait for the build to clear up.
                if let Some(first) = interruption.replace(error) {
                    break Err(first);
                }
            }
        };
        drop(build);
        runtime.shutdown_background();
        interruption.map_or(outcome, Err)
    }

    fn cancel(&self) {
        self.cancelled.notify_one();
    }
}

fn raise(py: Python, error: Error) -> PyErr {
    let Some(failure) = error.build_failure() else { return exception(Fault::from(error)) };
    let fields = (failure.to_string(), failure.line, failure.exit_code, PyBytes::new(py, &failure.output));
    let made = py.import("libdsec._errors").and_then(|errors| errors.call_method1("BuildFailed", fields));
    made.map_or_else(|error| error, PyErr::from_value)
}
