//! What has happened on a shard under this engine.

use std::cell::RefCell;
use std::sync::LazyLock;

use dsec_proto::message::{Finished, Status};
use dsec_sched::Ending;

use super::Sheet;
use crate::fetch::Fetched;
use crate::ledger::now_unix_s;

/// Taken as the first shard starts.
static START_UNIX_S: LazyLock<f64> = LazyLock::new(now_unix_s);

const STATUSES: [&str; 5] = ["exited", "signaled", "timed_out", "out_of_memory", "fault"];
const ENDINGS: [(Ending, &str); 4] = [
    (Ending::Stopped, "stopped"),
    (Ending::Expired, "expired"),
    (Ending::Abandoned, "abandoned"),
    (Ending::Lost, "lost"),
];

#[derive(Debug)]
pub struct Counters(RefCell<Counts>);

#[derive(Debug, Default)]
struct Counts {
    commands: [u64; STATUSES.len()],
    ended: [u64; ENDINGS.len()],
    adopted: u64,
    pauses: u64,
    reclaimed_by_pauses_bytes: u64,
    reclaimed_under_pressure_bytes: u64,
}

impl Default for Counters {
    fn default() -> Self {
        LazyLock::force(&START_UNIX_S);
        Self(RefCell::default())
    }
}

impl Counters {
    pub(super) fn start_unix_s() -> f64 {
        *START_UNIX_S
    }

    pub fn finished(&self, command: &Finished) {
        let place = match command.exit.as_ref().map(|exit| exit.status) {
            Some(Status::Exited) => 0,
            Some(Status::Signaled) => 1,
            Some(Status::TimedOut) => 2,
            Some(Status::OutOfMemory) => 3,
            _ => 4,
        };
        self.0.borrow_mut().commands[place] += 1;
    }

    pub fn ended(&self, ending: Ending) {
        for (count, (kind, _)) in self.0.borrow_mut().ended.iter_mut().zip(ENDINGS) {
            *count += u64::from(kind == ending);
        }
    }

    pub fn adopted(&self) {
        self.0.borrow_mut().adopted += 1;
    }

    pub fn paused(&self) {
        self.0.borrow_mut().pauses += 1;
    }

    pub fn reclaimed_by_pause(&self, bytes: u64) {
        self.0.borrow_mut().reclaimed_by_pauses_bytes += bytes;
    }

    pub fn reclaimed_under_pressure(&self, bytes: u64) {
        self.0.borrow_mut().reclaimed_under_pressure_bytes += bytes;
    }

    pub(super) fn measure(&self, fetched: Fetched, sheet: &mut Sheet) {
        let counts = self.0.borrow();
        let commands =
            sheet.counter("dsec_commands_total", "Commands that have ended. A replay is not counted.");
        for (status, count) in STATUSES.into_iter().zip(counts.commands) {
            commands.add(&[("status", status)], count as f64);
        }
        let ended = sheet.counter("dsec_sandboxes_ended_total", "Sandboxes that have ended.");
        for ((_, reason), count) in ENDINGS.into_iter().zip(counts.ended) {
            ended.add(&[("reason", reason)], count as f64);
        }
        sheet
            .counter("dsec_sandboxes_adopted_total", "Sandboxes taken over from an earlier engine.")
            .add(&[], counts.adopted as f64);
        sheet
            .counter("dsec_pauses_total", "Times that a running sandbox was paused.")
            .add(&[], counts.pauses as f64);
        let reclaimed = sheet.counter("dsec_reclaimed_bytes_total", "Memory taken back from sandboxes.");
        reclaimed.add(&[("reason", "pause")], counts.reclaimed_by_pauses_bytes as f64);
        reclaimed.add(&[("reason", "pressure")], counts.reclaimed_under_pressure_bytes as f64);
        sheet
            .counter("dsec_fetched_bytes_total", "Compressed chunks of layers read from the store.")
            .add(&[], fetched.bytes as f64);
        let chunks = sheet.counter("dsec_fetched_chunks_total", "Chunks of layers read from the store.");
        chunks.add(&[("reason", "demand")], fetched.needed_chunks as f64);
        chunks.add(&[("reason", "prefetch")], fetched.prefetched_chunks as f64);
    }
}
