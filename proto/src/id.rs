//! The ids of sandboxes and of their checkpoints.

use std::fmt;
use std::str::FromStr;

use crate::{Code, Fault};

/// Names a sandbox and the way to it, so that routing needs no table.
///
/// As text it is 32 hex digits. The random part comes first, so that a short prefix tells sandboxes apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SandboxId(u128);

impl SandboxId {
    pub fn new(random: [u8; 10], node: u32, shard: u16) -> Self {
        let mut bytes = [0; 16];
        bytes[..10].copy_from_slice(&random);
        bytes[10..14].copy_from_slice(&node.to_be_bytes());
        bytes[14..].copy_from_slice(&shard.to_be_bytes());
        Self(u128::from_be_bytes(bytes))
    }

    pub fn node(self) -> u32 {
        let [.., a, b, c, d, _, _] = self.0.to_be_bytes();
        u32::from_be_bytes([a, b, c, d])
    }

    /// Its first random bits.
    pub fn short(self) -> u32 {
        let [a, b, c, d, ..] = self.0.to_be_bytes();
        u32::from_be_bytes([a, b, c, d])
    }

    /// The fault for an id that nobody has a record of.
    pub fn unknown(self) -> Fault {
        Fault::new(
            Code::SandboxNotFound,
            format!("no sandbox {self}: it ended long ago, or is another node's or project's"),
        )
    }

    /// The owner among `shards` shards. An id from a run with more shards still has one.
    pub fn shard(self, shards: u16) -> u16 {
        let [.., high, low] = self.0.to_be_bytes();
        u16::from_be_bytes([high, low]) % shards
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:032x}", self.0)
    }
}

impl FromStr for SandboxId {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let well_formed = text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        u128::from_str_radix(text, 16).ok().filter(|_| well_formed).map(Self).ok_or_else(|| {
            Fault::new(Code::SandboxNotFound, format!("no sandbox '{text:.64}': an id is 32 hex digits"))
        })
    }
}

/// As text it is its sandbox's id, a hyphen and 16 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CheckpointId {
    /// For a group, the group's.
    pub sandbox: SandboxId,
    pub token: u64,
}

impl CheckpointId {
    /// The fault for an id that neither a node nor the store has.
    pub fn unknown(self) -> Fault {
        let why = "it was removed, has expired, is another project's, or ended with its sandbox as it was not durable";
        Fault::new(Code::CheckpointNotFound, format!("no checkpoint {self}: {why}"))
    }

    /// The fault for one that cannot be restored.
    pub fn refused(self, why: impl fmt::Display) -> Fault {
        Fault::new(Code::BadCheckpoint, format!("cannot restore the checkpoint {self}: {why}"))
    }
}

impl fmt::Display for CheckpointId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{:016x}", self.sandbox, self.token)
    }
}

impl FromStr for CheckpointId {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let parse = |(sandbox, token): (&str, &str)| {
            let well_formed = token.len() == 16 && token.bytes().all(|byte| byte.is_ascii_hexdigit());
            let token = u64::from_str_radix(token, 16).ok().filter(|_| well_formed)?;
            Some(Self { sandbox: sandbox.parse().ok()?, token })
        };
        text.split_once('-').and_then(parse).ok_or_else(|| {
            let message = format!("no checkpoint '{text:.64}': an id is 32 hex digits, a hyphen and 16 more");
            Fault::new(Code::CheckpointNotFound, message)
        })
    }
}
