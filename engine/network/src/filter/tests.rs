//! The kernel runs the filter on packets that are never sent. It needs root.

use std::net::SocketAddr;

use aya::programs::{TestRun, TestRunOptions};
use dsec_linux::namespace::{self, Kinds};
use etherparse::PacketBuilder;
use netlink_packet_route::link::{InfoData, InfoKind, InfoVeth, LinkAttribute, LinkInfo};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;
use crate::addresses::{GATEWAY, MAC};
use crate::netlink::{Netlink, link};
use crate::rules::tests::parse;

const ONE: Slot = Slot(16);
const OTHER: Slot = Slot(17);

#[derive(Debug, PartialEq)]
enum Fate {
    Relayed,
    Passed,
    Refused,
    Dropped,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Syn,
    Ack,
    Udp,
}

impl Filter {
    /// In a namespace of the calling thread's own, with two links.
    fn for_test() -> Self {
        namespace::unshare(Kinds::NEWNET).unwrap();
        let peer = LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(link(OTHER.0.into(), []))));
        let pair = link(ONE.0.into(), [LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Veth), peer])]);
        Netlink::open().unwrap().add_link(pair).unwrap();
        Self::load(Taps { stack: 2, allowed: 3, refused: 4 }).unwrap()
    }

    fn give(&mut self, slot: Slot, keys: &[&str]) -> Table {
        let table = Table::default().with_rules(parse(keys).unwrap().0);
        self.install(slot, &table).unwrap();
        table
    }

    fn is_redirected(&self, slot: Slot, frame: &[u8], repeat: u32) -> bool {
        const TC_ACT_REDIRECT: u32 = 7;
        // A `__sk_buff`, up to its `ifindex`.
        let context = [&[0; 40][..], &u32::from(slot.0).to_ne_bytes()].concat();
        let options =
            TestRunOptions { data_in: Some(frame), ctx_in: Some(&context), repeat, ..Default::default() };
        let program: &SchedClassifier = self.programs.program("filter").unwrap().try_into().unwrap();
        program.test_run(options).unwrap().return_value == TC_ACT_REDIRECT
    }

    /// A packet's tap shows in the meter that it moves.
    fn fate_of(&mut self, slot: Slot, frame: &[u8]) -> Fate {
        self.meters.insert(u32::from(slot.0), Meters::default(), 0).unwrap();
        match (self.is_redirected(slot, frame, 1), self.meters.get(&slot.0.into(), 0).unwrap()) {
            (false, _) => Fate::Dropped,
            (true, [[0, _], [0, _], [0, _]]) => Fate::Passed,
            (true, [[0, _], [0, _], _]) => Fate::Refused,
            (true, _) => Fate::Relayed,
        }
    }

    fn fate(&mut self, (slot, port): (Slot, u16), kind: Kind, to: impl Into<SocketAddr>) -> Fate {
        self.fate_of(slot, &frame((slot, port), kind, to.into()))
    }
}

fn frame((slot, port): (Slot, u16), kind: Kind, to: SocketAddr) -> Vec<u8> {
    let ethernet = PacketBuilder::ethernet2(MAC, MAC);
    let ip = match to.ip() {
        IpAddr::V4(address) => ethernet.ipv4(slot.v4().octets(), address.octets(), 64),
        IpAddr::V6(address) => ethernet.ipv6(slot.v6().octets(), address.octets(), 64),
    };
    let mut frame = Vec::new();
    match kind {
        Kind::Syn => ip.tcp(port, to.port(), 1, 1).syn().write(&mut frame, &[]),
        Kind::Ack => ip.tcp(port, to.port(), 1, 1).ack(1).write(&mut frame, &[]),
        Kind::Udp => ip.udp(port, to.port()).write(&mut frame, &[]),
    }
    .unwrap();
    frame
}

fn at(address: &str, port: u16) -> SocketAddr {
    (address.parse::<IpAddr>().unwrap(), port).into()
}

#[test]
fn it_agrees_with_the_rules() {
    const HOSTS: &[&str] = &[
        "*",
        "0.0.0.0/0",
        "192.0.2.0/24",
        "192.0.2.0/25",
        "192.0.2.1",
        "169.254.0.0/16",
        "169.254.0.1",
        "[::/0]",
        "[2001:db8::/32]",
        "[2001:db8::1]",
        "[c000:200::/24]",
        "a.org",
        "*.org",
    ];
    const PORTS: &[&str] = &["", ":80", ":80,443", ":79-81", "/udp", ":443/tcp", ":81-65535/tcp"];
    const ADDRESSES: &[&str] = &[
        "192.0.2.1",
        "192.0.2.2",
        "192.0.2.200",
        "203.0.113.1",
        "169.254.0.1",
        "169.254.0.2",
        "127.0.0.1",
        "2001:db8::1",
        "2001:db8::2",
        "c000:201::",
        "::ffff:192.0.2.1",
        "fe80::1",
    ];
    let key =
        (select(&["", "", "!"][..]), select(HOSTS), select(PORTS)).prop_map(|(a, b, c)| [a, b, c].concat());
    let found = (select(&["a.org", "b.org"][..]), select(ADDRESSES));
    let cases = (prop::collection::vec(key, 0..6), prop::collection::vec(found, 0..3));
    let config =
        Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let filter = std::cell::RefCell::new(Filter::for_test());

    let check = |(keys, found): (Vec<String>, Vec<(&str, &str)>)| {
        let keys: Vec<_> = keys.iter().map(String::as_str).collect();
        prop_assume!(parse(&keys).is_ok());
        let mut filter = filter.borrow_mut();
        let mut table = filter.give(ONE, &keys);
        for (name, address) in found {
            table.admit(name, address.parse().unwrap(), |_| false);
            filter.refresh(ONE, &table, address.parse().unwrap()).unwrap();
        }
        for to in ADDRESSES.iter().flat_map(|address| [0, 80, 81, 443].map(|port| at(address, port))) {
            for (kind, protocol, allowed) in [
                (Kind::Syn, Protocol::Tcp, Fate::Relayed),
                (Kind::Ack, Protocol::Tcp, Fate::Passed),
                (Kind::Udp, Protocol::Udp, Fate::Relayed),
            ] {
                let expected = if table.allows(protocol, to, false) { allowed } else { Fate::Refused };
                prop_assert_eq!(filter.fate((ONE, 1024), kind, to), expected, "{:?} {}", kind, to);
            }
        }
        Ok(())
    };
    TestRunner::new(config).run(&cases, check).unwrap();

    let mut filter = filter.borrow_mut();
    filter.remove(ONE);
    assert_eq!(filter.grants.keys().count(), GUARDED.len() + UNROUTABLE.len());
}

