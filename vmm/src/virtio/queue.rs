//! A split virtqueue that hands out only well-formed chains, a turn's worth at a time.

use std::num::Wrapping;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::buffers::Buffers;
use super::registers::QueueRegisters;
use super::{Fault, Memory};

const BAD_RING: Fault = Fault::Driver("a queue is misaligned, of an impossible size or outside its memory");
const BAD_CHAIN: Fault = Fault::Driver("a descriptor chain is broken, too long or out of order");

/// One request.
#[derive(Debug)]
pub(super) struct Chain {
    pub head: u16,
    pub readable: Buffers,
    pub writable: Buffers,
}

#[derive(Debug)]
pub struct Queue {
    memory: Arc<Memory>,
    ring: virtio_queue::Queue,
    /// The driver's index when this turn began.
    offered: Wrapping<u16>,
    /// The used index that the driver has been shown.
    published: Wrapping<u16>,
}

impl Queue {
    /// Fixes the queue's place, so that later writes to its registers change nothing.
    pub(super) fn new(
        memory: &Arc<Memory>,
        max_size: u16,
        registers: &QueueRegisters,
        event_idx_enabled: bool,
    ) -> Result<Self, Fault> {
        let &QueueRegisters { size, ready, desc_table, avail_ring, used_ring, next_avail, next_used } =
            registers;
        let ring = if ready {
            let size = u16::try_from(size).map_err(|_| BAD_RING)?;
            #[rustfmt::skip]
            let state = QueueState {
                max_size, size, ready, desc_table, avail_ring, used_ring, next_avail, next_used, event_idx_enabled,
            };
            virtio_queue::Queue::try_from(state)
                .ok()
                .filter(|ring| ring.is_valid(&memory.ram))
                .ok_or(BAD_RING)?
        } else {
            virtio_queue::Queue::default()
        };
        let (offered, published) = (Wrapping(ring.next_avail()), Wrapping(ring.next_used()));
        Ok(Self { memory: memory.clone(), ring, offered, published })
    }

    /// The next places in the available and used rings.
    pub(super) fn position(&self) -> (u16, u16) {
        (self.ring.next_avail(), self.ring.next_used())
    }

    pub(super) fn size(&self) -> usize {
        self.ring.size().into()
    }

    pub(super) fn begin_turn(&mut self) -> Result<(), Fault> {
        if self.ring.ready() {
            self.offered = self.ring.avail_idx(&self.memory.ram, Ordering::Acquire).map_err(|_| BAD_RING)?;
        }
        if self.waiting() > self.size() {
            return Err(Fault::Driver("a queue offers more chains than it can hold"));
        }
        Ok(())
    }

    /// How many chains this turn can still pop.
    pub(super) fn waiting(&self) -> usize {
        (self.offered - Wrapping(self.ring.next_avail())).0.into()
    }

    pub(super) fn pop(&mut self) -> Result<Option<Chain>, Fault> {
        if self.waiting() == 0 {
            return Ok(None);
        }
        let descriptors = self.ring.iter(&self.memory.ram).map_err(|_| BAD_RING)?.next().ok_or(BAD_RING)?;
        let empty = || Buffers::new(&self.memory);
        let mut chain = Chain { head: descriptors.head_index(), readable: empty(), writable: empty() };
        let (mut writing, mut ended) = (false, false);
        for descriptor in descriptors.take(self.ring.max_size().into()) {
            if writing && !descriptor.is_write_only() {
                return Err(BAD_CHAIN);
            }
            (writing, ended) = (descriptor.is_write_only(), !descriptor.has_next());
            let buffers = if writing { &mut chain.writable } else { &mut chain.readable };
            buffers.push(descriptor.addr(), descriptor.len() as usize, writing)?;
        }
        // The iterator just stops at a loop, a bad index or a bad indirect table.
        if ended { Ok(Some(chain)) } else { Err(BAD_CHAIN) }
    }

    /// Puts back the chain that was popped last.
    pub(super) fn unpop(&mut self) {
        self.ring.go_to_previous_position();
    }

    /// Gives a chain back. The driver sees all of a turn's at once, as a frame in several buffers requires.
    pub(super) fn complete(&mut self, head: u16, written_bytes: usize) -> Result<(), Fault> {
        let written_bytes = u32::try_from(written_bytes).map_err(|_| BAD_CHAIN)?;
        let next = self.ring.next_used();
        let slot = self.ring.used_ring() + 4 + 8 * u64::from(next % self.ring.size());
        let element = [head.into(), written_bytes].map(u32::to_le_bytes);
        self.memory.ram.write_slice(element.as_flattened(), GuestAddress(slot))?;
        self.ring.set_next_used(next.wrapping_add(1));
        Ok(())
    }

    /// Shows the driver the completed chains, and tells whether it wants an interrupt for them.
    pub(super) fn publish(&mut self) -> Result<bool, Fault> {
        let used = Wrapping(self.ring.next_used());
        let before = std::mem::replace(&mut self.published, used);
        if used == before {
            return Ok(false);
        }
        let ram = &self.memory.ram;
        ram.store(used.0, GuestAddress(self.ring.used_ring() + 2), Ordering::Release)?;
        // The driver stores its wish and then loads the index, so one of us sees the other.
        fence(Ordering::SeqCst);
        let load = |offset| ram.load::<u16>(GuestAddress(self.ring.avail_ring() + offset), Ordering::Relaxed);
        Ok(if self.ring.event_idx_enabled() {
            Wrapping(load(4 + 2 * u64::from(self.ring.size()))?) - before < used - before
        } else {
            u32::from(load(0)?) & VRING_AVAIL_F_NO_INTERRUPT == 0
        })
    }

    /// Asks for the doorbell at the driver's next chain, and tells whether one has come during this turn.
    pub(super) fn end_turn(&mut self) -> Result<bool, Fault> {
        if !self.ring.ready() {
            return Ok(false);
        }
        // What was left in the queue is no news: a device may need more buffers than that.
        let next = self.ring.next_avail();
        self.ring.set_next_avail(self.offered.0);
        let more = self.ring.enable_notification(&self.memory.ram);
        self.ring.set_next_avail(next);
        more.map_err(|_| BAD_RING)
    }
}
