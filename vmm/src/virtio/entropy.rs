//! Random bytes from the host's kernel (virtio 1.2, section 5.4).

use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Device, Fault, Layout, Turn};

/// A device may fill less than it is offered. Up to this size, `getrandom` is never cut short.
const MAX_REQUEST_BYTES: usize = 256;

#[derive(Debug)]
pub struct Entropy;

impl Device for Entropy {
    fn layout(&self) -> Layout {
        Layout { id: VIRTIO_ID_RNG, features: 0, queue_sizes: vec![8], config: Vec::new() }
    }

    fn serve(&mut self, turn: Turn<'_>) -> Result<(), Fault> {
        let queue = &mut turn.queues[0];
        while let Some(mut chain) = queue.pop()? {
            let mut random = [0; MAX_REQUEST_BYTES];
            let bytes = chain.writable.len().min(random.len());
            getrandom(&mut random[..bytes], GetRandomFlags::empty())
                .map_err(Fault::during("get random bytes"))?;
            chain.writable.write(&random[..bytes])?;
            queue.complete(chain.head, bytes)?;
        }
        Ok(())
    }
}
