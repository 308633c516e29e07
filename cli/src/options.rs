//! Options that several commands share.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dsec_proto::Endpoint;
use dsec_sdk::Command;

/// Where a command runs, as whom, and with which variables.
#[derive(Debug, clap::Args)]
pub struct Environment {
    /// Set a variable
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = pair)]
    pub env: Vec<(String, String)>,
    /// The directory to run in
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<String>,
    /// The user to run as: USER or USER:GROUP, by name or number
    #[arg(short, long)]
    pub user: Option<String>,
}

impl Environment {
    pub fn apply(&self, command: Command) -> Command {
        command
            .with(&self.env, |command, (name, value)| command.env(name, value))
            .with(&self.workdir, Command::cwd)
            .with(&self.user, Command::user)
    }
}

#[derive(Debug, clap::Args)]
pub struct Labels {
    /// A label; with several, all of them
    #[arg(short, long = "label", value_name = "NAME=VALUE", value_parser = pair)]
    labels: Vec<(String, String)>,
}

impl Labels {
    pub fn pairs(&self) -> Vec<(&str, &str)> {
        self.labels.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect()
    }
}

#[derive(Debug, clap::Args)]
pub struct NetworkRules {
    /// Let it reach a service of the node's, a domain or a range of addresses, such as pypi or example.com:443
    #[arg(long, value_name = "TARGET")]
    allow: Vec<String>,
    /// Keep it from a part of what --allow names
    #[arg(long, value_name = "TARGET")]
    deny: Vec<String>,
}

impl NetworkRules {
    pub fn pairs(&self) -> Vec<(&str, bool)> {
        let allowed = self.allow.iter().map(|target| (target.as_str(), true));
        allowed.chain(self.deny.iter().map(|target| (target.as_str(), false))).collect()
    }
}

/// Applies a builder's setter for each value that was given, whether none, one or many.
pub trait With: Sized {
    fn with<T>(self, values: impl IntoIterator<Item = T>, set: impl FnMut(Self, T) -> Self) -> Self {
        values.into_iter().fold(self, set)
    }
}

impl<T> With for T {}

pub fn pair(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

pub fn seconds(text: &str) -> Result<Duration> {
    Ok(dsec_proto::message::duration("it", text.parse().context("expected a number of seconds")?)?)
}

/// Seconds, or a time with its unit.
pub fn time(text: &str) -> Result<Duration> {
    let with_unit = if text.parse::<f64>().is_ok() { format!("{text}s") } else { text.to_owned() };
    ensure!(!text.starts_with('-'), "it cannot be negative");
    let nanoseconds = dsec_sdk::wire::parse_nanoseconds(&with_unit).ok();
    nanoseconds.map(Duration::from_nanos).context("expected seconds, or a time such as 90m or 24h")
}

/// The root of a node that is not told one.
pub fn default_root() -> PathBuf {
    variable("DSEC_ROOT").unwrap_or_else(|| "/var/lib/dsec".into()).into()
}

/// Whether the user has named no node, and none is listening on the local socket.
pub fn no_node() -> bool {
    use std::io::ErrorKind::{ConnectionRefused, NotFound};

    let Endpoint::Unix(socket) = Endpoint::default() else { return false };
    variable("DSEC_ENDPOINT").is_none()
        && UnixStream::connect(socket)
            .is_err_and(|error| matches!(error.kind(), NotFound | ConnectionRefused))
}

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
