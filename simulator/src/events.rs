//! What is due, in order of time and then of scheduling.
//!
//! Most events are minutes away. They wait unsorted in a bucket for their second, so the heap stays small however
//! many sandboxes there are.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BinaryHeap};

/// The earliest is the greatest, for a heap.
#[derive(Debug)]
pub struct Timed<T> {
    pub time: f64,
    pub number: u64,
    pub item: T,
}

impl<T> Ord for Timed<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.time.total_cmp(&self.time).then(other.number.cmp(&self.number))
    }
}

impl<T> PartialOrd for Timed<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Timed<T> {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl<T> Eq for Timed<T> {}

#[derive(Debug)]
pub struct Events<T> {
    /// Those of the present second that were scheduled in it.
    fresh: BinaryHeap<Timed<T>>,
    /// The others of the present second, the earliest last.
    due: Vec<Timed<T>>,
    later: BTreeMap<u64, Vec<Timed<T>>>,
    second: u64,
    pub scheduled: u64,
}

impl<T> Events<T> {
    pub fn new() -> Self {
        Self { fresh: BinaryHeap::new(), due: Vec::new(), later: BTreeMap::new(), second: 0, scheduled: 0 }
    }

    pub fn push(&mut self, time: f64, item: T) {
        self.scheduled += 1;
        let event = Timed { time, number: self.scheduled, item };
        match time as u64 {
            second if second > self.second => self.later.entry(second).or_default().push(event),
            _ => self.fresh.push(event),
        }
    }

    pub fn pop(&mut self) -> Option<(f64, T)> {
        if self.fresh.is_empty() && self.due.is_empty() {
            (self.second, self.due) = self.later.pop_first()?;
            self.due.sort_unstable();
        }
        let event = if self.fresh.peek() > self.due.last() { self.fresh.pop() } else { self.due.pop() }?;
        Some((event.time, event.item))
    }
}
