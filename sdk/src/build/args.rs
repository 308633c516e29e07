//! What a caller gives a build, and what it hears back.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use dsec_proto::message::{NetworkRule, Pair};

#[derive(Clone, Debug)]
#[must_use]
pub struct BuildArgs {
    pub(super) context: PathBuf,
    pub(super) name: Option<String>,
    pub(super) dockerfile: Option<PathBuf>,
    pub(super) dockerfile_text: Option<String>,
    /// The images that these names stand for.
    pub(super) aliases: BTreeMap<String, String>,
    pub(super) build_args: Vec<Pair>,
    pub(super) secrets: Secrets,
    pub(super) target: Option<String>,
    pub(super) no_cache: bool,
    pub(super) pull: bool,
    pub(super) network_rules: Vec<NetworkRule>,
    pub(super) extra_hosts: Vec<Pair>,
}

#[derive(Clone, Default)]
pub(super) struct Secrets(pub BTreeMap<String, Vec<u8>>);

impl fmt::Debug for Secrets {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.0.keys()).finish()
    }
}

impl BuildArgs {
    /// Builds the image `name` from the folder `context`.
    pub fn new(context: impl Into<PathBuf>, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::named_by_content(context) }
    }

    /// The image gets a name below [`BUILD_CACHE_PREFIX`](crate::BUILD_CACHE_PREFIX).
    pub fn named_by_content(context: impl Into<PathBuf>) -> Self {
        Self {
            context: context.into(),
            name: None,
            dockerfile: None,
            dockerfile_text: None,
            aliases: BTreeMap::new(),
            build_args: Vec::new(),
            secrets: Secrets::default(),
            target: None,
            no_cache: false,
            pull: false,
            network_rules: Vec::new(),
            extra_hosts: Vec::new(),
        }
    }

    /// In place of the context's `Dockerfile`. A relative path starts from the current directory.
    pub fn dockerfile(mut self, path: impl Into<PathBuf>) -> Self {
        self.dockerfile = Some(path.into());
        self
    }

    /// In place of any file.
    pub fn dockerfile_text(mut self, text: &str) -> Self {
        self.dockerfile_text = Some(text.into());
        self
    }

    /// Has `name` stand for `image` in `FROM` and `--from`.
    pub fn alias(mut self, name: &str, image: &str) -> Self {
        self.aliases.insert(same_image(name).into(), image.into());
        self
    }

    pub fn build_arg(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.build_args.push(Pair::new(name, value));
        self
    }

    /// For `RUN --mount=type=secret,id=ID`.
    pub fn secret(mut self, id: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        self.secrets.0.insert(id.into(), value.into());
        self
    }

    /// The stage to build, in place of the last.
    pub fn target(mut self, stage: impl Into<String>) -> Self {
        self.target = Some(stage.into());
        self
    }

    /// Runs every step, and replaces what the cache had for it.
    pub fn no_cache(mut self, no_cache: bool) -> Self {
        self.no_cache = no_cache;
        self
    }

    /// Fetches each base from its registry, even if the store has an image of that name.
    pub fn pull(mut self, pull: bool) -> Self {
        self.pull = pull;
        self
    }

    /// A line of each `RUN`'s `/etc/hosts`.
    pub fn extra_host(mut self, name: impl Into<String>, address: impl Into<String>) -> Self {
        self.extra_hosts.push(Pair::new(name, address));
        self
    }

    /// For each `RUN`, as [`ContainerArgs::network_rule`](crate::ContainerArgs::network_rule).
    pub fn network_rule(mut self, target: impl Into<String>, allow: bool) -> Self {
        self.network_rules.push(NetworkRule { target: target.into(), allow });
        self
    }
}

/// The same text for the two ways to name an image's latest tag.
pub fn same_image(name: &str) -> &str {
    name.strip_suffix(":latest").unwrap_or(name)
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum BuildEvent<'a> {
    /// An instruction begins.
    Step { line: usize, text: &'a str },
    /// The cache had its result.
    Cached,
    /// A `RUN` wrote this, to either stream.
    Output(&'a [u8]),
}
