//! An idle agent gives back the pages that its last calls touched.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::Notify;

/// Calls that come closer than this would only fault the same pages in again.
const REST: Duration = Duration::from_millis(300);

const PAGE_BYTES: usize = 4096;
/// Deeper than any call goes.
const STACK_BYTES: usize = 128 << 10;

thread_local! {
    static CALLS: Cell<u64> = const { Cell::new(0) };
}

static FIRST_CALL: Notify = Notify::const_new();

pub fn note_call() {
    if CALLS.replace(CALLS.get() + 1) == 0 {
        FIRST_CALL.notify_one();
    }
}

pub async fn trim_between_calls() {
    loop {
        FIRST_CALL.notified().await;
        let mut seen = 0;
        while std::mem::replace(&mut seen, CALLS.get()) != seen {
            tokio::time::sleep(REST).await;
        }
        CALLS.set(0);
        trim();
    }
}

#[inline(never)]
fn trim() {
    let here = 0_u8;
    let unused_below = ((&raw const here).addr() - PAGE_BYTES / 8) / PAGE_BYTES * PAGE_BYTES;
    // SAFETY: the first call frees nothing that is in use. The second drops only stack that is well below this frame
    // and that of the call itself, and nothing else is mapped right beneath a stack.
    unsafe {
        libc::malloc_trim(0);
        libc::madvise(
            std::ptr::without_provenance_mut(unused_below - STACK_BYTES),
            STACK_BYTES,
            libc::MADV_DONTNEED,
        );
    }
}
