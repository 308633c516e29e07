use std::net::IpAddr;

use super::table::MAX_ADMITTED;
use super::*;

/// A key that begins with `!` is denied.
pub(crate) fn parse(keys: &[&str]) -> Result<(Rules, Vec<String>), String> {
    let services = Services([("pypi".into(), vec!["pypi.org:443".into(), "mirror:80".into()])].into());
    Rules::parse(keys.iter().map(|key| (key.trim_start_matches('!'), !key.starts_with('!'))), &services)
}

fn rules(keys: &[&str]) -> Rules {
    parse(keys).unwrap().0
}

fn table(keys: &[&str]) -> Table {
    Table::default().with_rules(rules(keys))
}

fn opens(table: &Table, to: &str) -> bool {
    table.allows(Protocol::Tcp, to.parse().unwrap(), false)
}

#[test]
fn a_key_may_be_typed_in_several_ways() {
    for (typed, plain) in [
        (" Example.COM. ", "example.com"),
        ("example.com:*", "example.com"),
        ("example.com:443-443/TCP", "example.com:443/tcp"),
        ("192.0.2.1/32", "192.0.2.1"),
        ("[2001:DB8:0::1]", "2001:db8::1"),
        ("PyPI", "pypi"),
    ] {
        assert_eq!(rules(&[typed]), rules(&[plain]), "{typed}");
    }
}

#[test]
fn a_bad_key_is_told_what_to_be() {
    for (key, advice) in [
        ("https://user@example.com:8443/simple", "write \"example.com:8443\""),
        ("example.com/simple", "write \"example.com\""),
        (".example.com", "write \"*.example.com\""),
        ("10.1.2.3/8", "write \"10.0.0.0/8\""),
        ("10.*", "whole first label"),
        ("192.0.2.256", "neither a host name nor an IP address"),
        ("0x7f.1", "neither a host name nor an IP address"),
        ("2001:db8::1:99999", "[2001:db8::1]:443"),
        ("example.com:0", "from 1 to 65535"),
        ("example.com:9-8", "from 1 to 65535"),
        ("a.com, b.com", "a key of its own"),
        ("bücher.example", "xn--"),
        ("pypi:443", "must be just \"pypi\""),
        ("localhost", "own loopback"),
        ("127.0.0.1:8000", "own loopback"),
        ("::ffff:192.0.2.1", "can allow nothing"),
    ] {
        let error = parse(&[key]).unwrap_err();
        assert!(error.contains(advice), "{key}: {error}");
    }
    assert!(parse(&["!*", "pypi"]).unwrap_err().contains("leave it out"));
}

#[test]
fn an_undefined_denial_is_warned_of_only_where_it_would_matter() {
    assert_eq!(parse(&["pypi", "!npm"]).unwrap().1, [""; 0]);
    assert!(parse(&["*", "!npm"]).unwrap().1[0].contains("refuses nothing"));
    assert!(parse(&["npm"]).unwrap().1[0].contains("npm = [\"registry.npmjs.org:443\"]"));
}

#[test]
fn a_name_is_looked_up_if_any_port_of_it_is_open() {
    let table = table(&["*.a.org", "!x.a.org", "!y.a.org:1-1000", "b.org:80/tcp", "!b.org:70-90", "pypi"]);
    let names = ["a.org", "z.a.org", "z.z.a.org", "za.org", "x.a.org", "y.a.org", "b.org", "mirror"];
    let allowed: Vec<_> = names.into_iter().filter(|name| table.allows_name(name)).collect();
    assert_eq!(allowed, ["z.a.org", "z.z.a.org", "y.a.org", "mirror"]);
}

#[test]
fn an_admitted_address_lasts_as_long_as_one_of_its_names() {
    let mut first = table(&["a.org:80", "b.org:80"]);
    ["a.org", "b.org"].into_iter().for_each(|name| _ = first.admit(name, [192, 0, 2, 1].into(), |_| false));
    let second = first.with_rules(rules(&["b.org:443"]));
    assert!(opens(&second, "192.0.2.1:443") && !opens(&second, "192.0.2.1:80"));
    let third = second.with_rules(rules(&["a.org"]));
    assert!(!opens(&third, "192.0.2.1:443"));
}

