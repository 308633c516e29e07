//! The arguments of a command's system call, and the memory that they point to.

#![no_main]

use dsec_linux::waiting::awaited_descriptors;

libfuzzer_sys::fuzz_target!(|input: (u16, u64, u64, &[u8])| {
    let (number, first, second, held) = input;
    let memory =
        |_, buffer: &mut [u8]| held.get(..buffer.len()).map(|it| buffer.copy_from_slice(it)).is_some();
    let awaited = awaited_descriptors(&format!("{} {first:#x} {second:#x}", number % 512), memory);
    assert!(awaited.is_none_or(|awaited| awaited.len() <= 4096));
});
