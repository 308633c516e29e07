use proptest::prelude::*;

use super::http::HTTP2_PREFACE;
use super::*;

/// The claims of a stream that comes in pieces of `size`, as text.
fn claims_in_pieces(stream: &[u8], size: usize) -> Vec<String> {
    let (mut inspector, mut claims, mut passed) = (Inspector::default(), Vec::new(), Vec::new());
    for piece in stream.chunks(size) {
        let inspected = inspector.feed(piece);
        claims.extend(inspected.claims);
        passed.extend(inspected.bytes);
    }
    passed.extend(inspector.release());
    assert!(passed == stream);
    claims.dedup();
    let show = |claim| match claim {
        Claim::Site(name) => name,
        Claim::Proxied(name, port) => format!("via {name}:{port}"),
        Claim::Unreadable(why) => why.into(),
        Claim::OtherProtocol => "other".into(),
    };
    claims.into_iter().map(show).collect()
}

#[track_caller]
fn assert_claims(stream: impl AsRef<[u8]>, expected: &[&str]) {
    let stream = stream.as_ref();
    for size in [1, 2, 7, stream.len()] {
        assert_eq!(claims_in_pieces(stream, size), expected, "{} by {size}", stream.escape_ascii());
    }
}

fn get(host: &str) -> String {
    format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n")
}

fn vector(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_be_bytes()[8 - width..], bytes].concat()
}

fn server_name(name: &str) -> Vec<u8> {
    let entry = [&[0], &vector(2, name.as_bytes())[..]].concat();
    [&[0, 0], &vector(2, &vector(2, &entry))[..]].concat()
}

fn hello(extensions: &[Vec<u8>]) -> Vec<u8> {
    let body = [&[3; 34][..], &[0, 0, 2, 0x13, 1, 1, 0], &vector(2, &extensions.concat())].concat();
    [&[1], &vector(3, &body)[..]].concat()
}

fn record(kind: u8, bytes: &[u8]) -> Vec<u8> {
    [&[kind, 3, 3], &vector(2, bytes)[..]].concat()
}

/// In records of `size`.
fn tls(name: &str, size: usize) -> Vec<u8> {
    hello(&[server_name(name)]).chunks(size).flat_map(|part| record(22, part)).collect()
}

fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    [&payload.len().to_be_bytes()[5..], &[kind, flags, 0, 0, 0, 1], payload].concat()
}

/// A `GET`, whose authority enters the decoder's table.
fn block(authority: &str) -> Vec<u8> {
    [&[0x82, 0x41], &vector(1, authority.as_bytes())[..]].concat()
}

#[test]
fn every_request_of_a_connection_names_its_host() {
    assert_claims(get("A.test.:8080") + "\r\n" + &get("b.test"), &["a.test", "b.test"]);
    assert_claims("\r\nHEAD / HTTP/1.0\nhOsT:\ta.test \n\n", &["a.test"]);
    assert_claims("OPTIONS * HTTP/1.1\r\nHost: [2001:db8::1]:80\r\n\r\n", &["[2001:db8::1]"]);
    assert_claims(get("a.test:80@b.test"), &["a.test:80@b.test"]);
}

#[test]
fn a_body_is_not_taken_for_a_request_nor_a_request_for_a_body() {
    let (inner, post) = (get("inner.test"), "POST / HTTP/1.1\r\nHost: a.test\r\n");
    let (length, next) = (inner.len(), get("b.test"));
    assert_claims(format!("{post}Content-Length: {length}\r\n\r\n{inner}{next}"), &["a.test", "b.test"]);
    let chunks = format!("{length:x};x=y\r\n{inner}\r\n0\r\nDigest: 1\r\n\r\n");
    assert_claims(format!("{post}Transfer-Encoding: Chunked\r\n\r\n{chunks}{next}"), &["a.test", "b.test"]);
    let search = "GET / HTTP/1.1\r\nHost: a.test\r\nContent-Length:";
    assert_claims(format!("{search} 3\r\n\r\n\n{{}}{next}"), &["a.test", "b.test"]);
    assert_claims(format!("{search} {length}\r\n\r\n{inner}"), &["a.test", "an ambiguous HTTP body"]);
}

#[test]
fn a_body_whose_end_is_in_doubt_is_unreadable() {
    for rest in [
        "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        "Content-Length: +1\r\n\r\n",
        "Content-Length: 1, 1\r\n\r\n",
        "X: y\nContent-Length: 1\r\n\r\n",
        "Transfer-Encoding: identity\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1;\nx\r\n",
        "Transfer-Encoding: chunked\r\n\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1\r\nxx\r\n",
        "Transfer-Encoding: chunked\r\n\r\n0\r\nHost: b.test\r\n",
    ] {
        assert_claims(
            format!("POST / HTTP/1.1\r\nHost: a.test\r\n{rest}"),
            &["a.test", "an ambiguous HTTP body"],
        );
    }
}

