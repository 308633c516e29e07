//! What has happened on a shard under this engine.

use std::cell::RefCell;

use dsec_proto::journal::Finished;
use dsec_proto::message::Status;
use dsec_proto::sheet::Sheet;
use dsec_sched::Ending;

const STATUSES: [&str; 7] =
    ["exited", "signaled", "timed_out", "out_of_memory", "waiting", "running", "fault"];
const ENDINGS: [(Ending, &str); 5] = [
    (Ending::Stopped, "stopped"),
    (Ending::Expired, "expired"),
    (Ending::Abandoned, "abandoned"),
    (Ending::Lost, "lost"),
    (Ending::Tainted, "tainted"),
];

#[derive(Debug, Default)]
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

impl Counters {
    pub fn finished(&self, command: &Finished) {
        let index = match command.exit.as_ref().map(|exit| exit.status) {
            Some(Status::Exited) => 0,
            Some(Status::Signaled) => 1,
            Some(Status::TimedOut) => 2,
            Some(Status::OutOfMemory) => 3,
            Some(Status::Waiting) => 4,
            Some(Status::Running) => 5,
            _ => 6,
        };
        self.0.borrow_mut().commands[index] += 1;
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

    pub fn measure(&self, sheet: &mut Sheet) {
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
    }
}
