//! Calls and their windows, between two muxes.

use std::collections::VecDeque;

use dsec_proto::limits::{CHUNK_BYTES, MAX_CALLS, MAX_FRAME_BYTES, WINDOW_BYTES};
use dsec_proto::message::{Credit, Done};
use dsec_proto::mux::{CallId, Event, Mux};
use dsec_proto::{Body, Code, Fault};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::{chunk, connected, deliver, encoded, events, request, seeded};

const CALLS: usize = 3;

#[derive(Clone, Debug)]
enum Step {
    Send { lane: usize, bytes: usize },
    Transmit { bytes: usize },
    Consume { lane: usize },
}

fn steps() -> impl Strategy<Value = Vec<(bool, Step)>> {
    let sizes = || prop_oneof![1..64usize, 1..400_000usize];
    let step = prop_oneof![
        3 => (0..CALLS, sizes()).prop_map(|(lane, bytes)| Step::Send { lane, bytes }),
        2 => sizes().prop_map(|bytes| Step::Transmit { bytes }),
        1 => (0..CALLS).prop_map(|lane| Step::Consume { lane }),
    ];
    vec((any::<bool>(), step), 0..200)
}

/// One direction of one call.
#[derive(Default)]
struct Lane {
    sent: u32,
    /// Sent and not yet consumed, with the length of each frame.
    outstanding: VecDeque<(Body, usize)>,
    arrived: VecDeque<(Body, u32)>,
    /// The sender found the window shut, and has not been told that it is open.
    waiting: bool,
}

struct End {
    mux: Mux,
    wire: Vec<u8>,
    lanes: [Lane; CALLS],
}

fn call_of(lane: usize) -> CallId {
    lane as CallId + 1
}

fn lane_of(call: CallId) -> usize {
    usize::try_from(call - 1).unwrap()
}

impl End {
    fn new(mux: Mux) -> Self {
        Self { mux, wire: Vec::new(), lanes: Default::default() }
    }

    fn take(&mut self, step: &Step, peer: &mut End) {
        match *step {
            Step::Send { lane, bytes } => self.send(lane, bytes),
            Step::Transmit { bytes } => self.transmit(bytes, peer),
            Step::Consume { lane } => self.have_consumed(lane, peer),
        }
    }

    fn send(&mut self, index: usize, bytes: usize) {
        let lane = &mut self.lanes[index];
        if !self.mux.can_send(call_of(index)) {
            lane.waiting = true;
            return;
        }
        assert!(!lane.waiting, "the window opened and nobody was told");
        let ahead: usize = lane.outstanding.iter().map(|(_, length)| length).sum();
        assert!(ahead < WINDOW_BYTES as usize, "room to send with {ahead} bytes unconsumed");

        lane.sent += 1;
        let body = chunk([&lane.sent.to_le_bytes()[..], &vec![0; bytes]].concat());
        let before = self.mux.outgoing_bytes();
        self.mux.send(call_of(index), body.clone()).unwrap();
        lane.outstanding.push_back((body, self.mux.outgoing_bytes() - before - size_of::<u32>()));
    }

    fn transmit(&mut self, bytes: usize, peer: &mut End) {
        self.wire.append(&mut self.mux.take_outgoing());
        let rest = self.wire.split_off(bytes.min(self.wire.len()));
        for event in events(&mut peer.mux, &std::mem::replace(&mut self.wire, rest)).unwrap() {
            match event {
                Event::Message { call, body, cost } => {
                    self.lanes[lane_of(call)].arrived.push_back((body, cost))
                }
                Event::Writable { call } => peer.lanes[lane_of(call)].waiting = false,
                other => panic!("unexpected {other:?}"),
            }
        }
    }

    fn have_consumed(&mut self, index: usize, peer: &mut End) {
        let lane = &mut self.lanes[index];
        if let Some((body, cost)) = lane.arrived.pop_front() {
            assert!(lane.outstanding.pop_front() == Some((body, cost as usize)), "out of order");
            peer.mux.consumed(call_of(index), cost);
        }
    }

    fn settle(&mut self, peer: &mut End) {
        self.transmit(usize::MAX, peer);
        for lane in 0..CALLS {
            while !self.lanes[lane].arrived.is_empty() {
                self.have_consumed(lane, peer);
            }
        }
        peer.transmit(usize::MAX, self);
    }
}

