//! Projects and tokens as etcd has them. docs/internals/formats.md has the format.

use dsec_proto::{Fault, Result};
use dsec_sched::quota::{Each, Quota};
use serde::{Deserialize, Serialize};

const PREFIX: &str = "dsec_";
const ID_DIGITS: usize = 12;
const SECRET_DIGITS: usize = 48;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProjectRecord {
    pub incarnation: u64,
    sandboxes: Option<u64>,
    cpu_millis: Option<u64>,
    memory_mb: Option<u64>,
    creates_per_1000_s: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    checkpoints_mb: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gpus: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_offline: bool,
}

impl ProjectRecord {
    pub fn new(
        incarnation: u64,
        Each([sandboxes, cpu_millis, memory_mb, creates_per_1000_s, checkpoints_mb, gpus]): Quota,
        is_offline: bool,
    ) -> Self {
        Self {
            incarnation,
            sandboxes,
            cpu_millis,
            memory_mb,
            creates_per_1000_s,
            checkpoints_mb,
            gpus,
            is_offline,
        }
    }

    pub fn quota(&self) -> Quota {
        Each([
            self.sandboxes,
            self.cpu_millis,
            self.memory_mb,
            self.creates_per_1000_s,
            self.checkpoints_mb,
            self.gpus,
        ])
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TokenRecord {
    pub project: String,
    pub incarnation: u64,
    /// Of the whole token, which is random, so there is nothing to guess and no need of a salt.
    pub blake3: String,
    pub issuer: Option<String>,
    pub note: Option<String>,
    pub created_unix_s: u64,
}

/// `dsec_ID_SECRET`
pub struct Secret {
    pub id: String,
    pub text: String,
}

impl Secret {
    pub fn new() -> Result<Self> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map_err(Fault::internal)?;
        let digits = blake3::Hash::from_bytes(bytes).to_hex();
        let (id, secret) = digits[..ID_DIGITS + SECRET_DIGITS].split_at(ID_DIGITS);
        Ok(Self { id: id.into(), text: format!("{PREFIX}{id}_{secret}") })
    }

    /// One that was read from a file may end in a line break.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, secret) = text.trim().strip_prefix(PREFIX)?.split_once('_')?;
        (id.len() == ID_DIGITS && secret.len() == SECRET_DIGITS)
            .then(|| Self { id: id.into(), text: text.trim().into() })
    }

    pub fn hash(&self) -> blake3::Hash {
        blake3::hash(self.text.as_bytes())
    }

    /// Hashes are compared in constant time.
    pub fn matches(&self, record: &TokenRecord) -> bool {
        blake3::Hash::from_hex(&record.blake3).is_ok_and(|stored| stored == self.hash())
    }
}
