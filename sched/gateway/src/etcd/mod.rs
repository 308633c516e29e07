//! What a cluster keeps in etcd, and the way to it. docs/internals/formats.md has the keys.

mod grpc;
pub mod member;
mod messages;

use std::path::{Path, PathBuf};
use std::time::Duration;

use dsec_proto::{Code, Fault, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use tonic::transport::{Certificate, ClientTlsConfig, Identity, Uri};

use self::grpc::{Client, Stream, TIMEOUT};
use self::messages::{Compare, Delete, Operation, Put, Range, Txn, Watch, WatchCreate};

pub(crate) use self::messages::{Event, KeyValue};

const VERSION: u32 = 1;

pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// etcd takes 128.
const MAX_OPERATIONS: usize = 100;

#[derive(Clone, Debug)]
pub struct Settings {
    pub urls: Vec<String>,
    pub prefix: String,
    /// PEM files: the authorities to trust, and a client's certificate with its key.
    pub authorities: Option<PathBuf>,
    pub identity: Option<(PathBuf, PathBuf)>,
}

pub struct Etcd {
    urls: Vec<String>,
    prefix: String,
    tls: Option<ClientTlsConfig>,
    /// Made at its first use, since it needs a runtime.
    client: OnceCell<Client>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Key {
    /// A node that has run lately, and its endpoint.
    Node(u32),
    /// It runs now.
    Alive(u32),
    Project(String),
    Token(String),
    /// Written with each change to a project or a token.
    Serial,
}

#[derive(Debug)]
pub(crate) enum Change {
    Put(Key, String),
    Delete(Key),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    record: T,
}

#[derive(Serialize, Deserialize)]
struct Empty {}

impl Change {
    pub fn put(key: Key, record: &impl Serialize) -> Self {
        Self::Put(key, encode(record))
    }
}

fn encode(record: &impl Serialize) -> String {
    serde_json::to_string(&Versioned { version: VERSION, record }).expect("a record is plain data")
}

pub(crate) fn decode<T: DeserializeOwned>(value: &[u8]) -> Result<T, String> {
    match serde_json::from_slice::<Versioned<Empty>>(value).map_err(|error| error.to_string())?.version {
        VERSION => serde_json::from_slice(value).map_err(|error| error.to_string()),
        other => Err(format!("it has version {other}, and this build reads {VERSION}")),
    }
}

impl Etcd {
    /// Checks the settings. It does not connect yet.
    pub fn new(Settings { urls, prefix, authorities, identity }: Settings) -> Result<Self> {
        let urls: Vec<_> = urls
            .iter()
            .map(|url| url.trim().trim_end_matches('/').to_owned())
            .filter(|url| !url.is_empty())
            .collect();
        let has_scheme = |url: &String, scheme| {
            url.parse::<Uri>().is_ok_and(|url| url.scheme_str() == Some(scheme) && url.port().is_some())
        };
        let is_encrypted = urls.iter().all(|url| has_scheme(url, "https"));
        if urls.is_empty() || !(is_encrypted || urls.iter().all(|url| has_scheme(url, "http"))) {
            return Err(Fault::invalid(format!(
                "etcd's URLs must all be http://HOST:PORT or all https://HOST:PORT, not {urls:?}"
            )));
        }
        if !is_encrypted && (authorities.is_some() || identity.is_some()) {
            return Err(Fault::invalid("etcd's certificates are of use only with an https URL"));
        }
        let read = |path: &Path| std::fs::read(path).map_err(|error| Fault::file(path.display(), &error));
        let mut tls = match authorities {
            Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(&path)?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some((certificate, key)) = identity {
            tls = tls.identity(Identity::from_pem(read(&certificate)?, read(&key)?));
        }
        Ok(Self {
            urls,
            prefix: format!("{}/", prefix.trim_end_matches('/')),
            tls: is_encrypted.then_some(tls),
            client: OnceCell::new(),
        })
    }

    /// All of the cluster's keys, in order, and the revision that they were read at.
    pub(crate) async fn read_all(&self) -> Result<(Vec<KeyValue>, i64)> {
        let range = Range { key: self.prefix.clone(), range_end: self.prefix_end() };
        let all = self.client().await?.call(range).await?;
        Ok((all.kvs, all.header.map_or(1, |header| header.revision)))
    }

    /// The changes to them after `revision`.
    pub(crate) async fn watch(&self, revision: i64) -> Result<Events> {
        let create = WatchCreate {
            key: self.prefix.clone(),
            range_end: self.prefix_end(),
            start_revision: revision + 1,
        };
        self.client().await?.open(Watch { create: Some(create) }).await.map(Events)
    }

    /// The revision of the last change to projects and tokens.
    pub(crate) async fn serial(&self) -> Result<i64> {
        let range = Range { key: self.name(&Key::Serial), ..Range::default() };
        Ok(self.client().await?.call(range).await?.kvs.first().map_or(0, |pair| pair.mod_revision))
    }

    /// Gives the revision that has the changes, or nothing if there have been others since `serial`. Only the first
    /// hundred are made at once.
    pub(crate) async fn apply(&self, serial: i64, changes: Vec<Change>) -> Result<Option<i64>> {
        let operation = |change: &Change| match change {
            Change::Put(key, value) => {
                let put = Put { key: self.name(key), value: value.clone(), ..Put::default() };
                Operation { put: Some(put), delete: None }
            }
            Change::Delete(key) => Operation { put: None, delete: Some(Delete { key: self.name(key) }) },
        };
        let mut condition = vec![Compare::unchanged_since(self.name(&Key::Serial), serial)];
        let (client, mut revision) = (self.client().await?, None);
        for part in changes.chunks(MAX_OPERATIONS) {
            let success = part.iter().chain([&Change::put(Key::Serial, &Empty {})]).map(operation).collect();
            let answer = client.call(Txn { compare: std::mem::take(&mut condition), success }).await?;
            if !answer.succeeded {
                break;
            }
            revision = answer.header.map(|header| header.revision);
        }
        Ok(revision)
    }

    pub(crate) async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| Fault::new(Code::Unavailable, format!("etcd did not answer within {TIMEOUT:?}"));
        tokio::time::timeout(TIMEOUT, work).await.map_err(late)?
    }

    async fn client(&self) -> Result<&Client> {
        self.client.get_or_try_init(async || Client::new(&self.urls, self.tls.as_ref())).await
    }

    /// The first key after all that have the prefix. That ends in '/', and '0' follows it.
    fn prefix_end(&self) -> String {
        format!("{}0", self.prefix.trim_end_matches('/'))
    }

    fn name(&self, key: &Key) -> String {
        let prefix = &self.prefix;
        match key {
            Key::Node(id) => format!("{prefix}nodes/{id:08x}"),
            Key::Alive(id) => format!("{prefix}alive/{id:08x}"),
            Key::Project(name) => format!("{prefix}projects/{name}"),
            Key::Token(id) => format!("{prefix}tokens/{id}"),
            Key::Serial => format!("{prefix}serial"),
        }
    }

    pub(crate) fn key(&self, name: &[u8]) -> Option<Key> {
        let name = str::from_utf8(name).ok()?.strip_prefix(&self.prefix)?;
        Some(match name.split_once('/').unwrap_or((name, "")) {
            ("nodes", id) => Key::Node(u32::from_str_radix(id, 16).ok()?),
            ("alive", id) => Key::Alive(u32::from_str_radix(id, 16).ok()?),
            ("projects", name) => Key::Project(name.into()),
            ("tokens", id) => Key::Token(id.into()),
            ("serial", "") => Key::Serial,
            _ => return None,
        })
    }
}

/// Leaves out the key.
impl std::fmt::Debug for Etcd {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Etcd").field("urls", &self.urls).finish_non_exhaustive()
    }
}

pub(crate) struct Events(Stream<Watch>);

impl Events {
    pub async fn next(&mut self) -> Result<Vec<Event>> {
        let response = self.0.next().await?.filter(|response| !response.canceled);
        let ended = || Fault::new(Code::Unavailable, "etcd has ended the watch");
        response.map(|response| response.events).ok_or_else(ended)
    }
}
