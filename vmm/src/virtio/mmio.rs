//! The MMIO transport, version 2: one device, shared by the vCPUs and the event loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_NEEDS_RESET;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::registers::Registers;
use super::{Device, Fault, Layout, Memory, Queue, Turn, Watch, bits};

/// The size of a device's range of addresses.
pub const MMIO_BYTES: u64 = 0x1000;
/// Where in that range any write should signal [`Mmio::doorbell`].
pub const DOORBELL_OFFSET: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;

/// A device as a snapshot keeps it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct State {
    layout: Layout,
    registers: Registers,
    interrupt_status: u32,
    device: serde_json::Value,
}

/// Its descriptor is readable while it wants [`Self::serve`].
#[derive(Debug)]
pub struct Mmio<D: ?Sized = dyn Device> {
    memory: Arc<Memory>,
    layout: Layout,
    watch: Watch,
    doorbell: EventFd,
    interrupt: EventFd,
    /// Outside the lock, so that the guest's interrupt handler never waits for a turn to end.
    interrupt_status: AtomicU32,
    inner: Mutex<Inner<D>>,
}

#[derive(Debug)]
struct Inner<D: ?Sized> {
    registers: Registers,
    /// Empty until the first turn after the driver has set them up.
    queues: Vec<Queue>,
    device: D,
}

impl<D: Device> Mmio<D> {
    pub fn new(device: D, memory: Arc<Memory>) -> Result<Self, Fault> {
        let event = || EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).map_err(Fault::during("make an eventfd"));
        let (layout, watch, doorbell) = (device.layout(), Watch::new()?, event()?);
        watch.input(super::watch::borrow(&doorbell))?;
        let inner = Mutex::new(Inner { registers: Registers::new(&layout), queues: Vec::new(), device });
        Ok(Self { memory, layout, watch, doorbell, interrupt: event()?, interrupt_status: 0.into(), inner })
    }
}

impl<D: Device + ?Sized> Mmio<D> {
    /// For an ioeventfd at [`DOORBELL_OFFSET`] that matches any value. It serves all queues.
    pub fn doorbell(&self) -> &EventFd {
        &self.doorbell
    }

    /// For an irqfd.
    pub fn interrupt(&self) -> &EventFd {
        &self.interrupt
    }

    /// Lends out the device, and gives it a turn afterwards.
    pub fn with<T>(&self, action: impl FnOnce(&mut D) -> T) -> T {
        let result = action(&mut self.lock().device);
        signal(&self.doorbell);
        result
    }

