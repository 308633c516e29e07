//! A shard's journal, apart from when it is written. docs/internals/formats.md has the format.
//!
//! | Module | Gives |
//! |---|---|
//! | `record` | A message as the bytes that are stored |
//! | `seal` | A file's header, and the checksums that find damage in it |
//! | `log` | A file of records: written whole, appended to, recovered with its mirror |
//! | `refusals` | What one sandbox was refused |
//! | `search` | Which sandboxes a search selects |
//! | `history` | All that is known of one sandbox |
//! | `key_hashes` | The hashes of the keys that a shard knows |
//! | `placements` | Where a cluster has made the sandboxes of keys |
//! | `index` | The sandboxes and commands that records describe, within a budget |
//! | `folder` | The journals of a node, spread over however many shards it has |

mod folder;
mod history;
mod index;
mod key_hashes;
mod log;
mod marks;
mod placements;
mod record;
mod refusals;
mod seal;
mod search;

pub use folder::{Folder, Recovered};
pub use history::{Entry, History, Size, Spill};
pub use index::{Budget, Index, Use};
pub use key_hashes::{KeyHashes, key_hash};
pub use log::{Copies, Damage, Log, Reader, Scan, scan};
pub use marks::Marks;
pub use placements::Placements;
pub use record::Record;
pub use refusals::Refusals;
pub use seal::Seal;
pub use search::{Activity, Filter, Signature};
