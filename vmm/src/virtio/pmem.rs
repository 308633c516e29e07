//! Tells the guest where the window of layers is (virtio 1.2, section 5.19). The monitor maps it.

use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;

use super::{Device, Fault, Layout, Turn};

const FLUSH: u32 = 0;

#[derive(Debug)]
pub struct Pmem {
    /// A guest-physical address.
    pub start: u64,
    pub bytes: u64,
}

impl Device for Pmem {
    fn layout(&self) -> Layout {
        let config = [self.start, self.bytes].map(u64::to_le_bytes).concat();
        Layout { id: VIRTIO_ID_PMEM, features: 0, queue_sizes: vec![8], config }
    }

    fn serve(&mut self, turn: Turn<'_>) -> Result<(), Fault> {
        let queue = &mut turn.queues[0];
        while let Some(mut chain) = queue.pop()? {
            // The window is read-only, so a flush has nothing to do.
            let known = u32::from_le_bytes(chain.readable.read_array()?) == FLUSH;
            let answer = i32::to_le_bytes(if known { 0 } else { -1 });
            chain.writable.write(&answer)?;
            queue.complete(chain.head, answer.len())?;
        }
        Ok(())
    }
}
