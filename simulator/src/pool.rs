//! Processor sharing: a node's cores, or the store's bandwidth.
//!
//! Each task runs on at most one unit. Those of a class go at one speed, so they share a clock that counts work, and
//! end in its order. The first class takes what it wants, and the second what is left, or the share that it is
//! said to keep.

use std::collections::BinaryHeap;

use crate::events::Timed;

/// Rounding must not leave a task with a sliver of work that no step of time can do.
const SLIVER: f64 = 1e-9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    First,
    Second,
}

#[derive(Debug)]
pub struct Pool<T> {
    units: f64,
    /// What a task of the second class keeps of a unit that the first wants.
    kept: f64,
    classes: [(f64, BinaryHeap<Timed<T>>); 2],
    updated: f64,
    added: u64,
    /// When its owner will next look at it.
    alarm: f64,
    work_done: f64,
    /// Of the second class, since it was last asked: the time of its tasks, and the work that they got done in it.
    recent: [f64; 2],
}

impl<T> Pool<T> {
    pub fn new(units: f64) -> Self {
        Self {
            units,
            kept: 0.0,
            classes: Default::default(),
            updated: 0.0,
            added: 0,
            alarm: f64::INFINITY,
            work_done: 0.0,
            recent: [0.0; 2],
        }
    }

    pub fn where_second_keeps(self, kept: f64) -> Self {
        Self { kept, ..self }
    }

    pub fn add(&mut self, now: f64, class: Class, work: f64, item: T) {
        self.advance(now);
        self.added += 1;
        let (clock, tasks) = &mut self.classes[class as usize];
        tasks.push(Timed { time: *clock + work, number: self.added, item });
    }

    pub fn take_finished(&mut self, now: f64) -> Option<T> {
        self.advance(now);
        if self.alarm <= now {
            self.alarm = f64::INFINITY;
        }
        let mut classes = self.classes.iter_mut();
        let (_, tasks) = classes.find(|(clock, tasks)| {
            tasks.peek().is_some_and(|task| task.time - clock <= SLIVER * (1.0 + now / 1e5))
        })?;
        tasks.pop().map(|task| task.item)
    }

    /// When to look again, unless its owner is to look by then anyway.
    pub fn new_alarm(&mut self) -> Option<f64> {
        let end = |((clock, tasks), speed): (&(f64, BinaryHeap<Timed<T>>), f64)| {
            tasks
                .peek()
                .filter(|_| speed > 0.0)
                .map(|task| self.updated + (task.time - clock).max(0.0) / speed)
        };
        let next = self.classes.iter().zip(self.speeds()).filter_map(end).min_by(f64::total_cmp)?;
        (next < self.alarm).then(|| {
            self.alarm = next;
            next
        })
    }

    pub fn work_done(&mut self, now: f64) -> f64 {
        self.advance(now);
        self.work_done
    }

    /// The share of their time in which tasks of the second class have waited, since this was last asked.
    pub fn take_stall(&mut self, now: f64) -> f64 {
        self.advance(now);
        let [time, work] = std::mem::take(&mut self.recent);
        if time > 0.0 { 1.0 - work / time } else { 0.0 }
    }

    fn speeds(&self) -> [f64; 2] {
        let [first, second] = self.classes.each_ref().map(|(_, tasks)| tasks.len() as f64);
        let wanted = first.min(self.units);
        let contested = (second.min(self.units) + wanted - self.units).max(0.0);
        let taken = wanted - self.kept * contested;
        [taken / first.max(1.0), ((self.units - taken) / second.max(1.0)).min(1.0)]
    }

    fn advance(&mut self, now: f64) {
        let (elapsed, speeds) = (now - self.updated, self.speeds());
        let time = elapsed * self.classes[Class::Second as usize].1.len() as f64;
        self.recent = [self.recent[0] + time, self.recent[1] + time * speeds[Class::Second as usize]];
        for ((clock, tasks), speed) in self.classes.iter_mut().zip(speeds) {
            *clock = if tasks.is_empty() { 0.0 } else { *clock + elapsed * speed };
            self.work_done += elapsed * speed * tasks.len() as f64;
        }
        self.updated = now;
    }
}
