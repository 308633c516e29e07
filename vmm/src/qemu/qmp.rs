//! QEMU's control protocol: a line of JSON for each command, and one for its answer among events.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};

const POLL_PERIOD: Duration = Duration::from_millis(5);
const MAX_LINE_BYTES: u64 = 16 << 20;

#[derive(Debug)]
pub struct Qmp(BufReader<UnixStream>);

impl Qmp {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    pub fn prepare(&mut self) -> io::Result<()> {
        self.run("qmp_capabilities", json!({}))?;
        // The window is no part of a snapshot.
        let capabilities = json!({ "capabilities": [{ "capability": "x-ignore-shared", "state": true }] });
        self.run("migrate-set-capabilities", capabilities)?;
        self.run("migrate-set-parameters", json!({ "max-bandwidth": 1_u64 << 40 })).map(drop)
    }

    pub fn save(&mut self, mut file: File) -> io::Result<()> {
        let mut stream = self.migrate("migrate")?;
        let copied = io::copy(&mut stream, &mut file);
        drop(stream);
        let outcome = self.await_migration();
        copied.and(outcome)
    }

    pub fn load(&mut self, mut file: File) -> io::Result<()> {
        io::copy(&mut file, &mut self.migrate("migrate-incoming")?)?;
        self.await_migration()
    }

    pub fn run(&mut self, command: &str, arguments: Value) -> io::Result<Value> {
        self.run_with(command, arguments, &[])
    }

    /// For what only the monitor for humans can do. Gives what that printed.
    pub fn type_in(&mut self, line: &str) -> io::Result<String> {
        let printed = self.run("human-monitor-command", json!({ "command-line": line }))?;
        Ok(printed.as_str().unwrap_or_default().to_owned())
    }

    /// Gives `work` a path by which QEMU can open `file`.
    pub fn lend<T>(
        &mut self,
        file: BorrowedFd,
        work: impl FnOnce(&mut Self, String) -> io::Result<T>,
    ) -> io::Result<T> {
        let lent = self.run_with("add-fd", json!({}), &[file])?;
        let outcome = work(self, format!("/proc/self/fd/{}", lent["fd"]));
        self.run("remove-fd", json!({ "fdset-id": lent["fdset-id"] })).and(outcome)
    }

    /// Gives the next line, which is an event on a connection that has no command under way.
    pub fn hear(&mut self) -> io::Result<Value> {
        let mut line = String::new();
        if (&mut self.0).take(MAX_LINE_BYTES).read_line(&mut line)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(serde_json::from_str(&line)?)
    }

    fn migrate(&mut self, command: &str) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.run_with("getfd", json!({ "fdname": "stream" }), &[theirs.as_fd()])?;
        self.run(command, json!({ "uri": "fd:stream" })).map(|_| ours)
    }

    fn await_migration(&mut self) -> io::Result<()> {
        loop {
            let state = self.run("query-migrate", json!({}))?;
            // The guest's own state changes a moment after the migration's.
            let is_settled = self.run("query-status", json!({}))?["status"]
                .as_str()
                .is_some_and(|status| !matches!(status, "inmigrate" | "finish-migrate"));
            match state["status"].as_str() {
                Some("completed") if is_settled => return Ok(()),
                Some("failed" | "cancelled") if is_settled => {
                    return Err(io::Error::other(state["error-desc"].to_string()));
                }
                _ => std::thread::sleep(POLL_PERIOD),
            }
        }
    }

    fn run_with(&mut self, command: &str, arguments: Value, fds: &[BorrowedFd]) -> io::Result<Value> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(fds));
        let request = json!({ "execute": command, "arguments": arguments }).to_string();
        sendmsg(self.0.get_ref(), &[IoSlice::new(request.as_bytes())], &mut control, SendFlags::NOSIGNAL)?;
        loop {
            let mut message = self.hear()?;
            if let Some(error) = message.get("error") {
                return Err(io::Error::other(error["desc"].to_string()));
            } else if let Some(answer) = message.get_mut("return") {
                return Ok(answer.take());
            }
        }
    }
}
