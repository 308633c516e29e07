//! A block device whose I/O goes through io_uring, straight to and from guest memory (virtio 1.2, section 5.2).

mod backing;
mod request;
mod ring;

use std::fs::File;

use dsec_image::disk::Disk;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use super::{Device, Fault, Layout, Queue, Turn, bits};
use backing::Backing;
use request::Request;
use ring::Ring;

const SECTOR_BYTES: u64 = 512;
/// Also the most requests under way.
const QUEUE_SIZE: u16 = 128;
/// The header and the status take a descriptor each.
const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
const MAX_SEGMENT_BYTES: u32 = 128 << 10;
const MAX_DISCARD_SECTORS: u32 = 1 << 22;
/// What the host has cached is read at once, so a request of many pieces goes round several times in a turn.
const ROUNDS_PER_TURN: usize = 16;

#[derive(Debug)]
pub struct Block {
    /// First, so that it has drained before any file is closed.
    ring: Ring,
    backing: Backing,
    watched: bool,
}

impl Block {
    /// The writable disk, with the serial number `dsec-disk`.
    ///
    /// Both kinds make their io_uring here, and afterwards need only `io_uring_enter`.
    pub fn new(disk: Disk) -> Result<Self, Fault> {
        Self::on(Backing::Disk(disk))
    }

    /// A read-only device of `bytes`, with the serial number `dsec-layers`. It has each file at its offset,
    /// and zeros between them.
    pub fn side_by_side(files: Vec<(u64, File)>, bytes: u64) -> Result<Self, Fault> {
        Self::on(Backing::side_by_side(files, bytes).map_err(Fault::during("lay out the layers"))?)
    }

    fn on(backing: Backing) -> Result<Self, Fault> {
        Ok(Self { ring: Ring::new().map_err(Fault::during("set up io_uring"))?, backing, watched: false })
    }

    /// The disk, to seal or merge. It is withheld until the device is quiesced.
    pub fn disk(&mut self) -> Option<&mut Disk> {
        match &mut self.backing {
            Backing::Disk(disk) if self.ring.is_idle() => Some(disk),
            _ => None,
        }
    }

    /// Starts the request's next operation, or answers it.
    fn advance(&mut self, mut request: Request, queue: &mut Queue) -> Result<(), Fault> {
        match request.next(&self.backing)? {
            Some(operation) => {
                self.ring.start(request, operation);
                Ok(())
            }
            None => request.answer(queue),
        }
    }

    /// Tells whether any operation had ended.
    fn reap(&mut self, queue: &mut Queue) -> Result<bool, Fault> {
        let mut any = false;
        while let Some((mut request, result)) = self.ring.finished() {
            request.record(result, &mut self.backing)?;
            self.advance(request, queue)?;
            any = true;
        }
        Ok(any)
    }
}

impl Device for Block {
    fn layout(&self) -> Layout {
        let access = match self.backing {
            Backing::Disk(_) => bits(&[VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_WRITE_ZEROES]),
            Backing::Files { .. } => bits(&[VIRTIO_BLK_F_RO]),
        };
        let mut config = (self.backing.size_bytes() / SECTOR_BYTES).to_le_bytes().to_vec();
        config.extend([MAX_SEGMENT_BYTES, MAX_SEGMENTS].map(u32::to_le_bytes).as_flattened());
        config.resize(std::mem::offset_of!(virtio_blk_config, max_discard_sectors), 0);
        // A discard has one range, best aligned to 8 sectors. So has a write of zeros, which may unmap.
        config.extend(
            [MAX_DISCARD_SECTORS, 1, 8, MAX_DISCARD_SECTORS, 1, 1].map(u32::to_le_bytes).as_flattened(),
        );
        let features = access | bits(&[VIRTIO_BLK_F_SIZE_MAX, VIRTIO_BLK_F_SEG_MAX]);
        Layout { id: VIRTIO_ID_BLOCK, features, queue_sizes: vec![QUEUE_SIZE], config }
    }

    fn serve(&mut self, turn: Turn<'_>) -> Result<(), Fault> {
        if !std::mem::replace(&mut self.watched, true) {
            turn.watch.input(&self.ring)?;
        }
        let queue = &mut turn.queues[0];
        for round in 0..ROUNDS_PER_TURN {
            if !self.reap(queue)? && round > 0 {
                break;
            }
            while self.ring.has_room()
                && let Some(chain) = queue.pop()?
            {
                self.advance(Request::parse(chain, &self.backing)?, queue)?;
            }
            self.ring.submit(0)?;
        }
        Ok(())
    }

    fn quiesce(&mut self, queues: &mut [Queue]) -> Result<(), Fault> {
        while !self.ring.is_idle() {
            self.ring.submit(1)?;
            self.reap(&mut queues[0])?;
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.ring.abandon();
    }
}
