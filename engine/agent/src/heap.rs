//! Keeps what a command allocates on few pages.
//!
//! After a fork, each page that the agent or its child writes to costs a fault. Two habits of glibc would make
//! that many pages: `memalign` never reuses a block of the same size, and so spreads tokio's cache-aligned tasks
//! ever further, and a child's `malloc` picks from holes all over the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// What `malloc` gives anyway.
const NATURAL_ALIGN: usize = 16;

/// Enough to get an ordinary command to its `exec`.
const ARENA_BYTES: usize = 16 * 1024;

#[derive(Debug)]
pub struct Heap;

/// A child's first blocks, side by side. None is ever used again.
#[repr(C, align(16))]
struct Arena {
    bytes: UnsafeCell<[u8; ARENA_BYTES]>,
    /// Blocks are taken from the end, which is next to this. It is zero in the agent itself.
    free_bytes: AtomicUsize,
}

// SAFETY: the atomic count gives each byte to one caller.
unsafe impl Sync for Arena {}

static ARENA: Arena = Arena { bytes: UnsafeCell::new([0; ARENA_BYTES]), free_bytes: AtomicUsize::new(0) };

/// Takes a forked child's allocations from the arena while that lasts.
///
/// # Safety
/// Call it once in a process, and not in one that descends from a caller.
pub(crate) unsafe fn open_arena() {
    ARENA.free_bytes.store(ARENA_BYTES, Relaxed);
}

static HELD_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The most that has been allocated at once.
pub fn peak_bytes() -> usize {
    PEAK_BYTES.load(Relaxed)
}

/// The agent has one thread that allocates, so this needs no locked instruction.
fn count(freed_bytes: usize, new_bytes: usize) {
    let held = HELD_BYTES.load(Relaxed) - freed_bytes + new_bytes;
    HELD_BYTES.store(held, Relaxed);
    PEAK_BYTES.store(held.max(peak_bytes()), Relaxed);
}

impl Arena {
    fn take(&self, layout: Layout) -> Option<*mut u8> {
        let size =
            (layout.align() <= NATURAL_ALIGN).then(|| layout.size().next_multiple_of(NATURAL_ALIGN))?;
        let end = self.free_bytes.fetch_update(Relaxed, Relaxed, |free| free.checked_sub(size)).ok()?;
        Some(self.bytes.get().cast::<u8>().wrapping_add(end - size))
    }

    fn holds(&self, block: *mut u8) -> bool {
        block.addr().wrapping_sub(self.bytes.get().addr()) < ARENA_BYTES
    }
}

/// A block with room to align its contents, and to note its own address just before them.
fn padded(layout: Layout) -> Option<Layout> {
    Layout::from_size_align(layout.size().checked_add(layout.align())?, NATURAL_ALIGN).ok()
}

// SAFETY: each block is the arena's, or lies aligned within one of `System`'s, which goes back with its own layout.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if let Some(block) = ARENA.take(layout) {
            return block;
        }
        count(0, layout.size());
        if layout.align() <= NATURAL_ALIGN {
            // SAFETY: the caller's promises are passed on.
            return unsafe { System.alloc(layout) };
        }
        // SAFETY: the size is not zero. The offset is from 16 to the alignment, which is what the block has to
        // spare, so both the note and the contents are inside it.
        unsafe {
            let block = padded(layout).map_or(std::ptr::null_mut(), |padded| System.alloc(padded));
            if block.is_null() {
                return block;
            }
            let contents = block.add(layout.align() - block.addr() % layout.align());
            contents.cast::<*mut u8>().sub(1).write(block);
            contents
        }
    }

    unsafe fn dealloc(&self, contents: *mut u8, layout: Layout) {
        if ARENA.holds(contents) {
            return;
        }
        count(layout.size(), 0);
        // SAFETY: `contents` came from `alloc` with this layout, so it has a note if it was padded.
        unsafe {
            match padded(layout).filter(|_| layout.align() > NATURAL_ALIGN) {
                Some(padded) => System.dealloc(contents.cast::<*mut u8>().sub(1).read(), padded),
                None => System.dealloc(contents, layout),
            }
        }
    }

    unsafe fn realloc(&self, contents: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller promises a live block of `layout`, and a size that is valid with its alignment.
        unsafe {
            if layout.align() <= NATURAL_ALIGN && !ARENA.holds(contents) {
                count(layout.size(), new_size);
                return System.realloc(contents, layout, new_size);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(new_size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(contents, layout.size().min(new_size));
                self.dealloc(contents, layout);
            }
            moved
        }
    }
}
