//! The router's descriptors, which all links draw on.

use std::io;
use std::sync::Arc;

use rustix::io::Errno;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::link::State;

/// Of every eight, one is kept for engines and look-ups.
const RESERVED_SHARE: usize = 8;

/// Once half of the rest are taken, only a link with fewer flows than this gets more.
const MODEST_FLOWS: usize = 16;

#[derive(Debug)]
pub struct Budget {
    free: Arc<Semaphore>,
    half: usize,
}

impl Budget {
    pub fn new(descriptors: u64) -> Self {
        let descriptors = usize::try_from(descriptors).unwrap_or(usize::MAX).min(Semaphore::MAX_PERMITS);
        let usable = descriptors - descriptors / RESERVED_SHARE;
        Self { free: Arc::new(Semaphore::new(usable)), half: usable / 2 }
    }

    pub fn take(&self, link: &State, descriptors: u32) -> io::Result<OwnedSemaphorePermit> {
        let is_modest = link.connections.len() + link.exchanges.len() < MODEST_FLOWS;
        let may_ask = is_modest || self.free.available_permits() > self.half;
        let taken = may_ask.then(|| self.free.clone().try_acquire_many_owned(descriptors).ok());
        taken.flatten().ok_or_else(|| Errno::MFILE.into())
    }
}
