//! A sandbox's DNS queries and the frames around them, as the router takes them.
#![no_main]

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use dsec_network::wire::{Answer, Content, Ends, Packet, Question};

libfuzzer_sys::fuzz_target!(init: dsec_fuzz::sow(seeds()), |input: &[u8]| {
    answer(input);
    let Some(packet) = Packet::parse(input) else { return };
    let _ = packet.attempt();
    // Or two routers could answer each other for ever.
    assert!(Packet::parse(&packet.rejection().unwrap()).is_none());
    if let Content::Datagram(query) = packet.content
        && let Some(reply) = answer(query)
    {
        let frame = packet.ends.answer(&reply).unwrap();
        let answered = Packet::parse(&frame).unwrap();
        assert_eq!((answered.ends.to, answered.content), (packet.ends.from, Content::Datagram(&reply)));
    }
});

fn answer(query: &[u8]) -> Option<Vec<u8>> {
    let question = Question::parse(query)?;
    assert!(question.name().bytes().all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase()));
    let _ = question.is_reverse();
    let both = |number| [IpAddr::from([192, 0, 2, number]), IpAddr::from([number; 16])];
    let reply = question.reply(Answer::Addresses((0..64).flat_map(both).collect()))?;
    assert!(reply.len() <= 512 && reply[..2] == query[..2] && Question::parse(&reply).is_none());
    Some(reply)
}

fn seeds() -> Vec<Vec<u8>> {
    let query = |name: &[u8], kind| [b"id\x01\0\0\x01\0\0\0\0\0\0", name, &[0, 0, kind, 0, 1]].concat();
    let longest = [&[61][..], &[b'x'; 61]].concat().repeat(4);
    let queries = [query(b"\x04PyPI\x03org", 1), query(&longest, 28), query(b"\x011\x07in-addr\x04arpa", 12)];
    let frames = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].map(|address| {
        Ends { from: (address, 53).into(), to: (address, 1024).into() }.answer(&queries[0]).unwrap()
    });
    queries.into_iter().chain(frames).collect()
}
