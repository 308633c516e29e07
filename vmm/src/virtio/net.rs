//! A network card on a tap (virtio 1.2, section 5.1).
//!
//! It has no offloads. The link's frames are as large as they could make them, and a checksum that the host fills in
//! where the guest says could change an address after the filter has seen it.

use std::io;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

use super::{Device, Fault, Layout, Queue, Turn, bits};

const QUEUE_SIZE: u16 = 256;
/// `virtio_net_hdr_v1`, which ends with the count of buffers that a frame takes.
const HEADER_BYTES: usize = 12;
/// The header, Ethernet with a VLAN tag, and the largest IPv6 packet.
const MAX_FRAME_BYTES: usize = HEADER_BYTES + 18 + 40 + 65535;

/// Until it has a tap, what the guest sends is lost.
#[derive(Debug, Default)]
pub struct Net {
    tap: Option<OwnedFd>,
    is_watched: bool,
    /// One that waits for buffers, or nothing. The rest wait in the tap's own bounded queue.
    frame: Vec<u8>,
}

impl Net {
    /// Takes a tap made with `IFF_TAP | IFF_NO_PI`, in place of any earlier one.
    pub fn attach(&mut self, tap: OwnedFd) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&tap, true)?;
        *self = Self { tap: Some(tap), ..Self::default() };
        Ok(())
    }

    fn transmit(&self, queue: &mut Queue) -> Result<(), Fault> {
        while let Some(mut chain) = queue.pop()? {
            chain.readable.skip(HEADER_BYTES)?;
            if let Some(tap) = self.tap.as_ref().filter(|_| chain.readable.len() <= MAX_FRAME_BYTES) {
                // A frame that the kernel refuses is lost, as on a wire.
                let _ = chain.readable.send(tap);
            }
            queue.complete(chain.head, 0)?;
        }
        Ok(())
    }

    fn receive(&mut self, queue: &mut Queue, mergeable: bool) -> Result<(), Fault> {
        while queue.waiting() > 0 && self.next_frame() {
            let most = if mergeable { queue.size() } else { 1 };
            let (mut chains, mut room) = (Vec::new(), 0);
            while room < self.frame.len() && chains.len() < most {
                let Some(chain) = queue.pop()? else {
                    chains.iter().for_each(|_| queue.unpop());
                    return Ok(());
                };
                room += chain.writable.len();
                chains.push(chain);
            }
            // A frame that can never fit is dropped. It uses up its buffers, so that the turn has an end.
            let count = u16::try_from(chains.len()).expect("no more than the queue's size");
            self.frame[HEADER_BYTES - 2..HEADER_BYTES].copy_from_slice(&count.to_le_bytes());
            let mut rest = if room < self.frame.len() { &[] } else { &self.frame[..] };
            for mut chain in chains {
                let part = rest.split_off(..rest.len().min(chain.writable.len())).unwrap_or_default();
                chain.writable.write(part)?;
                queue.complete(chain.head, part.len())?;
            }
            self.frame.clear();
        }
        Ok(())
    }

    /// Whether `self.frame` now holds one.
    fn next_frame(&mut self) -> bool {
        if let Some(tap) = self.tap.as_ref().filter(|_| self.frame.is_empty()) {
            self.frame.reserve_exact(MAX_FRAME_BYTES);
            self.frame.resize(HEADER_BYTES, 0);
            match rustix::io::read(tap, spare_capacity(&mut self.frame)) {
                Ok(1..) => {}
                Err(Errno::AGAIN) => self.frame.clear(),
                // The tap was deleted. Whoever owned its other side knows, and attaches another.
                _ => *self = Self::default(),
            }
        }
        !self.frame.is_empty()
    }
}

impl Device for Net {
    fn layout(&self) -> Layout {
        let features = bits(&[
            VIRTIO_NET_F_MAC,
            // Without it, each of the guest's receive buffers would take 64 KiB.
            VIRTIO_NET_F_MRG_RXBUF,
        ]);
        Layout {
            id: VIRTIO_ID_NET,
            features,
            queue_sizes: vec![QUEUE_SIZE; 2],
            config: dsec_linux::net::LINK_MAC.into(),
        }
    }

    fn serve(&mut self, Turn { queues, features, watch }: Turn<'_>) -> Result<(), Fault> {
        if let Some(tap) = self.tap.as_ref().filter(|_| !self.is_watched) {
            watch.input(tap)?;
            self.is_watched = true;
        }
        self.transmit(&mut queues[1])?;
        self.receive(&mut queues[0], features & bits(&[VIRTIO_NET_F_MRG_RXBUF]) != 0)
    }

    fn reset(&mut self) {
        *self = Self { tap: self.tap.take(), ..Self::default() };
    }
}
