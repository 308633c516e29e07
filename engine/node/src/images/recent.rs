//! The images that a shard has run lately, whose chunks are likely to be in the node's cache.

use std::cell::RefCell;
use std::collections::VecDeque;

use dsec_proto::message::fingerprint;

/// On the whole node, unless that would leave a shard fewer than the second.
const MAX_IMAGES: usize = 2048;
const MIN_IMAGES_PER_SHARD: usize = 16;

#[derive(Debug)]
pub struct Recent {
    /// The latest first.
    fingerprints: RefCell<VecDeque<u32>>,
    most: usize,
}

impl Recent {
    pub fn new(shards: u16) -> Self {
        Self {
            fingerprints: RefCell::default(),
            most: (MAX_IMAGES / usize::from(shards)).max(MIN_IMAGES_PER_SHARD),
        }
    }

    pub fn note(&self, name: &str) {
        let (image, mut known) = (fingerprint(name), self.fingerprints.borrow_mut());
        let place = known.iter().position(|other| *other == image);
        known.remove(place.unwrap_or(self.most - 1));
        known.push_front(image);
    }

    pub fn all(&self) -> Vec<u32> {
        self.fingerprints.borrow().iter().copied().collect()
    }
}
