//! What a caller gives [`Client::run_compose`](crate::Client::run_compose).

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use dsec_proto::message::{Create, NetworkRule, Pair};

use crate::args::create_setters;

/// The files of a project, and the options of its group. What is not set takes the node's default.
#[derive(Clone, Default)]
#[must_use]
pub struct ComposeArgs {
    pub(super) inputs: Vec<Input>,
    pub(super) directory: Option<PathBuf>,
    pub(super) env: Vec<(String, String)>,
    pub(super) profiles: Vec<String>,
    pub(super) build_network_rules: Option<Vec<NetworkRule>>,
    pub(super) request: Create,
}

#[derive(Clone)]
pub enum Input {
    File(PathBuf),
    Text { name: String, text: String },
}

impl Input {
    pub fn name(&self) -> String {
        match self {
            Self::File(path) => path.display().to_string(),
            Self::Text { name, .. } => name.clone(),
        }
    }
}

/// Variables and texts may be secret.
impl fmt::Debug for ComposeArgs {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.inputs.iter().map(Input::name)).finish()
    }
}

impl ComposeArgs {
    pub fn new() -> Self {
        Self::default()
    }

    /// Goes over the files before it. A folder stands for its `compose.yaml` and `compose.override.yaml`.
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.inputs.push(Input::File(path.into()));
        self
    }

    /// The same for YAML or JSON that is in no file. Errors call it `name`.
    pub fn text(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.inputs.push(Input::Text { name: name.into(), text: text.into() });
        self
    }

    /// Where `.env` is and relative paths start, in place of the first file's folder.
    pub fn directory(mut self, path: impl Into<PathBuf>) -> Self {
        self.directory = Some(path.into());
        self
    }

    /// A variable for the files, over those of this process and of `.env`.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    pub fn profile(mut self, name: impl Into<String>) -> Self {
        self.profiles.push(name.into());
        self
    }

    create_setters!();

    /// What each `RUN` of a build may reach, in place of the group's own rules.
    pub fn build_network_rules(mut self, rules: impl IntoIterator<Item = (String, bool)>) -> Self {
        self.build_network_rules =
            Some(rules.into_iter().map(|(target, allow)| NetworkRule { target, allow }).collect());
        self
    }

    /// What the services may write to all volumes together.
    pub fn volume_limit_mb(mut self, limit: u32) -> Self {
        self.request.disk_limit_mb = Some(limit.into());
        self
    }

    /// For a client that has read the group's options into a request itself.
    #[doc(hidden)]
    pub fn options(self, request: Create) -> Self {
        Self { request, ..self }
    }
}