    /// A vCPU's read at `offset` in the device's range.
    pub fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        let Ok(offset) = u32::try_from(offset) else { return };
        if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            let config = self.layout.config.iter().skip(start as usize);
            data.iter_mut().zip(config).for_each(|(byte, value)| *byte = *value);
        } else if let Ok(word) = <&mut [u8; 4]>::try_from(data) {
            *word = u32::to_le_bytes(match offset {
                VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt_status.load(Ordering::SeqCst),
                _ => self.lock().registers.read(&self.layout, offset),
            });
        }
    }

    /// A vCPU's write. A reset waits for the device's I/O, and closes its connections.
    pub fn write(&self, offset: u64, data: &[u8]) {
        let (Ok(offset), Ok(word)) = (u32::try_from(offset), data.try_into()) else { return };
        match (offset, u32::from_le_bytes(word)) {
            (VIRTIO_MMIO_QUEUE_NOTIFY, _) => signal(&self.doorbell),
            (VIRTIO_MMIO_INTERRUPT_ACK, seen) => _ = self.interrupt_status.fetch_and(!seen, Ordering::SeqCst),
            (VIRTIO_MMIO_STATUS, 0) => {
                let mut inner = self.lock();
                inner.device.reset();
                inner.queues.clear();
                inner.registers = Registers::new(&self.layout);
                self.interrupt_status.store(0, Ordering::SeqCst);
            }
            (register, value) => {
                let registers = &mut self.lock().registers;
                registers.write(&self.layout, register, value);
                if register == VIRTIO_MMIO_STATUS && registers.live() {
                    signal(&self.doorbell);
                }
            }
        }
    }

    /// Gives the device a turn. Always call it from the same thread, and expect io_uring to interrupt that
    /// thread's waits with `EINTR`.
    pub fn serve(&self) -> Result<(), Fault> {
        self.watch.clear()?;
        self.run(|Inner { registers, queues, device }| {
            queues.iter_mut().try_for_each(Queue::begin_turn)?;
            device.serve(Turn { queues, features: registers.driver_features, watch: &self.watch })?;
            for queue in queues {
                if queue.end_turn()? {
                    signal(&self.doorbell);
                }
            }
            Ok(())
        })
    }

    /// Waits for the requests that are under way. To go on afterwards, just serve the device again.
    pub fn quiesce(&self) -> Result<(), Fault> {
        signal(&self.doorbell);
        self.run(|inner| inner.device.quiesce(&mut inner.queues))
    }

    pub fn state(&self) -> State {
        let inner = self.lock();
        let mut registers = inner.registers.clone();
        for (saved, queue) in registers.queues.iter_mut().zip(&inner.queues) {
            (saved.next_avail, saved.next_used) = queue.position();
        }
        let interrupt_status = self.interrupt_status.load(Ordering::SeqCst);
        State { layout: self.layout.clone(), registers, interrupt_status, device: inner.device.save() }
    }

    /// Makes a new device go on from `state`. Restore the interrupt controllers first.
    pub fn restore(&self, state: &State) -> Result<(), Fault> {
        if state.layout != self.layout || state.registers.queues.len() != self.layout.queue_sizes.len() {
            return Err(Fault::Snapshot("the snapshot's is of another kind or size"));
        }
        let mut inner = self.lock();
        inner.device.restore(&state.device).map_err(|_| Fault::Snapshot("its state is malformed"))?;
        inner.registers = state.registers.clone();
        // An interrupt or a ring of the doorbell may have been on its way.
        self.raise(state.interrupt_status);
        signal(&self.doorbell);
        Ok(())
    }

    /// Runs `work` if the device is live, and tells the driver of what it completed. A fault stops the device.
    fn run(&self, work: impl FnOnce(&mut Inner<D>) -> Result<(), Fault>) -> Result<(), Fault> {
        let inner = &mut *self.lock();
        if !inner.registers.live() {
            return Ok(());
        }
        let outcome = self.open_queues(inner).and_then(|()| work(inner)).and_then(|()| {
            inner.queues.iter_mut().try_fold(false, |wanted, queue| Ok(queue.publish()? || wanted))
        });
        match outcome {
            Ok(true) => self.raise(VIRTIO_MMIO_INT_VRING),
            Ok(false) => {}
            Err(_) => {
                inner.device.reset();
                inner.registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
                self.raise(VIRTIO_MMIO_INT_CONFIG);
            }
        }
        outcome.map(drop)
    }

    fn open_queues(&self, inner: &mut Inner<D>) -> Result<(), Fault> {
        if inner.queues.is_empty() {
            let event_idx = inner.registers.driver_features & bits(&[VIRTIO_RING_F_EVENT_IDX]) != 0;
            let queues = self.layout.queue_sizes.iter().zip(&inner.registers.queues);
            let queues =
                queues.map(|(&size, registers)| Queue::new(&self.memory, size, registers, event_idx));
            inner.queues = queues.collect::<Result<_, _>>()?;
        }
        Ok(())
    }

    fn raise(&self, causes: u32) {
        if causes != 0 {
            self.interrupt_status.fetch_or(causes, Ordering::SeqCst);
            signal(&self.interrupt);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Inner<D>> {
        self.inner.lock().expect("a panic ends the monitor")
    }
}

impl<D: ?Sized> AsFd for Mmio<D> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watch.as_fd()
    }
}

fn signal(event: &EventFd) {
    // This fails only once the count has reached 2^64.
    let _ = event.write(1);
}
