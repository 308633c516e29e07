//! The eBPF programs of `filter.c`, and the maps through which they learn the rules.

#[cfg(test)]
mod tests;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{HashMap, Map, MapData, MapError, SockMap};
use aya::programs::{SchedClassifier, SkLookup};
use aya::{Ebpf, EbpfLoader, Pod};
use dsec_linux::{Context, Error, Result};
use ipnet::IpNet;

use crate::addresses::{GUARDED, Slot, UNROUTABLE};
use crate::rules::{Grant, MAX_PORT_RANGES, Protocol, Table};

/// The table of `grants` that all links share.
const GUARDS: u32 = 0;

/// The numbers of the interfaces to which the filter sends packets.
#[derive(Clone, Copy, Debug)]
pub struct Taps {
    pub stack: u32,
    pub allowed: u32,
    pub refused: u32,
}

/// The names, among refusals, of a link's meters.
pub const RATES: [&str; 3] = ["datagram_rate", "connection_rate", "refusal_rate"];

/// For each of [`RATES`], the packets that came too fast since the link was first installed.
pub type Dropped = [u64; RATES.len()];

/// Each has its time, and then its count.
type Meters = [[u64; 2]; RATES.len()];

#[derive(Debug)]
pub struct Filter {
    programs: Ebpf,
    links: HashMap<MapData, u32, Link>,
    grants: LpmTrie<MapData, Place, Grant>,
    meters: HashMap<MapData, u32, Meters>,
    /// Each link's table, and the ranges in it.
    tables: std::collections::HashMap<Slot, (u32, Vec<IpNet>)>,
    last_table: u32,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Link {
    table: u32,
    ports: [[u16; 3]; MAX_PORT_RANGES],
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Place {
    table: u32,
    version: u32,
    address: [u8; 16],
}

// SAFETY: it is `repr(C)`, of integers, and has no padding.
unsafe impl Pod for Link {}
// SAFETY: likewise.
unsafe impl Pod for Place {}
// SAFETY: likewise.
unsafe impl Pod for Grant {}

impl Filter {
    pub fn load(taps: Taps) -> Result<Self> {
        let load = || -> Outcome<Self> {
            let mut programs = EbpfLoader::new()
                .btf(None)
                .override_global("STACK", &taps.stack, true)
                .override_global("ALLOWED", &taps.allowed, true)
                .override_global("REFUSED", &taps.refused, true)
                .load(aya::include_bytes_aligned!("filter.o"))?;
            for name in ["filter", "deliver"] {
                <&mut SchedClassifier>::try_from(programs.program_mut(name).ok_or(name)?)?.load()?;
            }
            let mut filter = Self {
                links: take(&mut programs, "links")?,
                grants: take(&mut programs, "grants")?,
                meters: take(&mut programs, "meters")?,
                programs,
                tables: Default::default(),
                last_table: GUARDS,
            };
            for (ranges, named) in [(&GUARDED[..], u64::MAX), (&UNROUTABLE[..], 0)] {
                for range in ranges {
                    filter.grants.insert(&key(GUARDS, *range), Grant { named, ..Grant::default() }, 0)?;
                }
            }
            Ok(filter)
        };
        load().map_err(|error| Error::new("load the egress filter", explain(&*error)))
    }

    /// `filter` or `deliver`.
    pub fn program(&self, name: &str) -> BorrowedFd<'_> {
        self.programs.program(name).and_then(|program| program.fd().ok()).expect("it was loaded").as_fd()
    }

    /// Has `listener` take every TCP connection that comes to the namespace `network`.
    pub fn intercept(&mut self, network: BorrowedFd, listener: &impl AsRawFd) -> Result<()> {
        let mut attach = || -> Outcome<_> {
            let program = self.programs.program_mut("intercept").ok_or("it is missing")?;
            let program = <&mut SkLookup>::try_from(program)?;
            program.load()?;
            program.attach(network)?;
            let sockets = self.programs.map_mut("listener").ok_or("it has no map")?;
            Ok(SockMap::try_from(sockets)?.set(0, listener, 0)?)
        };
        attach().map_err(|error| Error::new("attach a socket look-up program", explain(&*error)))
    }

    /// Each packet meets either the old rules or the new ones. If this fails, the old ones stand.
    pub fn install(&mut self, slot: Slot, table: &Table) -> Result<()> {
        self.last_table = self.last_table.checked_add(1).unwrap_or(GUARDS + 1);
        let mut link = Link { table: self.last_table, ports: [[0; 3]; MAX_PORT_RANGES] };
        for (entry, ports) in link.ports.iter_mut().zip(table.port_ranges()) {
            let protocols = ports.protocol.map_or(3, |only| if only == Protocol::Tcp { 1 } else { 2 });
            *entry = [ports.first, ports.last, protocols];
        }
        let ranges = table.ranges();
        let mut install = || {
            for range in &ranges {
                self.grants.insert(&key(link.table, *range), table.grant(*range), 0)?;
            }
            if !self.tables.contains_key(&slot) {
                self.meters.insert(u32::from(slot.0), Meters::default(), 0)?;
            }
            self.links.insert(u32::from(slot.0), link, 0)
        };
        let (outcome, new) = (install(), (link.table, ranges));
        let unused = if outcome.is_ok() { self.tables.insert(slot, new) } else { Some(new) };
        self.forget(unused);
        outcome.map_err(cause).step("give the filter its rules")
    }

    /// Takes in what `table` now says of one address.
    pub fn refresh(&mut self, slot: Slot, table: &Table, address: IpAddr) -> Result<()> {
        let Some((number, ranges)) = self.tables.get_mut(&slot) else { return Ok(()) };
        let range = address.into();
        ranges.retain(|other| *other != range);
        if !table.has_entry(address) {
            let _ = self.grants.remove(&key(*number, range));
            return Ok(());
        }
        ranges.push(range);
        let inserted = self.grants.insert(&key(*number, range), table.grant(range), 0);
        inserted.map_err(cause).step("admit an address")
    }

    /// From now on, nothing passes to the link or from it.
    pub fn remove(&mut self, slot: Slot) {
        let _ = (self.links.remove(&slot.0.into()), self.meters.remove(&slot.0.into()));
        let table = self.tables.remove(&slot);
        self.forget(table);
    }

    pub fn dropped(&self, slot: Slot) -> Option<Dropped> {
        Some(self.meters.get(&slot.0.into(), 0).ok()?.map(|[_, count]| count))
    }

    fn forget(&mut self, table: Option<(u32, Vec<IpNet>)>) {
        let (number, ranges) = table.unwrap_or_default();
        ranges.into_iter().for_each(|range| _ = self.grants.remove(&key(number, range)));
    }
}

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

fn take<T: TryFrom<Map, Error = MapError>>(programs: &mut Ebpf, name: &str) -> Outcome<T> {
    Ok(programs.take_map(name).ok_or(name)?.try_into()?)
}

fn key(table: u32, range: IpNet) -> Key<Place> {
    let (version, address) = match range.addr() {
        IpAddr::V4(address) => (4, (u128::from(address.to_bits()) << 96).to_be_bytes()),
        IpAddr::V6(address) => (6, address.octets()),
    };
    Key::new(2 * u32::BITS + u32::from(range.prefix_len()), Place { table, version, address })
}

fn cause(error: MapError) -> io::Error {
    io::Error::other(explain(&error))
}

/// aya keeps the kernel's own words in an error's source.
fn explain(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
