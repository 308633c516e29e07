//! What the host allows a VM.

use dsec_container::Limits;
use dsec_sched::spec::SandboxSpec;
use dsec_vmm::probe;
use dsec_vmm::spec::MAX_VCPUS;

use crate::config::Settings;

/// The kernel describes each page of 4 KiB, of memory or of the window, in 64 bytes.
pub const BYTES_PER_DESCRIPTION_BYTE: u64 = 64;
const MAX_MONITOR_THREADS: u64 = 512;

/// As far as can be known without starting one.
pub fn runs_guests(settings: &Settings) -> bool {
    probe::kvm().is_ok() || (settings.microvm.allow_emulation && probe::emulator().is_ok())
}

/// One for each core of its limit, up to the node's.
pub fn vcpus(settings: &Settings, spec: &SandboxSpec) -> u8 {
    (spec.cores() as usize).min(settings.usable_cores).try_into().unwrap_or(MAX_VCPUS).min(MAX_VCPUS)
}

/// For a guest with `memory_bytes`, whose monitor has some memory and processor time of its own.
pub fn host_limits(
    settings: &Settings,
    spec: Option<&SandboxSpec>,
    memory_bytes: u64,
    own_bytes: u64,
    own_cpu_millis: u32,
) -> Limits {
    Limits {
        memory_bytes: memory_bytes + memory_bytes / BYTES_PER_DESCRIPTION_BYTE + own_bytes,
        cpu_millis: spec.and_then(|spec| settings.cpu_quota(spec.cpu_millis() + own_cpu_millis)),
        pids: MAX_MONITOR_THREADS,
        is_best_effort: spec.is_some_and(|spec| !spec.latency_sensitive),
    }
}
