//! An agent's bytes, as the engine takes them. What it accepts, it must be able to pass on unchanged.
#![no_main]

use dsec_proto::Fault;
use dsec_proto::frame::{self, Decoder};
use dsec_proto::guest::{Adopt, Body, Frame, Refusals};
use dsec_proto::limits::MAX_FRAME_BYTES;
use dsec_proto::message::{Chunk, Credit, Exec, Exit, Pair, Refusal, Session, Started, Welcome};
use dsec_proto::mux::{Event, Mux};
use dsec_proto::tally::Tally;

const OPEN_CALLS: u64 = 3;

libfuzzer_sys::fuzz_target!(init: dsec_fuzz::sow(seeds()), |input: &[u8]| {
    let Some((piece_bytes, stream)) = input.split_first() else { return };
    let mut engine = Mux::caller(None).unwrap();
    for _ in 0..OPEN_CALLS {
        engine.open(Adopt {}.into()).unwrap();
    }
    for piece in stream.chunks(usize::from(*piece_bytes) + 1) {
        engine.feed(piece);
        loop {
            match engine.next_event() {
                Ok(Some(Event::Message { call, body, cost })) => {
                    engine.consumed(call, cost);
                    take(body);
                }
                Ok(Some(Event::Ended { body, .. })) => take(body),
                Ok(Some(Event::Opened { .. })) => panic!("an agent made a call"),
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(_) => return,
            }
        }
    }
});

fn take(body: Body) {
    match &body {
        Body::Exec(exec) => drop((exec.timeout(), exec.output_cap_bytes())),
        Body::Exit(exit) => drop(exit.status.label()),
        Body::Refusals(taken) => {
            let mut tally = Tally::default();
            taken
                .refusals
                .iter()
                .for_each(|each| tally.add(each.kind, &each.target, each.count, each.unix_s));
            assert!(
                tally.take().iter().all(|each| each.target.bytes().all(|byte| matches!(byte, b' '..=b'~')))
            );
        }
        other => drop(other.unexpected()),
    }
    // Only what the public API has too is passed on.
    let Ok(body) = dsec_proto::Body::try_from(body).and_then(Body::try_from) else { return };
    // By their bytes, since NaN equals nothing.
    let relayed = encode([(1, false, body)]);
    let mut client = Decoder::default();
    client.feed(&relayed);
    let (frame, _) = client.next::<Body>(MAX_FRAME_BYTES).unwrap().unwrap();
    assert_eq!(encode([(frame.call, frame.last, frame.body)]), relayed);
}

fn encode(frames: impl IntoIterator<Item = (u64, bool, Body)>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (call, last, body) in frames {
        frame::encode(&Frame::new(call, last, body), &mut bytes).unwrap();
    }
    bytes
}

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let refusals = vec![Refusal { target: "bpf".into(), count: 2, unix_s: 1e9, ..Refusal::default() }];
    let exec = Exec {
        argv: Some(vec!["echo".into(), "hello".into()]),
        env: vec![Pair::new("A", "b")],
        timeout_s: Some(1.5),
        max_output_bytes: Some(1024),
        step: Some(7),
        ..Exec::default()
    };
    let answers: [Body; 8] = [
        Chunk { data: b"hello\n".to_vec(), ..Chunk::default() }.into(),
        Exit { exit_code: 3, duration_s: 0.5, refusals: Some(refusals.clone()), ..Exit::default() }.into(),
        Refusals { refusals }.into(),
        exec.into(),
        Fault::invalid("no").into(),
        Credit { bytes: 4096 }.into(),
        Started { job: 1, pid: 2 }.into(),
        Session { number: 1 }.into(),
    ];
    answers.into_iter().map(|body| {
        let welcome = Welcome { version: 1 }.into();
        [vec![u8::MAX], encode([(0, false, welcome), (1, false, body.clone()), (2, true, body)])].concat()
    })
}
