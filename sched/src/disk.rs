//! Sharing a scratch disk among sandboxes whose limits add up to more than it holds.
//!
//! A write that the disk refuses is a fault in whoever made it, so the node never lets it come to that. It keeps a
//! floor of free space, and defends it by ending those who hold more than an equal share.

use std::time::Duration;

const MIB: u64 = 1 << 20;

/// With less than this, writes may be failing.
const EXHAUSTED_BELOW_BYTES: u64 = 8 * MIB;

/// Less than this is written out in a moment.
const LITTLE_BYTES: u64 = 32 * MIB;

/// How fast sandboxes may be filling the disk. It only decides how often to look. One `cat` can write 10 GB/s.
const FASTEST_BYTES_PER_S: f64 = 32e9;
const SHORTEST_PERIOD: Duration = Duration::from_millis(5);
const LONGEST_PERIOD: Duration = Duration::from_millis(200);

/// The space that is held on the host beyond all that the disk has accepted, so that writes never wait for it.
pub fn headroom_bytes(size_bytes: u64) -> u64 {
    (size_bytes / 16).clamp(512 * MIB, 16384 * MIB)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Ample,
    /// Below the floor. No write has failed.
    Low,
    /// Writes may be failing.
    Exhausted,
    /// Writes that had succeeded may be lost.
    Failed,
}

#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub size_bytes: u64,
    /// As much of the size as the host has given, or still could.
    pub capacity_bytes: u64,
    /// With data that is not yet written out, and that of sandboxes which are being removed.
    pub used_bytes: u64,
    pub unwritten_bytes: u64,
    pub has_failed: bool,
}

/// What one sandbox has on the disk.
#[derive(Clone, Copy, Debug)]
pub struct Holding<T> {
    pub holder: T,
    pub bytes: u64,
    pub is_growing: bool,
}

impl Space {
    pub fn level(&self) -> Level {
        match self.free_bytes() {
            _ if self.has_failed => Level::Failed,
            free if free < EXHAUSTED_BELOW_BYTES => Level::Exhausted,
            free if free < self.floor_bytes() => Level::Low,
            _ => Level::Ample,
        }
    }

    /// How long it can go unwatched.
    pub fn period(&self) -> Duration {
        let above_floor = self.free_bytes().saturating_sub(self.floor_bytes() / 2);
        Duration::from_secs_f64(above_floor as f64 / FASTEST_BYTES_PER_S)
            .clamp(SHORTEST_PERIOD, LONGEST_PERIOD)
    }

    /// Whether a sandbox that holds `own_bytes`, and is blocked, must be waiting for something other than its own writes.
    pub fn is_held_up_by_others(&self, own_bytes: u64) -> bool {
        let backlog_bytes = if self.level() == Level::Ample { self.unwritten_bytes } else { self.used_bytes };
        own_bytes < LITTLE_BYTES || backlog_bytes > 2 * own_bytes
    }

    /// What each of so many sandboxes can count on.
    pub fn share_bytes(&self, sandboxes: usize) -> u64 {
        self.usable_bytes() / sandboxes.max(1) as u64
    }

    /// Whom to end when space is low: of those over their share, all that want more, and then the largest until the
    /// rest fit. Space that is on its way back counts as free, so one shortage is not paid for twice.
    pub fn choose_to_evict<T>(&self, mut holdings: Vec<Holding<T>>) -> Vec<Holding<T>> {
        let share_bytes = self.share_bytes(holdings.len());
        let mut held_bytes: u64 = holdings.iter().map(|holding| holding.bytes).sum();
        holdings.sort_unstable_by_key(|holding| std::cmp::Reverse((holding.is_growing, holding.bytes)));
        holdings.retain(|holding| {
            let must_go =
                holding.bytes > share_bytes && (holding.is_growing || held_bytes > self.usable_bytes());
            held_bytes -= if must_go { holding.bytes } else { 0 };
            must_go
        });
        holdings
    }

    fn free_bytes(&self) -> u64 {
        self.capacity_bytes.saturating_sub(self.used_bytes)
    }

    /// It is within the headroom, so a host that fills up for a moment costs no sandbox its life.
    fn floor_bytes(&self) -> u64 {
        (self.size_bytes / 8).clamp(64 * MIB, headroom_bytes(self.size_bytes) / 2)
    }

    fn usable_bytes(&self) -> u64 {
        self.capacity_bytes.saturating_sub(self.floor_bytes())
    }
}
