//! QEMU's control protocol: a line of JSON for each command, and one for its answer among events.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};

const POLL_PERIOD: Duration = Duration::from_millis(5);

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
        for line in (&mut self.0).lines() {
            let mut message: Value = serde_json::from_str(&line?)?;
            if let Some(error) = message.get("error") {
                return Err(io::Error::other(error["desc"].to_string()));
            } else if let Some(answer) = message.get_mut("return") {
                return Ok(answer.take());
            }
        }
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}
