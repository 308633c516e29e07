//! A shard's journal, apart from when it is written. docs/internals/formats.md has the format.
//!
//! | Module | Gives |
//! |---|---|
//! | `record` | A message as the bytes that are stored |
//! | `seal` | A file's header, and the checksums that find damage in it |
//! | `log` | A file of records: written whole, appended to, recovered |
//! | `refusals` | What one sandbox was refused |
//! | `page` | All that is known of one sandbox |
//! | `placements` | Where a cluster has made the sandboxes of keys |
//! | `book` | The sandboxes and commands that records describe, within a budget |
//! | `folder` | The journals of a node, dealt out to however many shards it has |

mod book;
mod folder;
mod log;
mod page;
mod placements;
mod record;
mod refusals;
mod seal;

pub use book::{Book, Budget};
pub use folder::{Folder, Recovered};
pub use log::{Log, Reader};
pub use page::{Entry, Page, Size, Spill};
pub use placements::Placements;
pub use record::Record;
pub use refusals::Refusals;
pub use seal::Seal;
