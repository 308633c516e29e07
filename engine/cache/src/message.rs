//! What a shard and the cache say to each other, over a stream socket.
//!
//! A message is two lengths, that much JSON, and that much payload.
//!
//! After an upgrade the two are of different builds, so this is part of the supervisor's versioned interface. A field
//! may be added with a `#[serde(default)]`, and so may a message that the other side can do without.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use dsec_image::Digest;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::queue::Read;

pub const HEADER_BYTES: usize = 2 * size_of::<usize>();

/// From the shard that fetches a layer.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// The payload is the blob's index, which a layer that is open already does without.
    /// The answer is [`Notice::Opened`].
    Open { layer: Digest, whole: bool, record: bool },
    /// The payload is the frames. The answer is [`Notice::Settled`].
    Deliver { layer: Digest, read: Read, frame_bytes: Result<Vec<usize>, Failure> },
    /// Answers the oldest [`Notice::Failing`] of the layer.
    Noted { layer: Digest },
    /// Nothing uses the layer any more. Reads of it fail from now on.
    Close { layer: Digest },
}

/// From the cache.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// The first notice to every shard: the layers that an earlier engine left open.
    Inherited {
        layers: Vec<Inherited>,
    },
    /// An `Open` waits for these chunks.
    Needed {
        layer: Digest,
        chunks: Vec<usize>,
    },
    Opened {
        layer: Digest,
        outcome: Result<Opened, Failure>,
    },
    /// A read waits for this chunk.
    Missed {
        layer: Digest,
        chunk: usize,
    },
    /// A miss that came before this was met by the delivery, or is repeated after it.
    Settled {
        read: Read,
    },
    /// Reads will fail once the shard has noted it, so that their sandboxes are tainted first.
    Failing {
        layer: Digest,
        failure: Failure,
        /// The threads that asked, by the host's numbers. With none named, it may be anyone.
        #[serde(default)]
        readers: Vec<u32>,
    },
    /// These chunks have been read for the first time since an `Open` that asked to record.
    Touched {
        layer: Digest,
        chunks: Vec<usize>,
    },
    /// Closed layers no longer make enough room.
    Crowded,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inherited {
    pub layer: Digest,
    pub chunk_count: usize,
    /// For how long its oldest read has been waiting.
    #[serde(default)]
    pub waited: Duration,
}

/// What one build of the cache leaves to the next. All else is in the files.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Saved {
    pub layers: Vec<SavedLayer>,
    pub ever_opened: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SavedLayer {
    pub layer: Digest,
    pub index: Vec<u8>,
    pub number: u64,
    pub is_resident: bool,
    pub waited: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Opened {
    /// The file to mount.
    pub source: PathBuf,
    /// Whether that is served through FUSE. Only the cache of 0.1.0 has others.
    pub is_lazy: bool,
    pub cached: Vec<Range<usize>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub cause: Cause,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// The blob is corrupt or gone. Importing the image again repairs it.
    Damage,
    /// A retry can work once there is room.
    NoRoom,
    /// A retry may work.
    Io,
}

impl Failure {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into() }
    }

    pub(crate) fn of_disk(error: std::io::Error) -> Self {
        use std::io::ErrorKind::{QuotaExceeded, StorageFull};
        match error.kind() {
            StorageFull | QuotaExceeded => Self::new(Cause::NoRoom, "the disk of the node's cache is full"),
            _ => Self::new(Cause::Io, format!("the disk of the node's cache failed: {error}")),
        }
    }
}

pub fn encode(message: &impl Serialize, payload: &[u8]) -> Vec<u8> {
    let json = serde_json::to_vec(message).expect("messages are plain data");
    [&json.len().to_ne_bytes()[..], &payload.len().to_ne_bytes(), &json, payload].concat()
}

/// The length of the message that `bytes` starts with, if its header is there.
pub fn length(bytes: &[u8]) -> Option<usize> {
    lengths(bytes).map(|(json, payload)| HEADER_BYTES + json + payload)
}

/// Takes one whole message apart, unless it is of a kind that this build does not know.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (json_bytes, _) = lengths(bytes).expect("the message is whole");
    let (json, payload) = bytes[HEADER_BYTES..].split_at(json_bytes);
    let message =
        serde_json::from_slice(json).inspect_err(|error| tracing::warn!(%error, "skipping a message"));
    Some((message.ok()?, payload))
}

fn lengths(bytes: &[u8]) -> Option<(usize, usize)> {
    let (json, rest) = bytes.split_first_chunk()?;
    Some((usize::from_ne_bytes(*json), usize::from_ne_bytes(*rest.first_chunk()?)))
}