fn with_calls(count: usize) -> (Mux, Mux) {
    let (mut caller, mut callee) = connected();
    for _ in 0..count {
        caller.open(request()).unwrap();
    }
    assert_eq!(deliver(&mut caller, &mut callee).unwrap().len(), count);
    (caller, callee)
}

fn fill_window(mux: &mut Mux, call: CallId) {
    while mux.can_send(call) {
        mux.send(call, chunk(vec![0; CHUNK_BYTES])).unwrap();
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn any_interleaving_delivers_in_order_and_within_the_window(steps in steps()) {
        let (caller, callee) = with_calls(CALLS);
        let (mut caller, mut callee) = (End::new(caller), End::new(callee));
        for (by_caller, step) in &steps {
            if *by_caller { caller.take(step, &mut callee) } else { callee.take(step, &mut caller) }
        }
        caller.settle(&mut callee);
        callee.settle(&mut caller);
        for end in [caller, callee] {
            for (index, lane) in end.lanes.iter().enumerate() {
                prop_assert!(lane.outstanding.is_empty(), "a message was lost");
                prop_assert!(end.mux.can_send(call_of(index)) && !lane.waiting, "a window stayed shut");
            }
        }
    }
}

#[test]
fn a_stalled_call_does_not_block_another() {
    let (mut caller, mut callee) = with_calls(2);
    fill_window(&mut callee, 1);
    deliver(&mut callee, &mut caller).unwrap();
    for _ in 0..5 {
        assert!(callee.can_send(2) && !callee.can_send(1));
        fill_window(&mut callee, 2);
        for event in deliver(&mut callee, &mut caller).unwrap() {
            let Event::Message { call: 2, cost, .. } = event else { panic!("not of the second call") };
            caller.consumed(2, cost);
        }
        assert_eq!(deliver(&mut caller, &mut callee), Ok(vec![Event::Writable { call: 2 }]));
    }
}

#[test]
fn a_peer_that_overruns_its_window_ends_the_connection() {
    let (mut caller, mut callee) = with_calls(1);
    fill_window(&mut caller, 1);
    deliver(&mut caller, &mut callee).unwrap();
    let fault = events(&mut callee, &encoded(1, false, chunk(vec![0]))).unwrap_err();
    assert!(fault.code == Code::Protocol && fault.message.contains("overran"));
    assert_eq!(deliver(&mut callee, &mut caller), Err(fault));
}

#[test]
fn unearned_credit_does_not_widen_the_window() {
    let (_, mut callee) = with_calls(1);
    events(&mut callee, &encoded(1, false, Credit { bytes: u32::MAX })).unwrap();
    callee.send(1, chunk(vec![0; WINDOW_BYTES as usize])).unwrap();
    assert!(!callee.can_send(1));
}

#[test]
fn a_call_ends_through_a_shut_window_and_what_crossed_is_dropped() {
    let (mut caller, mut callee) = with_calls(1);
    fill_window(&mut caller, 1);
    callee.send(1, chunk(vec![1])).unwrap();
    let cancelled = Body::from(Fault::new(Code::Cancelled, "no longer wanted"));
    caller.finish(1, cancelled.clone());
    assert_eq!(deliver(&mut callee, &mut caller), Ok(Vec::new()));
    assert_eq!(
        deliver(&mut caller, &mut callee).unwrap().pop(),
        Some(Event::Ended { call: 1, body: cancelled })
    );
}

#[test]
fn a_last_message_that_is_too_long_still_ends_its_call() {
    let (mut caller, mut callee) = with_calls(1);
    callee.finish(1, chunk(vec![0; MAX_FRAME_BYTES]));
    let heard = deliver(&mut callee, &mut caller).unwrap();
    assert!(matches!(heard[..], [Event::Ended { call: 1, body: Body::Fault(_) }]));
}

#[test]
fn a_callee_cannot_open_a_call() {
    assert_eq!(events(&mut connected().0, &encoded(1, false, request())).unwrap_err().code, Code::Protocol);
}

#[test]
fn both_ends_bound_the_open_calls() {
    let (mut caller, mut callee) = with_calls(MAX_CALLS);
    assert_eq!(caller.open(request()).unwrap_err().code, Code::Overloaded);
    assert_eq!(events(&mut callee, &encoded(call_of(MAX_CALLS), false, request())), Ok(Vec::new()));
    assert!(callee.outgoing_bytes() > 0, "the refusal was not sent");
    caller.finish(1, Done {}.into());
    assert!(caller.open(request()).is_ok());
}
