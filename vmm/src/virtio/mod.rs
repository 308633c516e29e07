//! The virtio devices, and the MMIO transport that carries each of them.
//!
//! ```text
//! vCPU threads ── read, write ──▶ Mmio ── interrupt eventfd ──▶ KVM (irqfd, edge-triggered)
//! KVM (ioeventfd) ── doorbell ──▶  │ readable
//! a tap, sockets, io_uring ──────▶ ▼
//!                  the monitor's one event loop ── serve ──▶ Device ◀──▶ Queue ◀──▶ guest memory
//! ```
//!
//! A device has no thread. In each turn it does what it can without waiting, on the chains that were
//! offered when the turn began, so no guest can hold the loop. `Arc<Mmio<Block>>` coerces to `Arc<Mmio>`.
//!
//! For a snapshot, stop the vCPUs, call [`Mmio::quiesce`] on each device, and then save the interrupt
//! controllers, memory and each [`Mmio::state`]. Nothing changes until the next [`Mmio::serve`].

mod balloon;
mod block;
mod buffers;
mod entropy;
mod mmio;
mod net;
mod pmem;
mod queue;
mod registers;
#[cfg(test)]
mod tests;
mod vsock;
mod watch;

use std::{fmt, io};

pub use balloon::Balloon;
pub use block::Block;
pub use buffers::Memory;
pub use entropy::Entropy;
pub use mmio::{DOORBELL_OFFSET, MMIO_BYTES, Mmio, State};
pub use net::Net;
pub use pmem::Pmem;
pub use queue::Queue;
pub use vsock::Vsock;
pub use watch::Watch;

/// What a kind of device adds to the transport.
pub trait Device: Send + fmt::Debug {
    fn layout(&self) -> Layout;

    /// Takes a turn. It comes after the doorbell rings or a watched descriptor becomes ready.
    fn serve(&mut self, turn: Turn<'_>) -> Result<(), Fault>;

    /// Finishes the requests that are under way, and takes no new one.
    fn quiesce(&mut self, _queues: &mut [Queue]) -> Result<(), Fault> {
        Ok(())
    }

    /// Forgets the driver. From now on none of its buffers may be touched.
    fn reset(&mut self) {}

    /// What a snapshot must keep, besides the registers and queues.
    fn save(&self) -> serde_json::Value {
        serde_json::Value::Null
    }

    fn restore(&mut self, _saved: &serde_json::Value) -> serde_json::Result<()> {
        Ok(())
    }
}

/// All that a driver can learn about a device. It never changes, even across a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Layout {
    pub id: u32,
    /// Those of its kind. The transport adds its own.
    pub features: u64,
    pub queue_sizes: Vec<u16>,
    pub config: Vec<u8>,
}

#[derive(Debug)]
pub struct Turn<'a> {
    /// As many as the layout names. One that the driver did not set up is always empty.
    pub queues: &'a mut [Queue],
    /// Those that the driver accepted.
    pub features: u64,
    pub watch: &'a Watch,
}

/// Why a device has stopped. The request that met the fault is never answered, so the guest cannot take the
/// host's failure for a result of its own. The monitor should end the VM.
#[derive(Debug)]
pub enum Fault {
    /// The guest broke a rule of virtio.
    Driver(&'static str),
    Disk(dsec_image::disk::Error),
    Host {
        step: &'static str,
        cause: io::Error,
    },
    /// The state in a snapshot does not fit this device.
    Snapshot(&'static str),
}

impl Fault {
    /// Names the step that failed, in words that follow "cannot".
    fn during<E: Into<io::Error>>(step: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::Host { step, cause: cause.into() }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Driver(what) => write!(formatter, "the guest misused a virtio device: {what}"),
            Self::Disk(error) => error.fmt(formatter),
            Self::Host { step, cause } => write!(formatter, "cannot {step}: {cause}"),
            Self::Snapshot(why) => write!(formatter, "cannot restore a virtio device: {why}"),
        }
    }
}

impl std::error::Error for Fault {}

impl From<dsec_image::disk::Error> for Fault {
    fn from(error: dsec_image::disk::Error) -> Self {
        Self::Disk(error)
    }
}

impl From<vm_memory::GuestMemoryError> for Fault {
    fn from(_: vm_memory::GuestMemoryError) -> Self {
        Self::Driver("an address is outside its memory")
    }
}

/// The mask with these bits set.
fn bits(numbers: &[u32]) -> u64 {
    numbers.iter().fold(0, |mask, number| mask | 1 << number)
}

/// The `N` bytes at `offset` of a header.
fn field<const N: usize>(header: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| header[offset + index])
}
