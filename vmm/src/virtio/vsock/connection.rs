//! One Unix connection, carried to the guest.
//!
//! ```text
//! Due ─request─▶ Requested ─response─▶ Open ─both sides done, or an error─▶ Closing ─reset─▶ Closed
//!  ▲                │ reset              └──────────── the guest's reset ──────────────────────▲
//!  └─ timer ── Refused
//! ```
//!
//! The host's bytes stay in the socket until the guest has room. The guest's wait here, within its credit.

use std::collections::VecDeque;
use std::io;
use std::net::Shutdown;
use std::num::Wrapping;
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use super::packet::*;
use crate::virtio::Fault;
use crate::virtio::buffers::Buffers;

/// The guest's credit: the most of its bytes that wait here.
pub const BUFFER_BYTES: u32 = 256 << 10;
const MAX_PACKET_BYTES: u32 = 64 << 10;
/// Linux also charges its buffer some 600 bytes for each unread packet, and drops those that do not fit.
const PACKET_COST_BYTES: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Due,
    Requested,
    /// Nothing listens in the guest yet.
    Refused,
    Open,
    /// The guest is owed a reset.
    Closing,
    /// The guest is done with it. What it sent may still be on its way to the host.
    Closed,
}

#[derive(Debug)]
pub(super) struct Connection {
    stream: UnixStream,
    pub host_port: u32,
    phase: Phase,

    to_host: VecDeque<u8>,
    forwarded: Wrapping<u32>,
    /// The value of `forwarded` that the guest knows.
    announced: Wrapping<u32>,
    credit_requested: bool,
    /// The flags of the guest's shutdowns.
    guest_done: u32,

    sent: Wrapping<u32>,
    /// The value of `sent` after each packet that the guest has not read to its end.
    unread: VecDeque<Wrapping<u32>>,
    guest_buffer_bytes: u32,
    guest_forwarded: Wrapping<u32>,
    host_done: bool,
}

impl Connection {
    pub fn new(stream: UnixStream, host_port: u32) -> Self {
        Self {
            stream,
            host_port,
            phase: Phase::Due,
            to_host: VecDeque::new(),
            forwarded: Wrapping(0),
            announced: Wrapping(0),
            credit_requested: false,
            guest_done: 0,
            sent: Wrapping(0),
            unread: VecDeque::new(),
            guest_buffer_bytes: 0,
            guest_forwarded: Wrapping(0),
            host_done: false,
        }
    }

