use dsec_proto::frame::{self, Decoder};
use dsec_proto::limits::MAX_FRAME_BYTES;
use dsec_proto::message::{Chunk, Inspect, Stream};
use dsec_proto::mux::{Event, Mux};
use dsec_proto::{Body, Result};
use proptest::test_runner::{Config, RngSeed};

pub type Frame = frame::Frame<Body>;

/// The same cases in every run, so that a failure needs no file to repeat it.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn request() -> Body {
    Inspect { sandbox: "any".into() }.into()
}

pub fn chunk(data: Vec<u8>) -> Body {
    Chunk { stream: Stream::Data, data }.into()
}

pub fn encoded(call: u64, last: bool, body: impl Into<Body>) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame::encode(&Frame::new(call, last, body), &mut bytes).unwrap();
    bytes
}

pub fn decode<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<Frame>> {
    let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
    for piece in pieces {
        decoder.feed(piece);
        while let Some((frame, _)) = decoder.next(MAX_FRAME_BYTES)? {
            frames.push(frame);
        }
    }
    Ok(frames)
}

pub fn events(mux: &mut Mux, bytes: &[u8]) -> Result<Vec<Event>> {
    mux.feed(bytes);
    std::iter::from_fn(|| mux.next_event().transpose()).collect()
}

pub fn deliver(from: &mut Mux, to: &mut Mux) -> Result<Vec<Event>> {
    events(to, &from.take_outgoing())
}

/// A caller and a callee, after their handshake.
pub fn connected() -> (Mux, Mux) {
    let (mut caller, mut callee) = (Mux::caller(None).unwrap(), Mux::callee(None));
    deliver(&mut caller, &mut callee).unwrap();
    deliver(&mut callee, &mut caller).unwrap();
    (caller, callee)
}