#[test]
fn a_request_without_one_plain_host_is_unreadable() {
    assert_claims("GET / HTTP/1.0\r\n\r\n", &["HTTP without a Host"]);
    assert_claims(get("a.test\r\nHost: b.test"), &["a repeated HTTP header"]);
    for request in [
        &get("a.test\r\nHost : b.test")[..],
        &get("a.test\r\n b.test"),
        "GET /\r\n",
        "POST /\r\n",
        "get http://b.test/\r\n",
        "GET\thttp://b.test/\r\n",
        " get\t/ http/1.1\r\n",
        "GET ftp://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
    ] {
        assert_claims(request, &["malformed HTTP"]);
    }
    assert_claims(get("a.test") + "\0", &["a.test", "malformed HTTP"]);
}

#[test]
fn a_target_with_a_host_counts_beside_the_header() {
    assert_claims("GET HTTP://b.test/x HTTP/1.1\r\nHost: a.test\r\n\r\n", &["via b.test:80", "a.test"]);
    assert_claims("GET https://b.test:8?x HTTP/1.1\r\nHost: b.test:8\r\n\r\n", &["via b.test:8"]);
    let connect = b"CONNECT b.test:443 HTTP/1.0\r\n\r\n";
    assert_claims([connect, &tls("b.test", 999)[..]].concat(), &["via b.test:443"]);
    assert_claims([connect, &tls("c.test", 999)[..]].concat(), &["via b.test:443", "c.test"]);
    assert_claims(
        [&connect[..], &[0x80, 40, 1, 3, 1, 0]].concat(),
        &["via b.test:443", "TLS without a server name"],
    );
    let to_address = b"CONNECT 192.0.2.1:443 HTTP/1.0\r\n\r\n";
    assert_claims([to_address, &record(22, &hello(&[]))[..]].concat(), &["via 192.0.2.1:443"]);
}

#[test]
fn a_get_of_a_key_is_not_http() {
    assert_claims("GET key\r\n", &["other"]);
}

#[test]
fn an_upgrade_does_not_end_the_checks_unless_another_protocol_follows() {
    let upgrade = get("a.test\r\nUpgrade: websocket").into_bytes();
    assert_claims([&upgrade[..], b"\x81\x82mask..", get("b.test").as_bytes()].concat(), &["a.test"]);
    assert_claims([&upgrade, get("b.test").as_bytes()].concat(), &["a.test", "b.test"]);
    assert_claims([&upgrade, HTTP2_PREFACE, &frame(1, 4, &block("b.test"))].concat(), &["a.test", "b.test"]);
}

#[test]
fn every_http2_request_names_its_authority() {
    let http2 = |frames: &[Vec<u8>]| [HTTP2_PREFACE, &frame(4, 0, &[]), &frames.concat()].concat();
    // From RFC 7541, appendix C.4.1.
    let huffman = b"\x82\x86\x84\x41\x8c\xf1\xe3\xc2\xe5\xf2\x3a\x6b\xa0\xab\x90\xf4\xff";
    let (second, from_table, trailers) = (block("b.test:50051"), [0x82, 0xbf], [0, 1, b'x', 1, b'y']);
    let frames = [
        frame(1, 4, huffman),
        frame(0, 0, &frame(1, 4, &block("data.test"))),
        frame(1, 4, &trailers),
        frame(1, 0x28, &[&[2, 0, 0, 0, 0, 9], &second[..4], &[0, 0]].concat()),
        frame(9, 4, &second[4..]),
        frame(1, 4, &from_table),
    ];
    assert_claims(http2(&frames), &["www.example.com", "b.test", "www.example.com"]);
    assert_claims(http2(&[frame(1, 4, &[0x82])]), &["HTTP without a Host"]);
    assert_claims(http2(&[frame(1, 4, &[block("a.test"), second].concat())]), &["a repeated HTTP header"]);
    assert_claims(http2(&[frame(1, 0, huffman), frame(0, 0, &[])]), &["malformed HTTP"]);
}

#[test]
fn a_client_hello_is_held_until_it_is_whole_however_it_is_split() {
    for size in [1, 5, 999] {
        let (stream, mut inspector) = (tls("A.test", size), Inspector::default());
        assert_claims(&stream, &["a.test"]);
        let (last, most) = stream.split_last().unwrap();
        assert!(inspector.feed(most).bytes.is_empty());
        assert_eq!(inspector.feed(&[*last]).bytes, stream);
    }
    let encrypted_hello = [&[0xfe, 0x0d], &vector(2, &[7; 200])[..]].concat();
    assert_claims(record(22, &hello(&[encrypted_hello, server_name("a.test")])), &["a.test"]);
}

