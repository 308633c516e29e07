//! A driver that offers each device whatever chains it likes.
//!
//! The guest's memory has a guard of marked bytes on both sides, in the same mapping, and its window is
//! read-only. So a device that strays either changes a mark or takes the test down.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::sync::Arc;

use dsec_image::disk::{Disk, Layer};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use vm_memory::mmap::{MmapRegion, MmapRegionBuilder};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap, GuestRegionMmap, VolatileMemory};

use super::vsock::packet::{self, Header};
use super::*;

const RAM_BYTES: u64 = 1 << 16;
const GUARD_BYTES: usize = 1 << 13;
const MARK: u8 = 0xa5;
const WINDOW: u64 = 1 << 32;
const DISK_BYTES: u64 = 1 << 16;

/// Each queue has a page for its three parts, and buffers lie above those.
const QUEUE_SIZE: u16 = 8;
const AVAILABLE: u64 = 0x400;
const USED: u64 = 0x800;
const BUFFERS: u64 = 0x4000;

const NEXT: u32 = VRING_DESC_F_NEXT;
const WRITE: u32 = VRING_DESC_F_WRITE;

/// An address, a length, flags and the next.
type Descriptor = (u64, u32, u32, u16);

struct Driver {
    device: Arc<Mmio>,
    memory: Arc<Memory>,
    offered: [u16; 3],
    mapping: MmapRegion,
}

