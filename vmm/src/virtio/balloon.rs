//! Free-page reporting (virtio 1.2, section 5.5.6.7). The balloon itself is never asked to inflate.
//!
//! A reported page of a private mapping goes back to zeros, or to what the snapshot's file holds. The guest
//! may use it again without a word, so only the host's page tables know which pages are free later.

use rustix::mm::{Advice, madvise};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::{Device, Fault, Layout, Turn, bits};

/// `VIRTIO_BALLOON_F_PAGE_POISON` is not offered, so a guest that relies on what a free page holds reports none.
const F_PAGE_REPORTING: u32 = 5;
/// Linux numbers only the queues that exist: inflate, deflate and this.
const REPORTING_QUEUE: usize = 2;
/// Linux reports 32 ranges in one chain.
const QUEUE_SIZE: u16 = 32;
const PAGE_BYTES: usize = 4096;

#[derive(Debug)]
pub struct Balloon;

impl Balloon {
    /// Frees the whole pages of a writable buffer.
    fn give_back(buffer: libc::iovec) -> Result<(), Fault> {
        let before = buffer.iov_base.align_offset(PAGE_BYTES);
        let bytes = buffer.iov_len.saturating_sub(before) / PAGE_BYTES * PAGE_BYTES;
        if bytes > 0 {
            // SAFETY: the pages are guest RAM, which stays mapped and which no reference points into.
            unsafe { madvise(buffer.iov_base.byte_add(before), bytes, Advice::LinuxDontNeed) }
                .map_err(Fault::during("give the guest's free pages back"))?;
        }
        Ok(())
    }
}

impl Device for Balloon {
    fn layout(&self) -> Layout {
        let (features, queue_sizes) = (bits(&[F_PAGE_REPORTING]), vec![QUEUE_SIZE; 3]);
        Layout { id: VIRTIO_ID_BALLOON, features, queue_sizes, config: vec![0; 16] }
    }

    fn serve(&mut self, turn: Turn<'_>) -> Result<(), Fault> {
        for (index, queue) in turn.queues.iter_mut().enumerate() {
            while let Some(chain) = queue.pop()? {
                if index == REPORTING_QUEUE {
                    chain.writable.iovecs(usize::MAX).into_iter().try_for_each(Self::give_back)?;
                }
                queue.complete(chain.head, 0)?;
            }
        }
        Ok(())
    }
}