#[test]
fn a_second_client_hello_is_read_too() {
    let (first, between) = (tls("a.test", 999), [record(20, &[1]), record(23, &[1; 40])].concat());
    assert_claims([&first[..], &between, &tls("b.test", 3)].concat(), &["a.test", "b.test"]);
    let together = [hello(&[server_name("a.test")]), hello(&[server_name("b.test")])].concat();
    assert_claims(record(22, &together), &["a.test", "b.test"]);
}

#[test]
fn an_encrypted_message_that_begins_like_a_hello_is_not_held() {
    let stream = [tls("a.test", 999), record(20, &[1]), record(22, &[1; 40]), record(23, &[1; 40])].concat();
    let inspected = Inspector::default().feed(&stream);
    assert_eq!((inspected.claims, inspected.bytes), (vec![Claim::Site("a.test".into())], stream));
}

#[test]
fn tls_without_one_plain_name_is_unreadable() {
    assert_claims(record(22, &hello(&[])), &["TLS without a server name"]);
    assert_claims(b"\x85\x00\x01\x03\x03\x00\x15", &["TLS without a server name"]);
    assert_claims(b"\x80\x2e\x01\x03\x03\x00\x15", &["TLS without a server name"]);
    assert_claims(record(22, &hello(&[server_name("a.test"), server_name("b.test")])), &["malformed TLS"]);
    for skipped in [record(21, &[1, 90]), record(22, &[])] {
        assert_claims([skipped, tls("a.test", 999)].concat(), &["malformed TLS"]);
    }
}

#[test]
fn other_protocols_are_never_held() {
    for (stream, expected) in [
        (&b"SSH-2.0-OpenSSH_9.2\r\n"[..], &[][..]),
        (b"\0\0\0\x08\x04\xd2\x16\x2f", &["other"]),
        (b"*2\r\n$3\r\nGET\r\n$1\r\n/\r\n", &["other"]),
        (b"get /key\r\n", &["other"]),
        (b"EHLO a.test\r\nGET / HTTP/1.1\r\n", &["other"]),
        (b"CONNECT {\"verbose\":false}\r\n", &["other"]),
        (b"\x16\x01\0\0\x07\0\0\0", &["other"]),
        (b"hello", &[]),
    ] {
        assert_claims(stream, expected);
        let mut inspector = Inspector::default();
        assert!(stream.iter().all(|&byte| inspector.feed(&[byte]).bytes == [byte]));
    }
}

#[test]
fn only_so_much_is_kept() {
    let long = "x".repeat(3 * MAX_HELD_BYTES);
    assert_eq!(claims_in_pieces(get(&long).as_bytes(), 4096), ["no name within 64 KiB"]);
    assert_eq!(claims_in_pieces(format!("{long} / HTTP/1.1").as_bytes(), 4096), ["an overlong HTTP request"]);
    assert_eq!(claims_in_pieces(long.as_bytes(), 4096), [""; 0]);
    let endless = [record(22, &[1, 9, 9, 9]), record(22, &[0; 9999]).repeat(9)].concat();
    assert_eq!(claims_in_pieces(&endless, 4096), ["no name within 64 KiB"]);
    assert_eq!(claims_in_pieces(&[tls("a.test", 999), endless].concat(), 4096)[1], "an overlong ClientHello");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_compressed_authority_is_read_as_it_was_written(host in "[a-z0-9_.-]{0,60}[a-z]", name in "host|:authority") {
        let compressed = |text: &str| {
            let mut bytes = Vec::new();
            httlib_huffman::encode(text.as_bytes(), &mut bytes).unwrap();
            [&[0x80 | u8::try_from(bytes.len()).unwrap()], &bytes[..]].concat()
        };
        let block = [vec![0x3f, 0xe1, 0x1f, 0x10], compressed(&name), compressed(&host)].concat();
        assert_claims([HTTP2_PREFACE, &frame(1, 4, &block)].concat(), &[&host]);
    }

    #[test]
    fn no_byte_of_a_later_request_passes_before_its_claim(body: Vec<u8>, size in 1..200usize) {
        let head = format!("PUT / HTTP/1.1\r\nHost: a.test\r\nContent-Length: {}\r\n\r\n", body.len());
        let (first, mut inspector) = ([head.as_bytes(), &body].concat(), Inspector::default());
        let stream = [&first, get("b.test").as_bytes()].concat();
        let is_allowed = |inspected: &Inspected| !inspected.claims.contains(&Claim::Site("b.test".into()));
        let allowed = stream.chunks(size).map(|piece| inspector.feed(piece)).take_while(is_allowed);
        prop_assert!(first.starts_with(&allowed.flat_map(|inspected| inspected.bytes).collect::<Vec<_>>()));
    }
}
