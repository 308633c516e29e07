//! A shard's journal on the disk. The state machine has its index, and the records that are yet to be written.

pub mod spill;
mod writer;

use dsec_proto::{Code, Fault};

pub use writer::{Uses, Writer};

fn unwritable(error: &std::io::Error) -> Fault {
    use std::io::ErrorKind::{QuotaExceeded, StorageFull};
    let code =
        if matches!(error.kind(), StorageFull | QuotaExceeded) { Code::DiskFull } else { Code::Unavailable };
    Fault::new(code, format!("the node cannot write its journal: {error}"))
}