    pub fn is_refused(&self) -> bool {
        self.phase == Phase::Refused
    }

    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Closed && self.to_host.is_empty()
    }

    /// Asks the guest again after a refusal, unless the host has given up.
    pub fn retry(&mut self) {
        if self.is_refused() {
            self.phase = if self.hung_up() { Phase::Closed } else { Phase::Due };
        }
    }

    /// Takes a packet from the guest.
    pub fn take(&mut self, header: &Header, payload: &mut Buffers) -> Result<(), Fault> {
        self.guest_buffer_bytes = header.buffer_bytes.min(BUFFER_BYTES);
        self.guest_forwarded = Wrapping(header.forwarded_bytes);
        let outstanding = self.sent - self.guest_forwarded;
        while self.unread.pop_front_if(|end| self.sent - *end >= outstanding).is_some() {}

        let bytes = header.bytes as usize;
        let fits = bytes <= payload.len() && self.to_host.len() + bytes <= BUFFER_BYTES as usize;
        match (self.phase, header.operation) {
            (Phase::Due | Phase::Refused | Phase::Closed, _) => {}
            (Phase::Requested, RESPONSE) => self.phase = Phase::Open,
            (Phase::Requested, RESET) => self.phase = Phase::Refused,
            (_, RESET) => self.phase = Phase::Closed,
            (Phase::Open, DATA) if fits && self.guest_done & NO_SEND == 0 => {
                let mut data = vec![0; bytes];
                payload.read(&mut data)?;
                self.to_host.extend(&data);
            }
            (Phase::Open, SHUTDOWN) => self.guest_done |= header.flags & (NO_RECEIVE | NO_SEND),
            (Phase::Open, CREDIT_REQUEST) => self.credit_requested = true,
            (Phase::Open, CREDIT_UPDATE) => {}
            _ => self.phase = Phase::Closing,
        }
        Ok(())
    }

    /// Writes to the host what it will take.
    pub fn flush(&mut self) {
        let mut broken = false;
        while !self.to_host.is_empty() {
            let bytes = match send(&self.stream, self.to_host.as_slices().0, SendFlags::NOSIGNAL) {
                Ok(bytes) => bytes,
                Err(Errno::AGAIN) => return,
                Err(_) => {
                    broken = true;
                    self.to_host.len()
                }
            };
            self.to_host.drain(..bytes);
            self.forwarded += u32::try_from(bytes).expect("no more than the buffer holds");
        }
        // An idle VM should not keep what a burst needed.
        self.to_host.shrink_to(4096);
        if self.phase != Phase::Open {
            return;
        }
        if self.guest_done & NO_SEND != 0 {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
        // What the host wrote before it left still goes to the guest, if the guest will have it.
        let nothing_to_send = self.host_done || self.guest_done & NO_RECEIVE != 0;
        if nothing_to_send && (broken || self.guest_done & NO_SEND != 0 || self.hung_up()) {
            self.phase = Phase::Closing;
        }
    }

    /// The next packet for the guest, if there is one. Its data is then in `payload`.
    pub fn give(&mut self, guest_port: u32, payload: &Buffers) -> Option<Header> {
        let (operation, flags, bytes) = match self.phase {
            Phase::Due => {
                self.phase = Phase::Requested;
                (REQUEST, 0, 0)
            }
            Phase::Closing => {
                self.phase = Phase::Closed;
                (RESET, 0, 0)
            }
            Phase::Open => match self.read_host(payload) {
                Some(0) if self.hung_up() => (SHUTDOWN, NO_SEND | NO_RECEIVE, 0),
                Some(0) => (SHUTDOWN, NO_SEND, 0),
                Some(bytes) => (DATA, 0, bytes),
                None if self.owes_credit() => (CREDIT_UPDATE, 0, 0),
                None => return None,
            },
            Phase::Requested | Phase::Refused | Phase::Closed => return None,
        };
        (self.announced, self.credit_requested) = (self.forwarded, false);
        Some(Header {
            source_cid: HOST_CID,
            destination_cid: GUEST_CID,
            source_port: self.host_port,
            destination_port: guest_port,
            bytes,
            kind: STREAM,
            operation,
            flags,
            buffer_bytes: BUFFER_BYTES,
            forwarded_bytes: self.forwarded.0,
        })
    }

    fn owes_credit(&self) -> bool {
        self.credit_requested || (self.forwarded - self.announced).0 >= BUFFER_BYTES / 4
    }

    /// How many bytes were read, with 0 for the end. `None` if the host has none, or the guest no room.
    fn read_host(&mut self, payload: &Buffers) -> Option<u32> {
        let credit = self.guest_buffer_bytes.saturating_sub((self.sent - self.guest_forwarded).0);
        let crowded = self.unread.len() > (self.guest_buffer_bytes / PACKET_COST_BYTES) as usize;
        if credit == 0 || crowded || self.host_done || self.guest_done & NO_RECEIVE != 0 {
            return None;
        }
        match payload.receive(&self.stream, credit.min(MAX_PACKET_BYTES) as usize) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            Ok(0) | Err(_) => {
                self.host_done = true;
                Some(0)
            }
            Ok(bytes) => {
                let bytes = u32::try_from(bytes).expect("no more than was asked for");
                self.sent += bytes;
                self.unread.push_back(self.sent);
                Some(bytes)
            }
        }
    }

    fn hung_up(&self) -> bool {
        let mut fds = [PollFd::new(&self.stream, PollFlags::empty())];
        poll(&mut fds, Some(&Timespec::default())).is_ok() && fds[0].revents().contains(PollFlags::HUP)
    }
}
