//! The agent's entry point.
//!
//! It skips Rust's own start-up, which reads `/proc/self/maps` and changes signal dispositions that
//! every command would inherit. As the first process of its namespace, it needs no such guard:
//! the kernel drops each signal from inside that it has no handler for.
#![no_main]

use dsec_agent::Heap;
use dsec_linux::process::{SingleThreaded, inherited_descriptors};

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: nothing else in the program is named `main`.
#[unsafe(no_mangle)]
extern "C" fn main() -> i32 {
    // SAFETY: nothing has been opened yet, and the agent never starts a thread. A fixed threshold only
    // makes malloc hand each large buffer back to the kernel, so that the agent shrinks again when idle.
    let (descriptors, alone) = unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        (inherited_descriptors(), SingleThreaded::promise())
    };
    let run = match std::env::args_os().next().unwrap_or_default().to_str() {
        Some("/init") => dsec_agent::guest::run_init(alone),
        Some("dsec-guest") => dsec_agent::guest::run_agent,
        Some("dsec-resident") => dsec_agent::resident::run,
        Some("dsec-nursery") => dsec_agent::fork_server::run,
        _ => dsec_agent::run,
    };
    run(descriptors, alone).is_err().into()
}
