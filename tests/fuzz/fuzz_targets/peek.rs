//! A client's frame, as its connection's shard looks at it. That must agree with the shard that decodes it.
#![no_main]

use dsec_proto::frame::{self, Decoder, Frame};
use dsec_proto::message::{Credit, Exec};
use dsec_proto::peek::{self, Header};
use dsec_proto::{Body, SandboxId};

libfuzzer_sys::fuzz_target!(init: dsec_fuzz::sow(seeds()), |input: &[u8]| {
    let Some(whole) = peek::lengths(input).and_then(|(bytes, _)| input.get(..bytes)) else { return };
    let (header, sandbox, mut decoder) = (peek::header(whole), peek::commands_sandbox(whole), Decoder::default());
    decoder.feed(whole);
    if let Ok(Some((Frame { call, last, body, .. }, _))) = decoder.next::<Body>(usize::MAX) {
        assert_eq!(header, Some(Header { call, last }));
        assert_eq!(sandbox, body.as_exec().and_then(|exec| exec.sandbox.parse().ok()));
    }
});

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let exec = Exec { sandbox: SandboxId::new([1; 10], 2, 3).to_string(), ..Exec::default() };
    let frames = [Frame::<Body>::new(7, false, exec), Frame::new(0, true, Credit { bytes: 4096 })];
    frames.into_iter().map(|frame| {
        let mut bytes = Vec::new();
        frame::encode(&frame, &mut bytes).unwrap();
        bytes
    })
}
