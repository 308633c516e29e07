//! A service's DNS queries, as its agent takes them.
#![no_main]

use std::net::Ipv4Addr;

use dsec_sandbox::dns::Query;

libfuzzer_sys::fuzz_target!(init: dsec_fuzz::sow(seeds()), |input: &[u8]| {
    let Some(query) = Query::parse(input) else { return };
    for reply in [query.answer(&[Ipv4Addr::LOCALHOST; 64]), query.failure()] {
        assert!(reply.len() <= 512 && reply[..2] == input[..2] && Query::parse(&reply).is_none());
    }
});

fn seeds() -> [Vec<u8>; 2] {
    let query = |name: &[u8]| [b"id\x01\0\0\x01\0\0\0\0\0\0", name, &[0, 0, 1, 0, 1]].concat();
    [query(b"\x02db"), query(&[&[61][..], &[b'x'; 61]].concat().repeat(4))]
}
