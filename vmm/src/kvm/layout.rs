//! Where things are in a guest's physical memory.
//!
//! ```text
//! 0         RAM, with the boot tables below 1 MiB
//! 3 GiB     virtio devices, and then the interrupt controllers
//! 4 GiB     the rest of RAM
//! after it  the window of layers
//! ```

use std::ops::Range;

pub const START_INFO: u64 = 0x6000;
pub const MODULES: u64 = 0x6100;
pub const MEMORY_MAP: u64 = 0x7000;
pub const COMMAND_LINE: u64 = 0x2_0000;
/// Where firmware would be. Linux looks for the list of processors at its start.
pub const FIRMWARE: Range<u64> = 0x9_fc00..0x10_0000;

pub const DEVICES: u64 = 3 << 30;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that Intel's processors need for themselves.
pub const TASK_STATE: usize = 0xfffb_d000;
const HIGH_RAM: u64 = 4 << 30;

pub fn ram(bytes: u64) -> Vec<Range<u64>> {
    let ranges = [0..bytes.min(DEVICES), HIGH_RAM..HIGH_RAM + bytes.saturating_sub(DEVICES)];
    ranges.into_iter().filter(|range| !range.is_empty()).collect()
}

pub fn window(ram_bytes: u64) -> u64 {
    (HIGH_RAM + ram_bytes.saturating_sub(DEVICES)).next_multiple_of(1 << 30)
}
