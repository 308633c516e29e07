//! The memory that calls hold while they wait. Their number alone would let it reach hundreds of gigabytes.

use std::sync::atomic::{AtomicUsize, Ordering};

use dsec_proto::message::FnCall;
use dsec_proto::{Code, Fault, Result};

const MAX_BYTES: usize = 1 << 30;

/// On the whole node.
static BYTES: AtomicUsize = AtomicUsize::new(0);

/// One request's share, until it is dropped.
#[derive(Debug)]
pub struct Waiting(usize);

impl Waiting {
    pub fn begin(request: &FnCall) -> Result<Self> {
        let share = Self(size(request));
        if BYTES.fetch_add(share.0, Ordering::Relaxed) + share.0 > MAX_BYTES {
            let why = format!("the function calls that are waiting hold their limit of {MAX_BYTES} bytes");
            return Err(Fault::new(Code::Overloaded, why));
        }
        Ok(share)
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        BYTES.fetch_sub(self.0, Ordering::Relaxed);
    }
}

pub fn size(request: &FnCall) -> usize {
    request.code.len() + request.fetch_files.iter().map(String::len).sum::<usize>()
}
