use dsec_proto::frame::{self, Decoder};
use dsec_proto::limits::MAX_FRAME_BYTES;
use dsec_proto::message::{Create, Done, Exec, NetworkRule, Pair};
use dsec_proto::{Body, Code, Fault};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::support::{Frame, chunk, connected, decode, encoded, events, seeded};

fn pairs() -> impl Strategy<Value = Vec<Pair>> {
    vec((".{0,8}", ".{0,8}").prop_map(|(name, value)| Pair { name, value }), 0..4)
}

fn bodies() -> impl Strategy<Value = Body> {
    prop_oneof![
        Just(Done {}.into()),
        vec(any::<u8>(), 0..300).prop_map(chunk),
        (any::<u16>(), ".*", any::<bool>(), any::<i32>()).prop_map(|(code, message, retryable, errno)| {
            Fault { retryable, errno, ..Fault::new(Code(code), message) }.into()
        }),
        (".*", any::<Option<i64>>(), pairs(), pairs()).prop_map(|(image, pids_limit, env, labels)| {
            Create { image, pids_limit, env, labels, ..Create::default() }.into()
        }),
        (option::of(vec(".{0,8}", 0..4)), option::of(".*"), option::of(0.0..1e9), pairs()).prop_map(
            |(argv, script, timeout_s, env)| Exec { argv, script, timeout_s, env, ..Exec::default() }.into()
        ),
    ]
}

fn frames() -> impl Strategy<Value = Vec<Frame>> {
    vec((0..4u64, any::<bool>(), bodies()).prop_map(|(call, last, body)| Frame::new(call, last, body)), 1..6)
}

fn stream(frames: &[Frame]) -> Vec<u8> {
    frames.iter().flat_map(|frame| encoded(frame.call, frame.last, frame.body.clone())).collect()
}

/// Bytes from a stranger must give events or an error, and a callee must say why it hangs up.
fn survives(bytes: &[u8]) {
    if let Err(fault) = decode([bytes]) {
        assert_eq!(fault.code, Code::Protocol);
    }
    let (mut caller, mut callee) = connected();
    let _ = events(&mut caller, bytes);
    if let Err(fault) = events(&mut callee, bytes) {
        let said = decode([&callee.take_outgoing()[..]]).unwrap();
        assert_eq!(said.last(), Some(&Frame::new(0, true, fault)));
    }
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn frames_survive_any_split(frames in frames(), cuts in vec(any::<Index>(), 0..12)) {
        let bytes = stream(&frames);
        let mut cuts: Vec<_> = cuts.iter().map(|cut| cut.index(bytes.len())).collect();
        cuts.extend([0, bytes.len()]);
        cuts.sort_unstable();
        prop_assert_eq!(decode(cuts.windows(2).map(|ends| &bytes[ends[0]..ends[1]])), Ok(frames.clone()));
        prop_assert_eq!(decode(bytes.chunks(1)), Ok(frames));
    }

    #[test]
    fn arbitrary_bytes_never_panic(bytes in vec(prop_oneof![Just(0), 0..32u8, any::<u8>()], 0..200)) {
        survives(&bytes);
        survives(&[&u32::try_from(bytes.len()).unwrap().to_le_bytes()[..], &bytes].concat());
    }

    #[test]
    fn mutated_frames_never_panic(frames in frames(), changes in vec(any::<(Index, u8)>(), 1..4)) {
        let mut bytes = stream(&frames);
        for (place, byte) in changes {
            *place.get_mut(&mut bytes) = byte;
        }
        survives(&bytes);
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_prefix(length in 1001..=u32::MAX) {
        let mut decoder = Decoder::default();
        decoder.feed(&length.to_le_bytes());
        prop_assert!(decoder.next::<Body>(1000).unwrap_err().message.contains("oversized"));
    }
}

#[test]
fn a_frame_of_exactly_the_limit_is_taken() {
    let bytes = encoded(1, false, chunk(vec![7; 100]));
    let mut decoder = Decoder::default();
    decoder.feed(&bytes);
    assert!(decoder.next::<Body>(bytes.len() - 5).is_err());
    assert!(decoder.next::<Body>(bytes.len() - 4).unwrap().is_some());
}

#[test]
fn a_message_that_is_too_long_leaves_the_stream_alone() {
    let mut out = vec![1, 2, 3];
    let frame = Frame::new(1, false, chunk(vec![0; MAX_FRAME_BYTES]));
    assert_eq!(frame::encode(&frame, &mut out).unwrap_err().code, Code::InvalidArgument);
    assert_eq!(out, [1, 2, 3]);
}

/// Many tiny tables have the highest ratio of apparent to real size that an honest frame can.
#[test]
fn a_frame_of_many_small_tables_is_not_taken_for_a_bomb() {
    let body = Body::from(Create {
        env: vec![Pair::new("", ""); 20_000],
        network_rules: vec![NetworkRule { target: String::new(), allow: true }; 20_000],
        ..Create::default()
    });
    assert_eq!(decode([&encoded(1, false, body.clone())[..]]).unwrap()[0].body, body);
}
