//! Splits a client's connection into a lane for each shard that its calls concern.
//!
//! ```text
//!          ┌─ the connection's shard ─┐   requests
//! socket ──┼─▶ by each frame's call ──┼──────────────▶ a lane and its link, on the shard that answers the call
//!        ◀─┼── as they are ◀──────────┼─────────────── all lanes
//!          └──────────────────────────┘   answers
//! ```
//!
//! Every frame of a connection passes one shard, so that shard does the least it can. It reads a call's first frame
//! to choose a lane, and only copies the others. Tasks, windows and answers are the lane's work. A lane sees a subset of
//! the calls, still in rising order, and so is an ordinary callee.
//!
//! The connection's own shard has the home lane, which takes the greeting and any frame that breaks the protocol.

mod lane;
mod pipe;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use dsec_proto::frame::{self, Decoder, Frame};
use dsec_proto::limits::{CHUNK_BYTES, MAX_CALLS, MAX_FRAME_BYTES, MAX_HANDSHAKE_BYTES};
use dsec_proto::mux::CallId;
use dsec_proto::peek::{self, Header};
use dsec_proto::socket::{self, Socket};
use dsec_proto::{Body, Call, Code, Fault, Link};
use futures_lite::future;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use self::pipe::Pipe;
use crate::timer::Timer;

pub use self::lane::Lane;

/// A lane that has had no call for a whole period is closed, so an idle connection holds nothing on other shards.
const SWEEP_PERIOD: Duration = Duration::from_secs(10);

thread_local!(static SCRATCH: RefCell<Vec<u8>> = RefCell::new(Vec::with_capacity(2 * CHUNK_BYTES)));

/// What a connection needs of its shard.
pub trait Home {
    fn index(&self) -> u16;
    fn shards(&self) -> u16;
    fn timer(&self) -> &Timer;
    /// The shard for a call, which has not been checked in any way. The connection has `open_calls` others.
    fn choose(&self, opening: &Frame<Body>, open_calls: usize) -> u16;
    /// Has that shard [serve](Lane::serve) it.
    fn hand_over(&self, shard: u16, lane: Lane, hello: Arc<[u8]>);
}

/// As [`socket::drive`], where `link` and `on_call` get only the calls that stay on this shard.
pub async fn drive(
    home: &impl Home,
    link: &Link,
    socket: &impl Socket,
    on_call: impl FnMut(Call, Body),
) -> Fault {
    let lanes = Lanes { home, table: RefCell::default(), answers: Arc::default(), opened: Notify::new() };
    let requests = lanes.table.borrow_mut().lanes.entry(home.index()).or_default().requests.clone();
    let own = Lane::new(requests.clone(), lanes.answers.clone());
    let read = async {
        lanes.read(socket, link, &requests).await;
        // The home lane finds out why, after the frames that came before.
        requests.close();
        future::pending().await
    };
    // In the order that a call passes them, so that one poll takes it through all.
    let calls = future::or(read, future::or(socket::drive(link, &own, on_call), lanes.write(socket)));
    let reason = future::or(calls, lanes.sweep()).await;
    // A peer that broke the protocol hears why if its socket has room, and is not waited for.
    let _ = socket.try_write(&lanes.answers.take(usize::MAX));
    reason
}

struct Lanes<'a, H> {
    home: &'a H,
    table: RefCell<Table>,
    answers: Arc<Pipe>,
    opened: Notify,
}

#[derive(Default)]
struct Table {
    /// By shard.
    lanes: FxHashMap<u16, Entrance>,
    /// The shard of each open call.
    calls: HashMap<CallId, u16>,
    newest_call: CallId,
    hello: Option<Arc<[u8]>>,
    /// The shards whose entrances have frames.
    gathered_for: Vec<u16>,
    refusals: Vec<u8>,
}

#[derive(Default)]
struct Entrance {
    requests: Arc<Pipe>,
    /// The frames of one read go together, and wake the shard once.
    gathered: Vec<u8>,
    open_calls: usize,
    was_used: bool,
}

