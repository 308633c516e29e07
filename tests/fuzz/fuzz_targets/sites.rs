//! What a sandbox sends over TCP, as the router reads it for the names of sites. The first byte says how it is split.
#![no_main]

use dsec_network::rules::Claim;
use dsec_network::wire::{Inspector, opens_quic};

libfuzzer_sys::fuzz_target!(init: dsec_fuzz::sow(seeds()), |input: &[u8]| {
    let [size, stream @ ..] = input else { return };
    let _ = opens_quic(stream);
    // Or a name could hide in the way that a stream is split.
    assert_eq!(claims(stream, usize::from(*size) + 1), claims(stream, input.len()));
});

fn claims(stream: &[u8], size: usize) -> Vec<Claim> {
    let (mut inspector, mut claims, mut passed) = (Inspector::default(), Vec::new(), Vec::new());
    for piece in stream.chunks(size) {
        let inspected = inspector.feed(piece);
        assert!(!(inspector.is_finished() && inspector.is_holding()));
        claims.extend(inspected.claims);
        passed.extend(inspected.bytes);
    }
    passed.extend(inspector.release());
    assert_eq!(passed, stream);
    claims.dedup();
    claims
}

fn seeds() -> Vec<Vec<u8>> {
    let name = b"\0\0\x02\x13\x01\x01\0\0\x0f\0\0\0\x0b\0\x09\0\0\x06a.test";
    let hello = [&b"\x16\x03\x01\0\x3e\x01\0\0\x3a"[..], &[3; 34], name].concat();
    let http2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\x02\x01\0\0\0\0\x01\x82\x86\
                  \0\0\x0f\x09\x04\0\0\0\x01\x84\x41\x8c\xf1\xe3\xc2\xe5\xf2\x3a\x6b\xa0\xab\x90\xf4\xff";
    let streams: [&[&[u8]]; 6] = [
        &[b"GET http://a.test/ HTTP/1.1\r\nHost: b.test:80\r\nContent-Length: 2\r\n\r\n{}GET /\r\n"],
        &[b"PUT / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n1;x\r\ny\r\n0\r\nA: b\r\n\r\n"],
        &[b"GET / HTTP/1.1\r\nHost: a.test\r\nUpgrade: h2c\r\n\r\n", http2],
        &[b"CONNECT b.test:443 HTTP/1.0\r\n\r\n", &hello],
        &[&hello, b"\x14\x03\x03\0\x01\x01", &hello],
        &[b"SSH-2.0-x\r\n"],
    ];
    streams.iter().map(|parts| [vec![2], parts.concat()].concat()).collect()
}
