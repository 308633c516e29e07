//! Calls as futures, polled by hand.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use dsec_proto::limits::{CHUNK_BYTES, WINDOW_BYTES};
use dsec_proto::link::Received;
use dsec_proto::message::{Chunk, Done, EndOfInput, Stream};
use dsec_proto::mux::Mux;
use dsec_proto::{Call, Code, Fault, Link, Result};
use futures_lite::future;

use crate::support::{chunk, request};

const WINDOW: usize = WINDOW_BYTES as usize;

fn poll_now<T>(future: impl Future<Output = T>) -> Option<T> {
    future::block_on(future::poll_once(future))
}

struct Connection {
    caller: Link,
    callee: Link,
}

impl Connection {
    fn new() -> Self {
        Self { caller: Link::new(Mux::caller(None).unwrap()), callee: Link::new(Mux::callee(None)) }
    }

    /// A new call, as each end holds it.
    fn call(&self) -> (Call, Call) {
        let made = poll_now(self.caller.call(request())).unwrap().unwrap();
        let bytes = poll_now(self.caller.outgoing()).unwrap().unwrap();
        (made, self.callee.receive(&bytes).unwrap().remove(0).0)
    }

    /// Carries bytes both ways for as long as it is polled.
    async fn carry(&self) -> Result<()> {
        async fn one_way(from: &Link, to: &Link) -> Result<()> {
            loop {
                to.receive(&from.outgoing().await?)?;
            }
        }
        future::or(one_way(&self.caller, &self.callee), one_way(&self.callee, &self.caller)).await
    }
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Runs `work` over both hops. `None` means that it is stuck, which a lost wake-up would also show.
fn run<T>(near: &Connection, far: &Connection, work: impl Future<Output = T>) -> Option<T> {
    let carrying = async { panic!("a link closed: {:?}", future::or(near.carry(), far.carry()).await) };
    let mut all = pin!(future::or(work, carrying));
    let woken = Arc::new(Woken(AtomicBool::new(true)));
    let waker = Waker::from(woken.clone());
    while woken.0.swap(false, Ordering::Relaxed) {
        if let Poll::Ready(value) = all.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(value);
        }
    }
    None
}

/// A shard's part: joins two calls, and drops both when it is over.
async fn relay(incoming: Call, onward: Call) {
    let outcome = incoming.relay(&onward).await;
    incoming.finish(outcome);
}

/// A client's call through a relay, and the call that the far end sees.
fn through_relay<T>(work: impl AsyncFnOnce(Call, Call) -> T) -> Option<T> {
    let (near, far) = (Connection::new(), Connection::new());
    let ((client, incoming), (onward, agent)) = (near.call(), far.call());
    let relaying = async {
        relay(incoming, onward).await;
        future::pending().await
    };
    run(&near, &far, future::or(work(client, agent), relaying))
}

async fn read_all(call: &Call) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let Some(chunk) = call.next_item::<Chunk>().await.unwrap() {
        bytes.extend(chunk.data);
    }
    bytes
}

#[test]
fn a_relay_carries_many_windows_both_ways_at_once() {
    let input: Vec<u8> = (0..=250).cycle().take(8 * WINDOW).collect();
    let echoed = through_relay(async |client, agent| {
        let write = async {
            client.send_bytes(Stream::Data, &input).await.unwrap();
            client.send(EndOfInput {}).await.unwrap();
        };
        let echo = async {
            while let Some(chunk) = agent.next_item::<Chunk>().await.unwrap() {
                agent.send(chunk).await.unwrap();
            }
            agent.finish(Ok(Done {}));
        };
        future::zip(read_all(&client), future::zip(write, echo)).await.0
    });
    assert!(echoed == Some(input));
}

#[test]
fn a_reader_that_stalls_holds_up_the_sender_beyond_a_relay() {
    let mut sent = 0;
    let finished = through_relay(async |_client, agent| {
        while sent < 8 * WINDOW {
            agent.send(chunk(vec![0; CHUNK_BYTES])).await.unwrap();
            sent += CHUNK_BYTES;
        }
    });
    assert_eq!(finished, None);
    assert!((WINDOW..=2 * WINDOW + 2 * CHUNK_BYTES).contains(&sent), "{sent}");
}

#[test]
fn dropping_a_call_cancels_it_beyond_a_relay() {
    let code = through_relay(async |client, agent| {
        drop(client);
        agent.failed().await.code
    });
    assert_eq!(code, Some(Code::Cancelled));
}

#[test]
fn a_cancellation_overtakes_input_that_is_not_read() {
    let code = through_relay(async |client, agent| {
        client.send_bytes(Stream::Data, &vec![0; WINDOW + 4 * CHUNK_BYTES]).await.unwrap();
        drop(client);
        agent.failed().await.code
    });
    assert_eq!(code, Some(Code::Cancelled));
}

#[test]
fn a_fault_comes_back_through_a_relay() {
    let fault = Fault::new(Code::UnknownUser, "no such user");
    let heard = through_relay(async |client, agent| {
        agent.finish(Err::<Done, _>(fault.clone()));
        client.receive().await
    });
    assert_eq!(heard, Some(Err(fault)));
}

#[test]
fn a_confirmation_goes_on_through_a_relay() {
    let heard = through_relay(async |client, agent| {
        client.finish(Ok(Done {}));
        agent.receive().await
    });
    assert_eq!(heard, Some(Ok(Received::Last(Done {}.into()))));
}

#[test]
fn input_that_the_callee_never_reads_is_not_an_error() {
    let outcome = through_relay(async |client, agent| {
        agent.finish(Ok(Done {}));
        client.send_bytes(Stream::Data, &vec![0; 8 * WINDOW]).await?;
        client.expect::<Done>().await
    });
    assert_eq!(outcome, Some(Ok(Done {})));
}

#[test]
fn closing_a_link_fails_its_calls_and_later_ones_with_the_first_reason() {
    let connection = Connection::new();
    let (call, _answering) = connection.call();
    let reason = Fault::new(Code::Unavailable, "the first reason");
    connection.caller.close(reason.clone());
    connection.caller.close(Fault::internal("the second"));
    assert_eq!(poll_now(call.receive()), Some(Err(reason.clone())));
    assert_eq!(poll_now(connection.caller.call(request())).unwrap().unwrap_err(), reason);
}

#[test]
fn what_a_detached_link_holds_back_does_not_wake_its_transport() {
    let Connection { caller, callee } = Connection::new();
    caller.detach();
    callee.receive(&poll_now(caller.outgoing()).unwrap().unwrap()).unwrap();
    let woken = Arc::new(Woken(false.into()));
    let waker = Waker::from(woken.clone());
    let mut outgoing = pin!(caller.outgoing());
    let mut poll = || outgoing.as_mut().poll(&mut Context::from_waker(&waker));
    assert!(poll().is_pending());

    let _held_back = poll_now(caller.call(request())).unwrap().unwrap();
    assert!(!woken.0.load(Ordering::Relaxed));
    assert!(poll().is_pending());

    caller.reattach();
    assert!(woken.0.load(Ordering::Relaxed));
    let Poll::Ready(Ok(bytes)) = poll() else { panic!("the call was not sent") };
    assert_eq!(callee.receive(&bytes).unwrap().len(), 1);
}
