//! What the node keeps for a daemon, as an annotation of each sandbox. docs/internals/formats.md has the format.

use std::collections::BTreeMap;
use std::path::PathBuf;

use dsec_proto::limits::MAX_SECONDS;
use dsec_proto::message::{Annotate, Create, MainProcess, Pair, SandboxInfo};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::failure::{Failure, Result};
use crate::spec::config::Config;
use crate::spec::endpoint::Endpoint;
use crate::spec::host::Behaviour;
use crate::spec::mounts::{Shared, Source};
use crate::spec::ports::Binding;

/// Each of a daemon's sandboxes has the daemon's name under this label.
pub const DAEMON_LABEL: &str = "docker.daemon";

/// The annotations. The number is the version of their format.
pub const CONTAINER: &str = "docker.container.1";
pub const NETWORK: &str = "docker.network.1";
pub const VOLUME: &str = "docker.volume.1";

/// Whom the daemon's own file calls act as.
pub const ROOT: &str = "0:0";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub name: String,
    pub image_id: String,
    pub config: Config,
    /// As the client sent it, for inspects.
    pub host_config: Map<String, Value>,
    pub behaviour: Behaviour,
    pub mounts: Vec<Mount>,
    /// By the names of the networks.
    pub endpoints: BTreeMap<String, Endpoint>,
    /// Those of its latest run, each with the one port that it got.
    pub published: Vec<Binding>,
    /// A client has stopped it, so no policy starts it again.
    pub is_stopped: bool,
    pub restart_count: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    pub shared: Shared,
    pub place: Place,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Place {
    /// On this machine, with no link in it.
    Local {
        path: PathBuf,
        is_file: bool,
    },
    Held {
        holder: String,
        path: PathBuf,
    },
}

impl Record {
    /// By which others on its networks know it.
    pub fn host_names(&self) -> Vec<String> {
        vec![self.name.clone(), short(&self.id).into(), self.config.hostname.clone()]
    }
}

impl Mount {
    pub fn holder(&self) -> Option<&String> {
        if let Place::Held { holder, .. } = &self.place { Some(holder) } else { None }
    }

    pub fn volume(&self) -> Option<&str> {
        if let Source::Volume { name, .. } = &self.shared.source { name.as_deref() } else { None }
    }
}

/// 64 hexadecimal digits, as Docker's are.
pub fn new_id() -> Result<String> {
    Ok(dsec_sdk::wire::random_key()? + &dsec_sdk::wire::random_key()?)
}

pub fn short(id: &str) -> &str {
    let digits = id.trim_start_matches("sha256:");
    digits.get(..12).unwrap_or(digits)
}

/// A sandbox that runs nothing by itself, and lasts for as long as a node allows.
pub fn lasting(daemon: &str, request: Create) -> Create {
    Create {
        labels: [Pair::new(DAEMON_LABEL, daemon)].into_iter().chain(request.labels).collect(),
        main: Some(MainProcess { entrypoint: Some(Vec::new()), ..MainProcess::default() }.into()),
        ttl_running_stop_s: Some(MAX_SECONDS),
        ttl_paused_stop_s: Some(MAX_SECONDS),
        ..request
    }
}

pub fn annotation(kind: &str, sandbox: &str, record: &impl Serialize) -> Annotate {
    let text = serde_json::to_string(record).expect("a record is plain data, with paths that are text");
    Annotate { sandbox: sandbox.into(), annotations: vec![Pair::new(kind, text)] }
}

pub fn read<T: DeserializeOwned>(kind: &str, info: &SandboxInfo) -> Result<Option<T>> {
    let text = info.annotations.iter().flatten().find(|annotation| annotation.name == kind);
    let damaged =
        |error| Failure::internal(format!("the record of the sandbox {} is damaged: {error}", info.id));
    text.map(|text| serde_json::from_str(&text.value).map_err(damaged)).transpose()
}
