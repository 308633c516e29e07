//! The Rust client's reader of Compose files. It gives the request that makes the group, for Python to send.

use std::path::PathBuf;

use dsec_proto::message::{Create, NetworkRule, Pair};
use dsec_sdk::{Client, ComposeArgs};
use pyo3::prelude::*;

use crate::argument::Argument;
use crate::job::Job;
use crate::request::Request;

#[pyclass(module = "libdsec._native")]
#[derive(Debug)]
pub struct Compose {
    args: ComposeArgs,
    job: Job,
}

#[pymethods]
impl Compose {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "they are those of `run_compose`")]
    fn new(
        timeout: Argument<Option<f64>>,
        labels: Argument<Vec<Pair>>,
        network_rules: Argument<Vec<NetworkRule>>,
        build_network_rules: Argument<Option<Vec<NetworkRule>>>,
        env: Argument<Vec<Pair>>,
        profiles: Argument<Vec<String>>,
        directory: Argument<Option<PathBuf>>,
        volume_limit_mb: Argument<Option<i64>>,
        ttl_running_stop: Argument<Option<f64>>,
        ttl_paused_stop: Argument<Option<f64>>,
    ) -> PyResult<Self> {
        let mut args = ComposeArgs::new().options(Create {
            timeout_s: timeout.read("timeout")?,
            labels: labels.read("labels")?,
            network_rules: network_rules.read("network_rules")?,
            disk_limit_mb: volume_limit_mb.read("volume_limit_mb")?,
            ttl_running_stop_s: ttl_running_stop.read("ttl_running_stop")?,
            ttl_paused_stop_s: ttl_paused_stop.read("ttl_paused_stop")?,
            ..Create::default()
        });
        if let Some(rules) = build_network_rules.read("build_network_rules")? {
            args = args.build_network_rules(rules.into_iter().map(|rule| (rule.target, rule.allow)));
        }
        args = env.read("env")?.into_iter().fold(args, |args, pair| args.env(pair.name, pair.value));
        args = profiles.read("profiles")?.into_iter().fold(args, ComposeArgs::profile);
        args = directory.read("directory")?.into_iter().fold(args, ComposeArgs::directory);
        Ok(Self { args, job: Job::default() })
    }

    fn add_file(&mut self, path: Argument<PathBuf>) -> PyResult<()> {
        self.args = self.args.clone().file(path.read("path")?);
        Ok(())
    }

    fn add_text(&mut self, name: &str, text: Argument<String>) -> PyResult<()> {
        self.args = self.args.clone().text(name, text.read(name)?);
        Ok(())
    }

    /// Blocks until the images are there. Gives the request, and the warnings.
    fn run(&self, py: Python, endpoint: &str, token: Option<&str>) -> PyResult<(Request, Vec<String>)> {
        let prepare = async |client: Client| {
            client.prepare_compose(self.args.clone(), |_| (), self.job.cancelled()).await
        };
        let (request, warnings) = self.job.run(py, endpoint, token, prepare)?;
        Ok((Request::new(request), warnings))
    }

    fn cancel(&self) {
        self.job.cancel();
    }
}
