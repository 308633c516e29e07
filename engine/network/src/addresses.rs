//! The addresses that links use, and those that rules cannot open, or only by naming them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub(crate) use dsec_linux::net::{LINK_MAC as MAC, LINK_MTU as MTU};

/// The far end of every link.
pub(crate) const GATEWAY: Slot = Slot(1);

/// The addresses of all slots.
pub(crate) static LINKS: LazyLock<[IpNet; 2]> =
    LazyLock::new(|| ["198.19.0.0/16", "fdd5:ec00::/112"].map(constant));

const _: () = assert!(GATEWAY.v4().to_bits() == dsec_linux::net::NAME_SERVER.to_bits());

/// A link's number, which is the last 16 bits of its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Slot(pub u16);

impl Slot {
    /// Those that a sandbox may have. Rules name a sandbox by its address, so hand them out in rotation.
    pub const USABLE: RangeInclusive<u16> = 16..=0xfffe;

    /// In a range that is set aside for benchmarks, and so is no real host's.
    pub const fn v4(self) -> Ipv4Addr {
        let [high, low] = self.0.to_be_bytes();
        Ipv4Addr::new(198, 19, high, low)
    }

    pub const fn v6(self) -> Ipv6Addr {
        Ipv6Addr::new(0xfdd5, 0xec00, 0, 0, 0, 0, 0, self.0)
    }

    /// Its address in the family of `other`.
    pub(crate) fn like(self, other: IpAddr) -> IpAddr {
        if other.is_ipv4() { self.v4().into() } else { self.v6().into() }
    }

    pub(crate) fn of(address: IpAddr) -> Option<Self> {
        let slot = Self(match address {
            IpAddr::V4(address) => u16::from_be_bytes([address.octets()[2], address.octets()[3]]),
            IpAddr::V6(address) => address.segments()[7],
        });
        (slot.like(address) == address).then_some(slot)
    }
}

/// No packet leaves for these, whatever the rules.
pub(crate) static UNROUTABLE: LazyLock<[IpNet; 8]> = LazyLock::new(|| {
    [
        "0.0.0.0/8",
        "127.0.0.0/8",
        "224.0.0.0/4",
        "255.255.255.255/32",
        "::/96",
        "::ffff:0:0/96",
        // One of these means nothing without an interface.
        "fe80::/10",
        "ff00::/8",
    ]
    .map(constant)
});

/// Only a rule that names one address of these opens it. The node's own are guarded too, but they change.
pub(crate) static GUARDED: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let others = [
        // Link-local, also as NAT64 spells it.
        "169.254.0.0/16",
        "64:ff9b::a9fe:0/112",
        // Clouds' metadata services that lie outside that range.
        "100.96.0.96/32",
        "100.100.100.200/32",
        "168.63.129.16/32",
        "192.0.0.192/32",
        "fd00:42::42/128",
        "fd00:c1::a9fe:a9fe/128",
        "fd00:100::100:200/128",
        "fd00:ec2::/32",
        "fd00:a9fe:a9fe::1/128",
        "fd20:ce::254/128",
    ];
    LINKS.iter().copied().chain(others.map(constant)).collect()
});

pub(crate) fn is_unroutable(range: IpNet) -> bool {
    UNROUTABLE.iter().any(|unroutable| unroutable.contains(&range))
}

pub(crate) fn is_guarded(range: IpNet) -> bool {
    GUARDED.iter().any(|guarded| guarded.contains(&range))
}

pub(crate) fn is_single(range: IpNet) -> bool {
    range.prefix_len() == range.max_prefix_len()
}

fn constant(range: &str) -> IpNet {
    range.parse().expect("it is a literal")
}
