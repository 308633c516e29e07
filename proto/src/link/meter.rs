//! The memory that a peer's calls hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub type Meter = Arc<AtomicUsize>;

/// One call's part of a meter.
#[derive(Debug)]
pub struct Charge {
    pub meter: Meter,
    bytes: usize,
}

impl Charge {
    pub fn new(meter: Meter) -> Self {
        Self { meter, bytes: 0 }
    }

    pub fn add(&mut self, bytes: u32) {
        self.bytes += bytes as usize;
        self.meter.fetch_add(bytes as usize, Relaxed);
    }

    pub fn remove(&mut self, bytes: u32) {
        self.bytes -= bytes as usize;
        self.meter.fetch_sub(bytes as usize, Relaxed);
    }

    pub fn move_to(&mut self, meter: Meter) {
        meter.fetch_add(self.bytes, Relaxed);
        *self = Self { meter, bytes: self.bytes };
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.meter.fetch_sub(self.bytes, Relaxed);
    }
}
