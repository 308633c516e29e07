//! Output up to a cap: the first half and the last half, since errors come at either end.

use std::collections::VecDeque;

#[derive(Debug)]
pub struct Capture {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    cap_bytes: usize,
    dropped_bytes: u64,
}

impl Capture {
    pub fn new(cap_bytes: usize) -> Self {
        Self { head: Vec::new(), tail: VecDeque::new(), cap_bytes, dropped_bytes: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let tail_cap = self.cap_bytes / 2;
        let (head, rest) = bytes.split_at(bytes.len().min(self.cap_bytes - tail_cap - self.head.len()));
        self.head.extend_from_slice(head);

        let excess = (self.tail.len() + rest.len()).saturating_sub(tail_cap);
        let from_tail = excess.min(self.tail.len());
        self.tail.drain(..from_tail);
        self.tail.extend(&rest[excess - from_tail..]);
        self.dropped_bytes += excess as u64;
    }

    /// The same output under another cap. What has been dropped stays so.
    pub fn with_cap(self, cap_bytes: usize) -> Self {
        if cap_bytes == self.cap_bytes {
            return self;
        }
        let mut capped = Self { dropped_bytes: self.dropped_bytes, ..Self::new(cap_bytes) };
        self.parts().into_iter().for_each(|part| capped.push(part));
        capped
    }

    /// What was kept, in order.
    pub fn parts(&self) -> [&[u8]; 3] {
        let (older, newer) = self.tail.as_slices();
        [&self.head, older, newer]
    }

    pub fn kept_bytes(&self) -> usize {
        self.head.len() + self.tail.len()
    }

    pub fn dropped_bytes(&self) -> u64 {
        self.dropped_bytes
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn keeps_both_ends_however_the_output_is_cut(writes in vec(vec(any::<u8>(), 0..40), 0..12), cap in 0..100_usize) {
            let mut capture = Capture::new(cap);
            writes.iter().for_each(|bytes| capture.push(bytes));

            let mut expected = writes.concat();
            let dropped = expected.len().saturating_sub(cap);
            if dropped > 0 {
                expected.drain(cap.div_ceil(2)..cap.div_ceil(2) + dropped);
            }
            prop_assert_eq!(capture.parts().concat(), expected);
            prop_assert_eq!(capture.dropped_bytes(), dropped as u64);
        }
    }
}
