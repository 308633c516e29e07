//! The Rust client's Dockerfile builder.

use std::collections::BTreeMap;
use std::path::PathBuf;

use dsec_proto::message::{NetworkRule, Pair};
use dsec_sdk::BuildArgs;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::argument::Argument;
use crate::job::Job;

#[pyclass(frozen, module = "libdsec._native")]
#[derive(Debug)]
pub struct Build {
    args: BuildArgs,
    job: Job,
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
        Ok(Self { args, job: Job::default() })
    }

    /// Blocks until the build is over, and gives the image's name.
    fn run(&self, py: Python, endpoint: &str, token: Option<&str>) -> PyResult<String> {
        let build = async |client: dsec_sdk::Client| {
            client.build_image(self.args.clone(), |_| (), self.job.cancelled()).await
        };
        Ok(self.job.run(py, endpoint, token, build)?.name)
    }

    fn cancel(&self) {
        self.job.cancel();
    }
}
