//! The streamed bodies that E2B's clients send. Where one is cut into pieces must make no difference.
#![no_main]

use dsec_frontends::decoders::{Envelopes, Multipart, Piece};

const MAX_MESSAGE_BYTES: usize = 64;

libfuzzer_sys::fuzz_target!(init: dsec_fuzz::sow(seeds()), |input: &[u8]| {
    let Some((&size, body)) = input.split_first() else { return };
    let [cut, whole] = [usize::from(size), body.len()].map(|size| body.chunks(size.max(1)));
    assert_eq!(messages(cut.clone()), messages(whole.clone()));
    assert_eq!(parts(cut), parts(whole));
});

fn messages<'a>(chunks: impl Iterator<Item = &'a [u8]>) -> Option<Vec<Vec<u8>>> {
    let (mut envelopes, mut messages) = (Envelopes::new(MAX_MESSAGE_BYTES), Vec::new());
    for chunk in chunks {
        envelopes.feed(chunk);
        while let Some(message) = envelopes.next_message().ok()? {
            assert!(message.len() <= MAX_MESSAGE_BYTES);
            messages.push(message.to_vec());
        }
    }
    envelopes.finish().ok().map(|()| messages)
}

fn parts<'a>(mut chunks: impl Iterator<Item = &'a [u8]>) -> Option<Vec<Piece>> {
    let (mut form, mut pieces) = (Multipart::new("multipart/form-data; boundary=b").unwrap(), Vec::new());
    loop {
        match (form.next_piece().ok()?, pieces.last_mut()) {
            (None, _) => form.feed(chunks.next()?),
            (Some(Piece::End), _) => return Some(pieces),
            (Some(Piece::Data(more)), Some(Piece::Data(data))) => data.extend(more),
            (Some(piece), _) => pieces.push(piece),
        }
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let part = b"--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a\\\\b\"\r\n\r\ntext\r\n";
    vec![b"\x03\0\0\0\0\x02{}\0\0\0\0\0".into(), [&[5][..], part, part, b"--b--\r\n"].concat()]
}
