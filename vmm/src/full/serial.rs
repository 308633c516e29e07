//! The serial console. Its output is kept whether or not anyone reads it.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use dsec_proto::limits::MAX_CONSOLE_BYTES;
use dsec_proto::message::{ConsoleOutput, ReadConsole, duration};
use dsec_proto::{Code, Fault, Result};
use rustix::net::SendFlags;
use tokio::sync::{Mutex, watch};

use crate::console::{self, Console};

const MAX_UNTIL_BYTES: usize = 4096;
/// A write fails if the guest takes nothing for this long.
const TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_PERIOD: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct Serial {
    port: UnixStream,
    output: watch::Sender<Output>,
    writing: Mutex<()>,
}

#[derive(Debug, Default)]
struct Output {
    kept: VecDeque<u8>,
    /// Of the first byte that is kept.
    offset: u64,
}

impl Serial {
    /// `file` is for an engine that finds the monitor dead.
    pub fn start(port: UnixStream, mut file: Console) -> Arc<Self> {
        let serial = Arc::new(Self { port, output: watch::Sender::default(), writing: Mutex::default() });
        let reader = serial.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = (&reader.port).read(&mut buffer) {
                let _ = file.write_all(&buffer[..length]);
                reader.output.send_modify(|output| output.push(&buffer[..length]));
            }
        });
        serial
    }

    pub async fn read(&self, request: &ReadConsole) -> Result<ConsoleOutput> {
        let timeout = request.timeout_s.map(|seconds| duration("timeout", seconds)).transpose()?;
        let found = match &request.until {
            Some(until) if !(1..=MAX_UNTIL_BYTES).contains(&until.len()) => {
                return Err(Fault::invalid(format!("until must have from 1 to {MAX_UNTIL_BYTES} bytes")));
            }
            Some(until) => {
                tokio::time::timeout(timeout.unwrap_or(Duration::MAX), self.find(request.offset, until))
                    .await
                    .ok()
            }
            None => None,
        };
        Ok(self.output.borrow().between(request.offset, found.unwrap_or(u64::MAX)))
    }

    /// Waits until the console has shown `text` after `offset`, and gives the offset of its end.
    pub async fn find(&self, mut offset: u64, text: &[u8]) -> u64 {
        let mut outputs = self.output.subscribe();
        loop {
            let ConsoleOutput { data, end } = outputs.borrow_and_update().between(offset, u64::MAX);
            if let Some(at) = memchr::memmem::find(&data, text) {
                return end - (data.len() - at - text.len()) as u64;
            }
            offset = offset.max(end.saturating_sub(text.len() as u64));
            let _ = outputs.changed().await;
        }
    }

    pub async fn write(&self, mut data: &[u8]) -> Result<()> {
        if data.len() > MAX_CONSOLE_BYTES {
            return Err(Fault::invalid(format!(
                "one call writes at most {MAX_CONSOLE_BYTES} bytes to the console"
            )));
        }
        let (_turn, mut waited) = (self.writing.lock().await, Duration::ZERO);
        while !data.is_empty() && waited < TIMEOUT {
            if let Ok(length) = rustix::net::send(&self.port, data, SendFlags::DONTWAIT) {
                (data, waited) = (&data[length..], Duration::ZERO);
            } else {
                tokio::time::sleep(RETRY_PERIOD).await;
                waited += RETRY_PERIOD;
            }
        }
        let stalled = || Fault::new(Code::Unavailable, "the guest does not read its console");
        data.is_empty().then_some(()).ok_or_else(stalled)
    }

    /// The end of a fault's message.
    pub fn tail_for_fault(&self) -> String {
        match console::last_lines(&self.output.borrow().between(0, u64::MAX).data) {
            lines if lines.is_empty() => lines,
            lines => format!("; the console's last lines:\n{lines}"),
        }
    }
}

impl Output {
    fn push(&mut self, bytes: &[u8]) {
        let excess = (self.kept.len() + bytes.len()).saturating_sub(MAX_CONSOLE_BYTES);
        self.kept.drain(..excess);
        self.kept.extend(bytes);
        self.offset += excess as u64;
    }

    /// As much of it as is kept.
    fn between(&self, start: u64, end: u64) -> ConsoleOutput {
        let index = |at: u64| {
            usize::try_from(at.saturating_sub(self.offset)).unwrap_or(usize::MAX).min(self.kept.len())
        };
        let (start, end) = (index(start), index(end));
        ConsoleOutput {
            data: self.kept.range(start.min(end)..end).copied().collect(),
            end: self.offset + end as u64,
        }
    }
}