#[test]
fn an_address_in_use_is_not_pushed_out() {
    let (mut table, address) =
        (table(&["*.a.org"]), |number: usize| IpAddr::from((number as u128 | 1 << 125).to_be_bytes()));
    let evicted: Vec<_> = (0..MAX_ADMITTED + 2)
        .filter_map(|number| table.admit("x.a.org", address(number), |other| other == address(0)))
        .collect();
    assert_eq!(evicted, [address(1), address(2)]);
}

#[test]
fn only_its_own_address_opens_the_node() {
    let to = "192.0.2.1:22".parse().unwrap();
    assert!(!table(&["*", "192.0.2.0/31"]).allows(Protocol::Tcp, to, true));
    assert!(!table(&["*", "192.0.2.1:80"]).allows(Protocol::Tcp, to, true));
    assert!(table(&["192.0.2.1:22"]).allows(Protocol::Tcp, to, true));
}

#[test]
fn rules_cover_only_narrower_ones() {
    let held = rules(&["*.a.org:80-90", "b.org/tcp", "10.0.0.0/8", "192.0.2.1:22"]);
    for key in [
        "x.a.org:80,90/udp",
        "*.x.a.org:85",
        "*.a.org:80",
        "b.org:1/tcp",
        "10.1.0.0/16",
        "192.0.2.1:22",
        "!*",
    ] {
        assert!(held.covers(&rules(&[key])), "{key}");
    }
    for key in ["a.org:80", "x.a.org", "*.b.org/tcp", "b.org", "10.0.0.0/7", "10.0.0.1", "192.0.2.1", "*:80"]
    {
        assert!(!held.covers(&rules(&[key])), "{key}");
    }
}

#[test]
fn a_name_opens_only_its_own_site_at_its_address() {
    use Verdict::{Allow, AllowIfAddressOf, Deny};
    let site = |name: &str| Claim::Site(name.into());
    let proxied = |name: &str, port| Claim::Proxied(name.into(), port);
    let by_name = ["a.org", "*.b.org:443", "!x.b.org", "10.0.0.0/8:22"];
    let by_address = ["a.org", "192.0.2.0/24:443", "!x.b.org"];
    for (keys, port, claim, verdict) in [
        (&by_name[..], 443, site("a.org"), Allow),
        (&by_name, 443, site("c.org"), Deny),
        (&by_name, 443, site("192.0.2.1"), Deny),
        (&by_name, 443, site("x.b.org"), Deny),
        (&by_name, 443, site("c.org/.b.org"), Deny),
        (&by_name, 443, site("y.b.org"), AllowIfAddressOf("y.b.org")),
        (&by_name, 80, site("y.b.org"), Deny),
        (&by_name, 8443, Claim::Unreadable(""), Deny),
        (&by_name, 443, Claim::OtherProtocol, Deny),
        (&by_name, 5432, Claim::OtherProtocol, Allow),
        (&by_name, 3128, proxied("y.b.org", 443), Allow),
        (&by_name, 3128, proxied("y.b.org", 22), Deny),
        (&by_name, 3128, proxied("10.0.0.1", 22), Allow),
        (&by_name, 3128, proxied("10.0.0.1", 23), Deny),
        (&by_name, 80, proxied("y.b.org", 443), AllowIfAddressOf("y.b.org")),
        (&by_address, 443, site("c.org"), Allow),
        (&by_address, 443, proxied("c.org", 22), Allow),
        (&by_address, 443, Claim::Unreadable(""), Allow),
        (&by_address, 443, site("x.b.org"), Deny),
        (&by_address, 80, site("c.org"), Deny),
    ] {
        let (mut table, address) = (table(keys), [192, 0, 2, 1].into());
        table.admit("a.org", address, |_| false);
        let to = (address, port).into();
        assert_eq!(table.judge(&claim, Protocol::Tcp, to, false), verdict, "{keys:?} {port} {claim:?}");
    }
}
