//! Sandboxes that run on layers which this engine does not hold for them yet.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

static OPEN: AtomicUsize = AtomicUsize::new(0);

/// A sandbox has one from before the shards start until it holds its layers, or is lost. While any is open,
/// no layer is given up, since one that looks idle may be in use.
#[derive(Debug)]
pub struct Claim(());

impl Claim {
    pub fn stake() -> Self {
        OPEN.fetch_add(1, SeqCst);
        Self(())
    }

    pub fn any_is_open() -> bool {
        OPEN.load(SeqCst) > 0
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, SeqCst);
    }
}
