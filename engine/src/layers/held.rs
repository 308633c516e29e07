//! What a sandbox has of its layers.

use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use dsec_proto::{Code, Fault, Result};

use crate::fetch::Link;

/// Numbers the failed reads of the whole node, so that one look shows that there has been none.
static FAILURES: AtomicU64 = AtomicU64::new(0);

/// A mounted layer. Its holders are its strong references, less the one that its tenure has.
#[derive(Debug)]
pub(super) struct Mounted {
    pub is_lazy: bool,
    pub health: Arc<Health>,
    /// Shows the tenure a holder that came and went between two of its looks.
    pub was_held: AtomicBool,
}

/// A layer's last failed read, and its number.
#[derive(Debug, Default)]
pub struct Health(Mutex<Option<(u64, Fault)>>);

impl Health {
    pub fn note(&self, fault: Fault) {
        let mut last = self.0.lock().expect("a panic ends the process");
        *last = Some((FAILURES.fetch_add(1, Ordering::SeqCst), fault));
    }

    fn check_since(&self, mark: Mark) -> Result<()> {
        match &*self.0.lock().expect("a panic ends the process") {
            Some((number, fault)) if *number >= mark.0 => Err(fault.clone()),
            _ => Ok(()),
        }
    }
}

/// Keeps layers mounted, and in the store, for as long as it lives.
#[derive(Debug)]
pub struct Held {
    pub(super) layers: Vec<Arc<Mounted>>,
    pub(super) keeper: Rc<Link>,
}

/// A moment in the life of some layers.
#[derive(Clone, Copy, Debug)]
pub struct Mark(u64);

impl Held {
    pub fn mark(&self) -> Mark {
        Mark(FAILURES.load(Ordering::SeqCst))
    }

    /// Fails if a read of any of the layers has failed since `mark`. The cache holds a failure back from
    /// its reader until it is noted here.
    pub fn check_since(&self, mark: Mark) -> Result<()> {
        if self.layers.iter().any(|layer| layer.is_lazy) && self.keeper.is_broken() {
            return Err(Fault::new(Code::Unavailable, "the node is ending, and no longer serves layers"));
        }
        if FAILURES.load(Ordering::SeqCst) == mark.0 {
            return Ok(());
        }
        self.layers.iter().try_for_each(|layer| layer.health.check_since(mark))
    }
}
