//! The machine that a sandbox's limits and layers call for.

use std::path::PathBuf;

use dsec_container::Limits as HostLimits;
use dsec_image::Layer;
use dsec_proto::guest::{Assemble, LayerExtent, MAX_LAYERS};
use dsec_proto::limits::within;
use dsec_proto::{Fault, Result};
use dsec_sched::spec::SandboxSpec;
use dsec_vmm::spec::{Accelerator, Kernel, LayersOn, MEMORY_STEP_BYTES, Shape};
use dsec_vmm::window;
use serde::{Deserialize, Serialize};

use super::support::Support;
use crate::backend::vm::{BYTES_PER_DESCRIPTION_BYTE, host_limits, vcpus};
use crate::config::Settings;
use crate::layers::Held;

/// For the guest's kernel, and for its agent with the output that it holds. Untouched, it costs the host nothing.
const GUEST_OVERHEAD_BYTES: u64 = 128 << 20;

/// For ext4's own tables, which grow with the disk.
const DISK_OVERHEAD_SHARE: u64 = 8;
const MIN_DISK_BYTES: u64 = 1 << 30;

/// For the monitor, and for the files that it has written and the host has not.
const MONITOR_BYTES: u64 = 128 << 20;
const EMULATOR_BYTES: u64 = 1 << 30;
/// The guest holds its commands to their limit. The host leaves this much more to its kernel and its devices.
const OVERHEAD_CPU_MILLIS: u32 = 500;

/// Guests of one design start from one template.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Design {
    pub accelerator: Accelerator,
    pub kernel: Kernel,
    pub shape: Shape,
}

impl Design {
    pub fn new(settings: &Settings, support: &Support, spec: &SandboxSpec, window: &Window) -> Result<Self> {
        let (memory_bytes, disk_bytes) = (spec.memory_limit_mb << 20, spec.disk_limit_mb << 20);
        // Twice for memory, which also has page tables.
        let descriptions = (2 * memory_bytes + window.bytes) / BYTES_PER_DESCRIPTION_BYTE;
        let shape = Shape {
            memory_bytes: (memory_bytes + descriptions + GUEST_OVERHEAD_BYTES)
                .next_multiple_of(MEMORY_STEP_BYTES),
            vcpus: vcpus(settings, spec),
            // The limit is a quota in the guest, so few sizes serve all limits.
            disk_bytes: (disk_bytes + disk_bytes / DISK_OVERHEAD_SHARE)
                .next_power_of_two()
                .max(MIN_DISK_BYTES),
            window_bytes: window.bytes,
            layers_on: settings.microvm.layers_on,
            reclaims: settings.microvm.reclaim,
            is_privileged: spec.privileged,
        };
        shape.check().map_err(|error| Fault::invalid(error.to_string()))?;
        Ok(Self { accelerator: support.accelerator, kernel: support.kernel.clone(), shape })
    }

    /// For a trial of the accelerator.
    pub fn smallest(support: &Support) -> Self {
        let shape = Shape {
            memory_bytes: GUEST_OVERHEAD_BYTES,
            vcpus: 1,
            disk_bytes: MIN_DISK_BYTES,
            window_bytes: window::MIN_BYTES,
            layers_on: LayersOn::Pmem,
            reclaims: false,
            is_privileged: false,
        };
        Self { accelerator: support.accelerator, kernel: support.kernel.clone(), shape }
    }

    pub fn is_emulated(&self) -> bool {
        self.accelerator == Accelerator::Emulated
    }

    /// The limits that the guest keeps.
    pub fn assembly(&self, spec: &SandboxSpec, window: Window) -> Assemble {
        let millis = u64::from(spec.cpu_millis());
        Assemble {
            layers: window.extents,
            layers_on_block: self.shape.layers_on == LayersOn::Block,
            memory_bytes: spec.memory_limit_mb << 20,
            cpu_millis: Some(millis).filter(|millis| *millis < 1000 * u64::from(self.shape.vcpus)),
            pids: spec.pids_limit,
            disk_bytes: spec.disk_limit_mb << 20,
            reclaim: self.shape.reclaims,
        }
    }

    /// The limits that hold even if the guest does not keep its own.
    pub fn host_limits(&self, settings: &Settings, spec: Option<&SandboxSpec>) -> HostLimits {
        let own_bytes = if self.is_emulated() { EMULATOR_BYTES } else { MONITOR_BYTES };
        host_limits(settings, spec, self.shape.memory_bytes, own_bytes, OVERHEAD_CPU_MILLIS)
    }
}

/// An image's layers, as a guest is shown them.
#[derive(Debug)]
pub struct Window {
    /// Each distinct layer once.
    pub files: Vec<PathBuf>,
    /// One for each of the image's layers.
    extents: Vec<LayerExtent>,
    bytes: u64,
}

impl Window {
    /// `held` is for `layers`.
    pub fn new(layers: &[Layer], held: &Held) -> Result<Self> {
        let mut distinct: Vec<(&Layer, PathBuf)> = Vec::new();
        let mut place_of = Vec::new();
        for (layer, file) in layers.iter().zip(held.files()) {
            let earlier = distinct.iter().position(|(other, _)| other.digest == layer.digest);
            place_of.push(earlier.unwrap_or(distinct.len()));
            distinct.extend(earlier.is_none().then(|| (layer, file.to_owned())));
        }
        within("the number of a microVM's layers", distinct.len(), 0..=MAX_LAYERS)?;
        let layout = window::lay_out(distinct.iter().map(|(layer, _)| layer.size_bytes))
            .map_err(|error| Fault::invalid(error.to_string()))?;
        let extent =
            |place: window::Place| LayerExtent { offset_bytes: place.offset, size_bytes: place.bytes };
        Ok(Self {
            files: distinct.into_iter().map(|(_, file)| file).collect(),
            extents: place_of.into_iter().map(|index| extent(layout.places[index])).collect(),
            bytes: layout.window_bytes,
        })
    }
}
