//! The processor that a guest sees: the host's, as one package of cores with a thread each.

use kvm_bindings::kvm_cpuid_entry2;

pub fn fit(entry: &mut kvm_cpuid_entry2, id: u8, count: u8) {
    const VMX: u32 = 1 << 5;
    /// Guests' timers stall with it on some nested hosts, and the older timer costs no more exits.
    const TSC_DEADLINE: u32 = 1 << 24;
    const HYPERVISOR: u32 = 1 << 31;
    const SEVERAL_PROCESSORS: u32 = 1 << 28;
    const SVM: u32 = 1 << 2;
    const AMD_TOPOLOGY: u32 = 1 << 22;
    const AMD_COUNTERS: u32 = 1 << 23;

    let (id, others) = (u32::from(id), u32::from(count) - 1);
    match entry.function {
        1 => {
            entry.ebx = id << 24 | u32::from(count).next_power_of_two() << 16 | entry.ebx & 0xffff;
            entry.ecx = entry.ecx & !(VMX | TSC_DEADLINE) | HYPERVISOR;
            entry.edx |= SEVERAL_PROCESSORS;
        }
        // A cache, of which only the third level is shared.
        4 => {
            let sharers = if entry.eax >> 5 & 7 == 3 { others } else { 0 };
            entry.eax = others << 26 | sharers << 14 | entry.eax & 0x3fff;
        }
        // No performance counters, which would show the guest something of its neighbours.
        0xa | 0x8000_0022 => (entry.eax, entry.ebx, entry.ecx, entry.edx) = (0, 0, 0, 0),
        0xb | 0x1f => (entry.eax, entry.ebx, entry.ecx, entry.edx) = (0, 0, entry.index & 0xff, id),
        0x8000_0001 => entry.ecx &= !(SVM | AMD_TOPOLOGY | AMD_COUNTERS),
        0x8000_0008 => entry.ecx = others,
        _ => {}
    }
}