impl<H: Home> Lanes<'_, H> {
    /// Until the socket ends, or has brought something that the home lane will refuse.
    async fn read(&self, socket: &impl Socket, link: &Link, home_lane: &Pipe) {
        let mut partial = Vec::new();
        while socket.readable().await.is_ok() {
            let read = SCRATCH.with_borrow_mut(|buffer| {
                buffer.clear();
                socket.try_read(buffer).inspect(|_| partial.extend_from_slice(buffer))
            });
            if !read.map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |length| length > 0) {
                return;
            }
            let mut rest = &partial[..];
            if self.table.borrow().hello.is_none() {
                // No other shard hears of a stranger.
                let Some(hello) = next_frame(&mut rest, MAX_HANDSHAKE_BYTES) else { continue };
                home_lane.push(hello.unwrap_or_else(|bytes| bytes));
                let (Ok(hello), Ok(_)) = (hello, link.established().await) else { return };
                self.table.borrow_mut().hello = Some(hello.into());
            }
            let is_sound = self.sort(&mut rest);
            match rest.len() {
                0 => partial = Vec::new(),
                left => _ = partial.drain(..partial.len() - left),
            }
            for full in self.deliver() {
                full.until_drained().await;
            }
            if !is_sound {
                return;
            }
        }
    }

    /// Gathers each whole frame for its lane. Gives `false` after one that breaks the protocol.
    fn sort(&self, bytes: &mut &[u8]) -> bool {
        let table = &mut *self.table.borrow_mut();
        while let Some(frame) = next_frame(bytes, MAX_FRAME_BYTES) {
            if let Err(broken) = frame.and_then(|frame| self.sort_one(table, frame).ok_or(frame)) {
                table.gather(self.home.index(), broken);
                return false;
            }
        }
        true
    }

    fn sort_one(&self, table: &mut Table, frame: &[u8]) -> Option<()> {
        let Header { call, last } = peek::header(frame).filter(|header| header.call > 0)?;
        if call <= table.newest_call {
            // Otherwise it was on its way to a call that has ended.
            if let Some(&shard) = table.calls.get(&call) {
                table.gather(shard, frame);
            }
            if last {
                table.end(call);
            }
            return Some(());
        }
        let shard = match peek::commands_sandbox(frame) {
            _ if last => return None,
            Some(id) => id.shard(self.home.shards()),
            None => self.home.choose(&decode(frame)?, table.calls.len()),
        };
        table.newest_call = call;
        if table.calls.len() >= MAX_CALLS {
            let message = format!("{MAX_CALLS} calls are open on this connection already");
            let refusal = Frame::<Body>::new(call, true, Fault::new(Code::Overloaded, message));
            return frame::encode(&refusal, &mut table.refusals).ok().map(drop);
        }
        let hello = table.hello.as_ref()?;
        let entrance = table.lanes.entry(shard).or_insert_with(|| {
            let entrance = Entrance::default();
            self.home.hand_over(
                shard,
                Lane::new(entrance.requests.clone(), self.answers.clone()),
                hello.clone(),
            );
            self.opened.notify_one();
            entrance
        });
        entrance.open_calls += 1;
        table.calls.insert(call, shard);
        table.gather(shard, frame);
        Some(())
    }

    /// Gives the pipes that are full now.
    fn deliver(&self) -> Vec<Arc<Pipe>> {
        let Table { lanes, gathered_for, refusals, .. } = &mut *self.table.borrow_mut();
        let mut full = Vec::new();
        let mut push =
            |pipe: &Arc<Pipe>, bytes: Vec<u8>| full.extend(pipe.push(&bytes).then(|| pipe.clone()));
        for shard in gathered_for.drain(..) {
            let Entrance { requests, gathered, .. } = lanes.get_mut(&shard).expect("it was there to gather");
            push(requests, std::mem::take(gathered));
        }
        push(&self.answers, std::mem::take(refusals));
        full
    }

    /// Until a lane refuses the connection.
    async fn write(&self, socket: &impl Socket) -> Fault {
        loop {
            self.answers.until_readable().await;
            let bytes = self.answers.take(usize::MAX);
            let mut rest = &bytes[..];
            while let Some(Ok(frame)) = next_frame(&mut rest, usize::MAX) {
                match peek::header(frame) {
                    Some(Header { call: 0, last: true }) => {
                        let _ = socket.try_write(&bytes[..bytes.len() - rest.len()]);
                        let reason = decode(frame).and_then(|refusal| refusal.body.try_into().ok());
                        return reason.expect("a link's last words are a fault");
                    }
                    Some(Header { call, last: true }) => self.table.borrow_mut().end(call),
                    _ => {}
                }
            }
            // A failed write is left for the reader to report, after the peer's last words.
            let _ = socket::write_all(socket, &bytes).await;
            if self.answers.is_readable() {
                future::yield_now().await;
            }
        }
    }

    async fn sweep(&self) -> Fault {
        loop {
            self.opened.notified().await;
            while self.table.borrow().lanes.len() > 1 {
                self.home.timer().sleep(SWEEP_PERIOD).await;
                // A lane would keep what it cannot write, and its successor would gather as much again.
                if self.answers.is_full() {
                    continue;
                }
                self.table.borrow_mut().lanes.retain(|shard, entrance| {
                    std::mem::take(&mut entrance.was_used)
                        || entrance.open_calls > 0
                        || *shard == self.home.index()
                });
            }
        }
    }
}

impl Table {
    fn gather(&mut self, shard: u16, frame: &[u8]) {
        let entrance = self.lanes.get_mut(&shard).expect("a lane stays while it has calls");
        if entrance.gathered.is_empty() {
            self.gathered_for.push(shard);
        }
        entrance.gathered.extend_from_slice(frame);
        entrance.was_used = true;
    }

    fn end(&mut self, call: CallId) {
        if let Some(shard) = self.calls.remove(&call) {
            self.lanes.entry(shard).and_modify(|entrance| entrance.open_calls -= 1);
        }
    }
}

impl Drop for Entrance {
    fn drop(&mut self) {
        self.requests.close();
    }
}

impl<H> Drop for Lanes<'_, H> {
    fn drop(&mut self) {
        self.answers.close();
    }
}

/// Cuts off the next frame, once it has come whole. For one over the limit, the error is what has come so far.
fn next_frame<'a>(bytes: &mut &'a [u8], limit_bytes: usize) -> Option<Result<&'a [u8], &'a [u8]>> {
    match peek::lengths(bytes)? {
        (_, length) if length > limit_bytes => Some(Err(std::mem::take(bytes))),
        (whole, _) => bytes.split_off(..whole).map(Ok),
    }
}

fn decode(frame: &[u8]) -> Option<Frame<Body>> {
    let mut decoder = Decoder::default();
    decoder.feed(frame);
    Some(decoder.next(usize::MAX).ok()??.0)
}
