//! The agent's entry point.
//!
//! It skips Rust's own start-up, which reads `/proc/self/maps` and changes signal dispositions that
//! every command would inherit. As the first process of its namespace, it needs no such guard:
//! the kernel drops each signal from inside that it has no handler for.
#![no_main]

use dsec_agent::Heap;
use dsec_linux::process::{SingleThreaded, inherited_descriptors};
use dsec_sandbox::init::Role;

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
    let name = std::env::args_os().next().unwrap_or_default();
    let outcome = match Role::named(name.as_encoded_bytes()) {
        Some(role) => dsec_agent::run_as(role, descriptors, alone),
        None if name == "/init" => dsec_agent::guest::run_init(alone),
        None if name == "dsec-resident" => dsec_agent::resident::run(descriptors, alone),
        None => return 2,
    };
    outcome.is_err().into()
}
