//! A build's record while it runs.

use std::mem;

use tokio::sync::watch;

use super::record::{Level, Record};

/// Of all its commands' output. A failed command's last lines are in the reason, even past these.
const MAX_OUTPUT_BYTES: usize = 256 * 1024;
const MAX_OUTPUT_LINES: usize = 4096;

const MAX_TITLE_CHARS: usize = 200;

pub struct Log {
    record: watch::Sender<Record>,
    /// As a reason names it.
    pub step: String,
    unfinished_line: Vec<u8>,
    output_bytes: usize,
    output_lines: usize,
}

impl Log {
    pub fn new(record: watch::Sender<Record>) -> Self {
        Self { record, step: String::new(), unfinished_line: Vec::new(), output_bytes: 0, output_lines: 0 }
    }

    pub fn begin(&mut self, step: impl ToString, title: impl ToString) {
        self.end_line();
        self.step = step.to_string();
        self.note(Level::Info, format!("[{}] {:.MAX_TITLE_CHARS$}", self.step, title.to_string()));
    }

    pub fn output(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            if self.is_full() {
                return;
            }
            self.unfinished_line.extend(piece);
            self.output_bytes += piece.len();
            if piece.ends_with(b"\n") || self.is_full() {
                self.output_lines += 1;
                self.end_line();
            }
            if self.is_full() {
                self.note(Level::Warn, "the log is full, so further output is left out".into());
            }
        }
    }

    pub fn finish(mut self) -> Record {
        self.end_line();
        self.record.borrow().clone()
    }

    fn is_full(&self) -> bool {
        self.output_bytes >= MAX_OUTPUT_BYTES || self.output_lines >= MAX_OUTPUT_LINES
    }

    fn end_line(&mut self) {
        let line = mem::take(&mut self.unfinished_line);
        if !line.is_empty() {
            self.note(Level::Info, String::from_utf8_lossy(&line).trim_end().into());
        }
    }

    fn note(&self, level: Level, message: String) {
        self.record.send_modify(|record| record.note(level, message));
    }
}
