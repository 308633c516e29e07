//! Turns each connection to a Unix socket into one to a port of the guest (virtio 1.2, section 5.10).
//!
//! The guest can open none of its own. A connection that comes before the guest listens waits for it.

mod connection;
pub(super) mod packet;

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

use super::buffers::TOO_SHORT;
use super::{Device, Fault, Layout, Queue, Turn, Watch};
use connection::Connection;
use packet::{GUEST_CID, HEADER_BYTES, HOST_CID, Header, RESET, STREAM};

/// Linux keeps a page in each place of the receive queue.
const QUEUE_SIZE: u16 = 128;
/// More wait in the listener's backlog.
const MAX_CONNECTIONS: usize = 64;
/// Past this, a stray packet gets no answer.
const MAX_REFUSALS: usize = 128;
const RETRY_AFTER: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
const FIRST_PORT: u32 = 1024;
const TRANSPORT_RESET: u32 = 0;

#[derive(Debug)]
pub struct Vsock {
    listener: UnixListener,
    guest_port: u32,
    /// The next to send is first.
    connections: VecDeque<Connection>,
    refusals: VecDeque<Header>,
    retry_timer: OwnedFd,
    retrying: bool,
    watched: bool,
    saved: Saved,
}

#[derive(Debug, Serialize, Deserialize)]
struct Saved {
    /// Goes on counting after a restore, when the guest may still hold sockets with the old ports.
    last_port: u32,
    reset: Reset,
}

/// After a restore, the guest must drop the connections that it had. Linux handles that event apart from
/// packets, and would drop a new connection too, so none is made until the event's buffer has come back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Reset {
    Due,
    Sent { buffers_left: usize },
    Done,
}

impl Vsock {
    pub fn new(listener: UnixListener, guest_port: u32) -> Result<Self, Fault> {
        listener.set_nonblocking(true).map_err(Fault::during("prepare the agent's socket"))?;
        let retry_timer =
            timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)
                .map_err(Fault::during("make a timer"))?;
        Ok(Self {
            listener,
            guest_port,
            connections: VecDeque::new(),
            refusals: VecDeque::new(),
            retry_timer,
            retrying: false,
            watched: false,
            saved: Saved { last_port: FIRST_PORT, reset: Reset::Done },
        })
    }

    fn announce_reset(&mut self, events: &mut Queue) -> Result<(), Fault> {
        match self.saved.reset {
            Reset::Due => {
                if let Some(mut chain) = events.pop()? {
                    chain.writable.write(&TRANSPORT_RESET.to_le_bytes())?;
                    events.complete(chain.head, size_of::<u32>())?;
                    self.saved.reset = Reset::Sent { buffers_left: events.waiting() };
                }
            }
            Reset::Sent { buffers_left } if events.waiting() > buffers_left => self.saved.reset = Reset::Done,
            Reset::Sent { .. } | Reset::Done => {}
        }
        Ok(())
    }

    fn accept(&mut self, watch: &Watch) -> Result<(), Fault> {
        while self.saved.reset == Reset::Done && self.connections.len() < MAX_CONNECTIONS {
            let stream = match accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Err(Errno::AGAIN) => break,
                other => other.map_err(Fault::during("accept a connection to the agent"))?,
            };
            watch.input_and_room(&stream)?;
            // The highest port means "any".
            let next = self.saved.last_port.checked_add(1).filter(|&port| port < u32::MAX);
            self.saved.last_port = next.unwrap_or(FIRST_PORT);
            self.connections.push_back(Connection::new(stream.into(), self.saved.last_port));
        }
        Ok(())
    }

    fn take_packets(&mut self, queue: &mut Queue) -> Result<(), Fault> {
        while let Some(mut chain) = queue.pop()? {
            let header = Header::parse(&chain.readable.read_array()?);
            let ours = (header.source_cid, header.source_port, header.destination_cid, header.kind)
                == (GUEST_CID, self.guest_port, HOST_CID, STREAM);
            match self.connections.iter_mut().find(|known| ours && known.host_port == header.destination_port)
            {
                Some(connection) => connection.take(&header, &mut chain.readable)?,
                None if header.operation == RESET || self.refusals.len() == MAX_REFUSALS => {}
                None => self.refusals.push_back(header.refusal()),
            }
            queue.complete(chain.head, 0)?;
        }
        Ok(())
    }

    /// Fills the guest's buffers, from each connection in turn.
    fn give_packets(&mut self, queue: &mut Queue) -> Result<(), Fault> {
        let mut silent = 0;
        while (silent < self.connections.len() || !self.refusals.is_empty())
            && let Some(mut chain) = queue.pop()?
        {
            let mut front = chain.writable.split_off_front(HEADER_BYTES)?;
            if chain.writable.is_empty() {
                return Err(TOO_SHORT);
            }
            let header = self.refusals.pop_front().or_else(|| {
                self.connections.rotate_left(1);
                self.connections.back_mut()?.give(self.guest_port, &chain.writable)
            });
            if let Some(header) = header {
                front.write(&header.encode())?;
                queue.complete(chain.head, HEADER_BYTES + header.bytes as usize)?;
                silent = 0;
            } else {
                queue.unpop();
                silent += 1;
            }
        }
        Ok(())
    }

    fn retry_refused(&mut self) -> Result<(), Fault> {
        if self.retrying && rustix::io::read(&self.retry_timer, &mut [0; 8]).is_ok() {
            self.retrying = false;
            self.connections.iter_mut().for_each(Connection::retry);
        }
        if !self.retrying && self.connections.iter().any(Connection::is_refused) {
            let once = Itimerspec { it_interval: Timespec::default(), it_value: RETRY_AFTER };
            timerfd_settime(&self.retry_timer, TimerfdTimerFlags::empty(), &once)
                .map_err(Fault::during("set a timer"))?;
            self.retrying = true;
        }
        Ok(())
    }
}

impl Device for Vsock {
    fn layout(&self) -> Layout {
        let (queue_sizes, config) = (vec![QUEUE_SIZE, QUEUE_SIZE, 8], GUEST_CID.to_le_bytes().into());
        Layout { id: VIRTIO_ID_VSOCK, features: 0, queue_sizes, config }
    }

    fn serve(&mut self, Turn { queues, watch, .. }: Turn<'_>) -> Result<(), Fault> {
        let [receive, transmit, events] = queues else { unreachable!("the layout has three queues") };
        if !std::mem::replace(&mut self.watched, true) {
            watch.input(&self.listener)?;
            watch.input(&self.retry_timer)?;
        }
        self.announce_reset(events)?;
        self.take_packets(transmit)?;
        self.retry_refused()?;
        self.connections.iter_mut().for_each(Connection::flush);
        // A connection that ends makes room for one from the backlog, of which there will be no new event.
        loop {
            self.accept(watch)?;
            self.give_packets(receive)?;
            let count = self.connections.len();
            self.connections.retain(|connection| !connection.is_finished());
            if count < MAX_CONNECTIONS || count == self.connections.len() {
                return Ok(());
            }
        }
    }

    fn reset(&mut self) {
        self.connections.clear();
        self.refusals.clear();
        self.saved.reset = Reset::Done;
    }

    fn save(&self) -> serde_json::Value {
        serde_json::json!(self.saved)
    }

    fn restore(&mut self, saved: &serde_json::Value) -> serde_json::Result<()> {
        self.saved = Saved::deserialize(saved)?;
        if self.saved.reset == Reset::Done {
            self.saved.reset = Reset::Due;
        }
        Ok(())
    }
}
