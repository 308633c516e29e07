//! The instruction sets that a running program may have come to rely on.

use std::arch::x86_64::__cpuid_count;

/// Each word's leaf, subleaf, register (`eax` is 0), and the bits in it that stand for instructions.
const WORDS: [(u32, u32, usize, u32); 8] = [
    (1, 0, 2, 0x76d8_3203),
    (1, 0, 3, 0x0788_8111),
    (7, 0, 1, 0xfdaf_0b39),
    (7, 0, 2, 0x1a40_5f62),
    (7, 0, 3, 0x03c1_410c),
    (7, 1, 0, 0x00a0_0037),
    (0x8000_0001, 0, 2, 0x0021_0961),
    (0xd, 1, 0, 0x0000_0007),
];

/// This processor's. The last two words tell how it saves a thread's registers: which it has, and in how many bytes.
pub fn features() -> Vec<u32> {
    let read = |leaf, subleaf| {
        let found = __cpuid_count(leaf, subleaf);
        [found.eax, found.ebx, found.ecx, found.edx]
    };
    let instructions = WORDS.map(|(leaf, subleaf, register, mask)| read(leaf, subleaf)[register] & mask);
    [&instructions[..], &read(0xd, 0)[..2]].concat()
}

/// Why a program that ran with the features `saved` could not go on with those `here`.
pub fn mismatch(saved: &[u32], here: &[u32]) -> Option<String> {
    let lacking = |((leaf, subleaf, register, _), (saved, here)): ((u32, u32, usize, u32), (&u32, &u32))| {
        let (bits, register) = (saved & !here, ["eax", "ebx", "ecx", "edx"][register]);
        (bits != 0)
            .then(|| format!("this one lacks the bits {bits:#x} of CPUID {leaf:#x}.{subleaf} {register}"))
    };
    let has_other_registers = saved.get(WORDS.len()..) != here.get(WORDS.len()..);
    (WORDS.into_iter().zip(saved.iter().zip(here)).find_map(lacking))
        .or_else(|| has_other_registers.then(|| "this one has other registers".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_processor_may_have_more_instructions_but_not_fewer() {
        let (here, mut older) = (features(), features());
        older[0] &= !1;
        assert_eq!(mismatch(&here, &here), None);
        assert_eq!(mismatch(&older, &here), None);
        assert_eq!(mismatch(&here, &older).unwrap(), "this one lacks the bits 0x1 of CPUID 0x1.0 ecx");
        assert_eq!(mismatch(&here[..9], &here).unwrap(), "this one has other registers");
    }
}
