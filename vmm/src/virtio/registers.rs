//! The registers through which a driver sets a device up (virtio 1.2, section 4.2.2).

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use super::{Layout, bits};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Registers {
    pub status: u32,
    pub driver_features: u64,
    pub queues: Vec<QueueRegisters>,
    device_features_select: u32,
    driver_features_select: u32,
    queue_select: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct QueueRegisters {
    pub size: u32,
    pub ready: bool,
    pub desc_table: u64,
    pub avail_ring: u64,
    pub used_ring: u64,
    /// These two are not registers: they are zero, but in a snapshot.
    pub next_avail: u16,
    pub next_used: u16,
}

impl Registers {
    pub fn new(layout: &Layout) -> Self {
        Self { queues: vec![QueueRegisters::default(); layout.queue_sizes.len()], ..Self::default() }
    }

    /// Whether the driver has finished setting up, and neither side has given up since.
    pub fn live(&self) -> bool {
        const READY: u32 = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;
        self.status & (READY | VIRTIO_CONFIG_S_NEEDS_RESET | VIRTIO_CONFIG_S_FAILED) == READY
    }

    pub fn read(&self, layout: &Layout, register: u32) -> u32 {
        let queue = self.queue_select as usize;
        match register {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => layout.id,
            VIRTIO_MMIO_VENDOR_ID => u32::from_le_bytes(*b"dsec"),
            VIRTIO_MMIO_DEVICE_FEATURES => half(offered(layout), self.device_features_select),
            VIRTIO_MMIO_QUEUE_NUM_MAX => layout.queue_sizes.get(queue).map_or(0, |&size| size.into()),
            VIRTIO_MMIO_QUEUE_READY => self.queues.get(queue).is_some_and(|queue| queue.ready).into(),
            VIRTIO_MMIO_STATUS => self.status,
            // All ones: there is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            _ => 0,
        }
    }

    /// Ignores a write that the specification forbids at this stage.
    pub fn write(&mut self, layout: &Layout, register: u32, value: u32) {
        let negotiated = self.status & VIRTIO_CONFIG_S_FEATURES_OK != 0;
        let started = self.status & VIRTIO_CONFIG_S_DRIVER_OK != 0;
        match (register, self.queues.get_mut(self.queue_select as usize)) {
            (VIRTIO_MMIO_DEVICE_FEATURES_SEL, _) => self.device_features_select = value,
            (VIRTIO_MMIO_DRIVER_FEATURES_SEL, _) => self.driver_features_select = value,
            (VIRTIO_MMIO_QUEUE_SEL, _) => self.queue_select = value,
            (VIRTIO_MMIO_DRIVER_FEATURES, _) if !negotiated => {
                set_half(&mut self.driver_features, self.driver_features_select, value);
            }
            (VIRTIO_MMIO_STATUS, _) => {
                let modern = self.driver_features & bits(&[VIRTIO_F_VERSION_1]) != 0;
                let acceptable = modern && self.driver_features & !offered(layout) == 0;
                let refused = if acceptable { 0 } else { VIRTIO_CONFIG_S_FEATURES_OK };
                self.status |= value & 0xff & !refused;
            }
            (_, Some(queue)) if !started => match register {
                VIRTIO_MMIO_QUEUE_NUM => queue.size = value,
                VIRTIO_MMIO_QUEUE_READY => queue.ready = value == 1,
                VIRTIO_MMIO_QUEUE_DESC_LOW => set_half(&mut queue.desc_table, 0, value),
                VIRTIO_MMIO_QUEUE_DESC_HIGH => set_half(&mut queue.desc_table, 1, value),
                VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_half(&mut queue.avail_ring, 0, value),
                VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_half(&mut queue.avail_ring, 1, value),
                VIRTIO_MMIO_QUEUE_USED_LOW => set_half(&mut queue.used_ring, 0, value),
                VIRTIO_MMIO_QUEUE_USED_HIGH => set_half(&mut queue.used_ring, 1, value),
                _ => {}
            },
            _ => {}
        }
    }
}

fn offered(layout: &Layout) -> u64 {
    layout.features | bits(&[VIRTIO_F_VERSION_1, VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC])
}

fn half(whole: u64, which: u32) -> u32 {
    whole.to_le_bytes().as_chunks().0.get(which as usize).map_or(0, |&bytes| u32::from_le_bytes(bytes))
}

fn set_half(whole: &mut u64, which: u32, value: u32) {
    if which < 2 {
        *whole = *whole & !(0xffff_ffff << (32 * which)) | u64::from(value) << (32 * which);
    }
}
