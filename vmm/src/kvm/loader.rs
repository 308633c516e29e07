//! Puts a kernel in memory, with the tables that firmware would give it. It boots by the PVH protocol, which
//! starts in 32-bit mode and so needs no page tables from us.

use std::fs::File;

use dsec_linux::{Context, Error, Result};
use linux_loader::loader::KernelLoader;
use linux_loader::loader::elf::{Elf, PvhBootCapability};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use super::layout::{COMMAND_LINE, FIRMWARE, IO_APIC, LOCAL_APIC, MEMORY_MAP, MODULES, START_INFO};

const STEP: &str = "load the kernel";

/// Gives the address at which it starts.
pub fn load(
    ram: &GuestMemoryMmap,
    kernel: &mut File,
    initramfs: &[u8],
    line: &str,
    vcpus: u8,
) -> Result<u64> {
    let loaded = Elf::load(ram, None, kernel, Some(GuestAddress(FIRMWARE.end)));
    let loaded = loaded.map_err(|error| Error::new(STEP, format!("it must be an ELF vmlinux: {error}")))?;
    let PvhBootCapability::PvhEntryPresent(entry) = loaded.pvh_boot_cap else {
        return Err(Error::new(STEP, "it was built without CONFIG_PVH"));
    };

    let mut usable: Vec<_> = ram.iter().map(|part| part.start_addr().0..part.last_addr().0 + 1).collect();
    let initramfs_at = usable[0].end.saturating_sub(initramfs.len() as u64) & !0xfff;
    usable[0].start = FIRMWARE.end;
    usable.insert(0, 0..FIRMWARE.start);

    const MAGIC_AND_VERSION: u64 = 0x336e_c578 | 1 << 32;
    const ONE_MODULE: u64 = 1 << 32;
    const RAM: u64 = 1;
    let words = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let start = [MAGIC_AND_VERSION, ONE_MODULE, MODULES, COMMAND_LINE, 0, MEMORY_MAP, usable.len() as u64];
    let map: Vec<_> = usable.iter().flat_map(|range| [range.start, range.end - range.start, RAM]).collect();
    let tables = [
        (START_INFO, &words(&start)[..]),
        (MODULES, &words(&[initramfs_at, initramfs.len() as u64, 0, 0])),
        (MEMORY_MAP, &words(&map)),
        (COMMAND_LINE, line.as_bytes()),
        (FIRMWARE.start, &processor_table(vcpus)),
        (initramfs_at, initramfs),
    ];
    let written = tables.into_iter().try_for_each(|(at, bytes)| ram.write_slice(bytes, GuestAddress(at)));
    written.map(|()| entry.0).map_err(std::io::Error::other).step(STEP)
}

/// Lists the processors and wires the interrupts, as in Intel's MultiProcessor Specification 1.4.
fn processor_table(vcpus: u8) -> Vec<u8> {
    const REVISION: u8 = 4;
    const APIC_VERSION: u8 = 0x14;
    const ENABLED: u8 = 1;
    const BOOTS: u8 = 2;
    let processor =
        |id| [&[0, id, APIC_VERSION, ENABLED | if id == 0 { BOOTS } else { 0 }][..], &[0; 16]].concat();
    let io_apic = vcpus;
    let entries: Vec<Vec<u8>> = (0..vcpus)
        .map(processor)
        .chain([
            b"\x01\0ISA   ".into(),
            [[2, io_apic, APIC_VERSION, ENABLED], IO_APIC.to_le_bytes()].concat(),
        ])
        .chain((0..16).map(|line| vec![3, 0, 0, 0, 0, line, io_apic, line]))
        // The old interrupt controller goes to the first processor's first pin, and the NMI to everyone's second.
        .chain([vec![4, 3, 0, 0, 0, 0, 0, 0], vec![4, 1, 0, 0, 0, 0, 0xff, 1]])
        .collect();

    let short = |number: usize| u16::try_from(number).expect("the table is small").to_le_bytes();
    let sealed = |mut bytes: Vec<u8>, checksum_at: usize| {
        bytes[checksum_at] = bytes.iter().fold(0, |sum: u8, byte| sum.wrapping_sub(*byte));
        bytes
    };
    let (body, table_at) = (entries.concat(), (FIRMWARE.start + 16).to_le_bytes());
    let pointer = [b"_MP_", &table_at[..4], &[1, REVISION], &[0; 6]].concat();
    let head =
        [&b"PCMP"[..], &short(44 + body.len()), &[REVISION, 0], b"dsec    microVM     ", &[0; 6]].concat();
    let table = [&head[..], &short(entries.len()), &LOCAL_APIC.to_le_bytes(), &[0; 4], &body].concat();
    [sealed(pointer, 10), sealed(table, 7)].concat()
}