#[test]
fn everything_is_not_what_is_guarded() {
    let mut filter = Filter::for_test();
    filter.give(OTHER, &["*"]);
    filter.give(ONE, &["*", "169.254.0.0/16", "fd00::/8"]);
    for address in [
        "169.254.169.254",
        "fd00:ec2::254",
        "100.100.100.200",
        "::ffff:169.254.169.254",
        "64:ff9b::a9fe:a9fe",
        "127.0.0.1",
        "0.0.0.0",
        "::1",
        "224.0.0.251",
        "198.19.0.17",
        "fdd5:ec00::11",
        "198.19.0.1",
    ] {
        assert_eq!(filter.fate((ONE, 1024), Kind::Syn, at(address, 80)), Fate::Refused, "{address}");
    }
    assert_eq!(filter.fate((ONE, 1024), Kind::Syn, at("203.0.113.1", 80)), Fate::Relayed);
    filter.give(ONE, &["169.254.169.254:80"]);
    assert_eq!(filter.fate((ONE, 1024), Kind::Syn, at("169.254.169.254", 80)), Fate::Relayed);
    assert_eq!(filter.fate((ONE, 1024), Kind::Udp, (GATEWAY.v4(), 53)), Fate::Relayed);
}

#[test]
fn a_named_sandbox_can_answer_and_no_more() {
    let mut filter = Filter::for_test();
    filter.give(OTHER, &[]);
    filter.give(ONE, &["198.19.0.17:80"]);
    let (server, client) = ((OTHER, 80), (ONE.v4(), 1024));
    assert_eq!(filter.fate(server, Kind::Udp, client), Fate::Refused);
    for kind in [Kind::Syn, Kind::Udp] {
        assert_eq!(filter.fate((ONE, 1024), kind, (OTHER.v4(), 80)), Fate::Passed);
        assert_eq!(filter.fate((ONE, 1024), kind, (OTHER.v4(), 81)), Fate::Refused);
    }
    assert_eq!(
        [Kind::Ack, Kind::Udp].map(|kind| filter.fate(server, kind, client)),
        [Fate::Passed, Fate::Passed]
    );
    assert_eq!(filter.fate(server, Kind::Syn, client), Fate::Refused);
    assert_eq!(filter.fate(server, Kind::Udp, (ONE.v4(), 1025)), Fate::Refused);
    assert_eq!(filter.fate((OTHER, 81), Kind::Ack, client), Fate::Refused);
    filter.give(ONE, &[]);
    assert_eq!(
        [Kind::Ack, Kind::Udp].map(|kind| filter.fate(server, kind, client)),
        [Fate::Refused, Fate::Refused]
    );
}

#[test]
fn what_it_cannot_vouch_for_is_dropped() {
    let mut filter = Filter::for_test();
    filter.give(ONE, &["*"]);
    let good = frame((ONE, 1024), Kind::Udp, at("192.0.2.1", 80));
    assert_eq!(filter.fate_of(ONE, &good), Fate::Relayed);
    assert_eq!(filter.fate_of(OTHER, &frame((OTHER, 1024), Kind::Udp, at("192.0.2.1", 80))), Fate::Dropped);
    for (flaw, offset, byte) in [
        ("ARP", 13, 6),
        ("options", 14, 0x46),
        ("more fragments", 20, 0x20),
        ("a fragment", 21, 1),
        ("a false source", 29, 17),
    ] {
        let mut frame = good.clone();
        frame[offset] = byte;
        assert_eq!(filter.fate_of(ONE, &frame), Fate::Dropped, "{flaw}");
    }
}

#[test]
fn a_flood_is_counted_and_dropped_and_holds_up_nothing_else() {
    let mut filter = Filter::for_test();
    [ONE, OTHER].into_iter().for_each(|slot| _ = filter.give(slot, &["192.0.2.1"]));
    let to = |slot, address| frame((slot, 1024), Kind::Udp, at(address, 80));
    filter.is_redirected(ONE, &to(ONE, "192.0.2.2"), 100_000);
    assert!(filter.is_redirected(ONE, &to(ONE, "192.0.2.1"), 1));
    assert!(filter.is_redirected(OTHER, &to(OTHER, "192.0.2.2"), 1));
    assert!(matches!(filter.dropped(ONE), Some([0, 0, 90_000..=99_800])));
    assert_eq!(filter.dropped(OTHER), Some(Dropped::default()));
}