impl Driver {
    fn new(device: impl Device + 'static, optional_features: u32) -> Self {
        let ram_bytes = usize::try_from(RAM_BYTES).unwrap();
        let mapping = MmapRegion::new(ram_bytes + 2 * GUARD_BYTES).unwrap();
        for at in [0, GUARD_BYTES + ram_bytes] {
            mapping.as_volatile_slice().write_slice(&[MARK; GUARD_BYTES], at).unwrap();
        }
        let start = mapping.as_ptr().wrapping_add(GUARD_BYTES);
        // SAFETY: it lies within the mapping, which is dropped after the device.
        let ram = unsafe { MmapRegionBuilder::new(ram_bytes).with_raw_mmap_pointer(start) };
        let window = MmapRegionBuilder::new(4096).with_mmap_prot(libc::PROT_READ);
        let window = window.with_mmap_flags(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let at = |region: MmapRegionBuilder, address| {
            let region = GuestRegionMmap::new(region.build().unwrap(), GuestAddress(address)).unwrap();
            GuestMemoryMmap::from_regions(vec![region]).unwrap()
        };
        let memory = Arc::new(Memory { ram: at(ram, 0), window: Some(at(window, WINDOW)) });
        let queues = device.layout().queue_sizes.len();
        let device = Arc::new(Mmio::new(device, memory.clone()).unwrap());
        let driver = Self { device, memory, offered: [0; 3], mapping };

        let mut features = [0; 4];
        driver.device.read(VIRTIO_MMIO_DEVICE_FEATURES.into(), &mut features);
        driver.set(VIRTIO_MMIO_DRIVER_FEATURES, u32::from_le_bytes(features) & optional_features);
        driver.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1);
        driver.set(VIRTIO_MMIO_DRIVER_FEATURES, 1);
        for queue in (0..).take(queues) {
            driver.set(VIRTIO_MMIO_QUEUE_SEL, queue);
            driver.set(VIRTIO_MMIO_QUEUE_NUM, QUEUE_SIZE.into());
            let parts = [VIRTIO_MMIO_QUEUE_DESC_LOW, VIRTIO_MMIO_QUEUE_AVAIL_LOW, VIRTIO_MMIO_QUEUE_USED_LOW];
            for (register, offset) in parts.into_iter().zip([0, AVAILABLE, USED]) {
                driver.set(register, queue << 12 | u32::try_from(offset).unwrap());
            }
            driver.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
        driver.set(VIRTIO_MMIO_STATUS, 0xf);
        driver
    }

    fn set(&self, register: u32, value: u32) {
        self.device.write(register.into(), &value.to_le_bytes());
    }

    fn put(&self, address: u64, bytes: &[u8]) {
        self.memory.ram.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    fn get<const N: usize>(&self, address: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.memory.ram.read_slice(&mut bytes, GuestAddress(address)).map(|()| bytes).unwrap()
    }

    /// Offers the chains at `heads`, and gives how many the device has used in all.
    fn offer(&mut self, queue: u8, table: &[Descriptor], heads: &[u16]) -> Result<u16, Fault> {
        let (base, offered) = (u64::from(queue) << 12, self.offered[usize::from(queue)]);
        for (at, (address, length, flags, next)) in (base..).step_by(16).zip(table) {
            let flags = flags | u32::from(*next) << 16;
            self.put(at, &[&address.to_le_bytes()[..], &length.to_le_bytes(), &flags.to_le_bytes()].concat());
        }
        let mut index = offered;
        for head in heads {
            self.put(base + AVAILABLE + 4 + 2 * u64::from(index % QUEUE_SIZE), &head.to_le_bytes());
            index += 1;
        }
        self.offered[usize::from(queue)] = index;
        self.put(base + AVAILABLE + 2, &index.to_le_bytes());
        self.device.serve().and_then(|()| self.device.quiesce())?;
        Ok(u16::from_le_bytes(self.get(base + USED + 2)))
    }

    fn are_guards_whole(&self) -> bool {
        [0, self.mapping.size() - GUARD_BYTES].into_iter().all(|at| {
            let mut guard = [0; GUARD_BYTES];
            self.mapping.as_volatile_slice().read_slice(&mut guard, at).is_ok()
                && guard == [MARK; GUARD_BYTES]
        })
    }
}

fn sevens() -> File {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(&vec![7; usize::try_from(DISK_BYTES).unwrap()], 0).map(|()| file).unwrap()
}

fn block() -> Block {
    let base = tempfile::tempfile().unwrap();
    Layer::import(&sevens(), base.try_clone().unwrap()).unwrap();
    Block::new(Disk::open([base], tempfile::tempfile().unwrap()).unwrap()).unwrap()
}

/// With a connection that is waiting for the guest.
fn vsock() -> (Vsock, UnixStream) {
    let folder = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(folder.path().join("socket")).unwrap();
    (Vsock::new(listener, 1).unwrap(), UnixStream::connect(folder.path().join("socket")).unwrap())
}

fn vsock_packet(operation: u16, bytes: u32) -> Vec<u8> {
    let (source_cid, destination_cid, kind) = (packet::GUEST_CID, packet::HOST_CID, packet::STREAM);
    let (source_port, destination_port, buffer_bytes) = (1, 1025, 4096);
    #[rustfmt::skip]
    let header = Header {
        source_cid, destination_cid, source_port, destination_port, bytes, kind, operation, buffer_bytes, ..Header::default()
    };
    header.encode()
}

/// Half of the tables are well formed, with one request that the buffers' content decides, so that cases get deep.
fn table() -> impl Strategy<Value = Vec<Descriptor>> {
    let address = prop_oneof![
        6 => Just(BUFFERS),
        4 => 0..RAM_BYTES,
        2 => (0..4096_u64).prop_map(|less| RAM_BYTES - less),
        1 => WINDOW - 8..WINDOW + 4104,
        1 => (0..4096_u64).prop_map(|less| u64::MAX - less),
    ];
    let length = prop_oneof![6 => select(&[0, 1, 4, 12, 16, 44, 64, 512, 4096][..]), 2 => 0..70_000_u32, 1 => any::<u32>()];
    let wild = prop::collection::vec((address.clone(), length.clone(), 0..8_u32, 0..10_u16), 8);
    let tame = (prop::collection::vec((address, length), 1..4), 0..3_u16).prop_map(|(buffers, readable)| {
        let link = |(index, (address, length)): (u16, &(u64, u32))| {
            let next = if usize::from(index) + 1 < buffers.len() { NEXT } else { 0 };
            (*address, *length, next | if index < readable { 0 } else { WRITE }, index + 1)
        };
        (0..).zip(&buffers).map(link).collect()
    });
    prop_oneof![wild, tame]
}

fn content() -> impl Strategy<Value = Vec<u8>> {
    let number = || prop_oneof![0..130_u64, any::<u64>()];
    let request = (select(&[0, 1, 4, 8, 11, 13, 99_u64][..]), number(), number(), number());
    prop_oneof![
        request.prop_map(|words| <[u64; 4]>::from(words).map(u64::to_le_bytes).concat()),
        (0..9_u16, prop_oneof![0..100_u32, any::<u32>()]).prop_map(|(kind, bytes)| vsock_packet(kind, bytes)),
        prop::collection::vec(any::<u8>(), 64),
    ]
}

/// A queue, its table, the heads to offer, and what the first buffer holds.
type Round = (u8, Vec<Descriptor>, Vec<u16>, Vec<u8>);

#[derive(Debug)]
struct Abuse {
    features: u32,
    rounds: Vec<Round>,
    registers: Vec<(u32, u32)>,
}

fn abuse() -> impl Strategy<Value = Abuse> {
    let heads = prop_oneof![4 => Just(vec![0]), 1 => prop::collection::vec(0..10_u16, 0..12)];
    let rounds = prop::collection::vec((any::<u8>(), table(), heads, content()), 1..8);
    let register = ((0..0x48_u32).prop_map(|word| 4 * word), prop_oneof![0..16_u32, any::<u32>()]);
    (any::<u32>(), rounds, prop::collection::vec(register, 0..24))
        .prop_map(|(features, rounds, registers)| Abuse { features, rounds, registers })
}

/// The device either carries on or blames the driver.
fn withstands(device: impl Device + 'static, Abuse { features, rounds, registers }: Abuse) -> bool {
    let queues = u8::try_from(device.layout().queue_sizes.len()).unwrap();
    let mut driver = Driver::new(device, features);
    for (queue, table, heads, content) in rounds {
        driver.put(BUFFERS, &content);
        let outcome = driver.offer(queue % queues, &table, &heads);
        assert!(matches!(outcome, Ok(_) | Err(Fault::Driver(_))), "{outcome:?}");
    }
    for (register, value) in registers {
        driver.set(register, value);
        driver.device.read(register.into(), &mut [0; 4]);
        assert!(matches!(driver.device.serve(), Ok(()) | Err(Fault::Driver(_))));
    }
    driver.set(VIRTIO_MMIO_STATUS, 0);
    driver.are_guards_whole()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_disk_withstands_any_chains(abuse in abuse()) {
        prop_assert!(withstands(block(), abuse));
    }

    #[test]
    fn the_layers_withstand_any_chains(abuse in abuse()) {
        prop_assert!(withstands(Block::side_by_side(vec![(4096, sevens())], 2 * DISK_BYTES).unwrap(), abuse));
    }

    #[test]
    fn vsock_withstands_any_chains(abuse in abuse()) {
        let (device, mut host) = vsock();
        host.write_all(&[1; 9000]).unwrap();
        prop_assert!(withstands(device, abuse));
    }

    #[test]
    fn the_network_card_withstands_any_chains(abuse in abuse(), frames in prop::collection::vec(1..9000_usize, 0..6)) {
        let ((tap, host), mut device) = (UnixDatagram::pair().unwrap(), Net::default());
        frames.into_iter().for_each(|bytes| _ = host.send(&vec![1; bytes]).unwrap());
        device.attach(tap.into()).unwrap();
        prop_assert!(withstands(device, abuse));
    }

    #[test]
    fn the_balloon_withstands_any_chains(abuse in abuse()) {
        prop_assert!(withstands(Balloon, abuse));
    }

    #[test]
    fn entropy_withstands_any_chains(abuse in abuse()) {
        prop_assert!(withstands(Entropy, abuse));
    }

    #[test]
    fn pmem_withstands_any_chains(abuse in abuse()) {
        let device = Pmem { start: WINDOW, bytes: 4096 };
        prop_assert!(withstands(device, abuse));
    }
}

#[test]
fn the_disk_reads_back_a_write_however_it_is_cut_and_refuses_one_past_its_end() {
    let mut driver = Driver::new(block(), 0);
    let (data, status) = (BUFFERS + 0x1000, BUFFERS + 0x100);
    let mut request = |kind: u64, sector: u64, access| {
        driver.put(BUFFERS, &[kind, sector].map(u64::to_le_bytes).concat());
        let parts = [(data, 100, NEXT | access, 2), (data + 100, 412 + 256 * access, NEXT | access, 3)];
        driver.put(data, &[9; 1024]);
        driver.offer(0, &[(BUFFERS, 16, NEXT, 1), parts[0], parts[1], (status, 1, WRITE, 0)], &[0]).unwrap();
        (driver.get::<1>(status), driver.get::<1024>(data))
    };
    assert_eq!(request(1, 1, 0).0, [0]);
    let (status, read) = request(0, 0, WRITE);
    assert_eq!((status, &read[..]), ([0], [[7; 512], [9; 512]].as_flattened()));
    assert_eq!(request(1, DISK_BYTES / 512, 0).0, [1]);
}

#[test]
fn a_chain_that_loops_or_leaves_memory_stops_its_device() {
    for table in [(BUFFERS, 1, WRITE | NEXT, 0), (RAM_BYTES - 1, 2, WRITE, 0), (WINDOW, 1, WRITE, 0)] {
        let mut driver = Driver::new(Entropy, 0);
        assert!(matches!(driver.offer(0, &[table], &[0]), Err(Fault::Driver(_))));
        assert_eq!(driver.offer(0, &[(BUFFERS, 1, WRITE, 0)], &[0]).unwrap(), 0);
    }
}

#[test]
fn vsock_carries_a_connection_to_the_host() {
    let (device, mut host) = vsock();
    let mut driver = Driver::new(device, 0);
    assert_eq!(driver.offer(0, &[(BUFFERS, 4096, WRITE, 0)], &[0]).unwrap(), 1);
    assert_eq!(Header::parse(&driver.get(BUFFERS)).operation, packet::REQUEST);
    for packet in [vsock_packet(packet::RESPONSE, 0), [&vsock_packet(packet::DATA, 5)[..], b"hello"].concat()]
    {
        driver.put(BUFFERS, &packet);
        driver.offer(1, &[(BUFFERS, packet.len().try_into().unwrap(), 0, 0)], &[0]).unwrap();
    }
    let mut heard = [0; 5];
    host.read_exact(&mut heard).unwrap();
    assert_eq!(&heard, b"hello");
}
