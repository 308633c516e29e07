//! Our own monitor: an x86-64 machine on KVM, with a serial port and virtio devices and nothing else.
//!
//! ```text
//! main thread     the control socket: freezes the others, and saves their state
//! vCPU threads    run the guest, and answer its reads and writes of registers
//! device thread   gives each virtio device its turns
//! ```

mod bus;
mod chipset;
mod cpuid;
mod filter;
mod gate;
mod layout;
mod loader;
mod ram;
mod vcpu;
mod xsave;

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use dsec_image::disk::Disk;
use dsec_linux::{Context, Result};
use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VmFd};
use serde::{Deserialize, Serialize};
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use self::bus::Bus;
use self::gate::Gate;
use self::ram::Ram;
use self::vcpu::Vcpu;
use crate::machine::{Machine, Resources, Source};
use crate::spec::LayersOn;
use crate::virtio::Memory;
use crate::{boot, jail};

pub struct KvmMachine {
    vm: VmFd,
    ram: Ram,
    bus: Arc<Bus>,
    vcpus: Vec<Arc<Vcpu>>,
    gate: Arc<Gate>,
    /// The model-specific registers that this host's KVM can save.
    msrs: Vec<u32>,
}

/// All of a snapshot but memory and disk.
#[derive(Serialize, Deserialize)]
struct State {
    ram: ram::Map,
    chipset: chipset::State,
    vcpus: Vec<vcpu::State>,
    bus: bus::State,
}

impl KvmMachine {
    pub fn start(resources: Resources) -> Result<Self> {
        let Resources { launch, source, layers, disk, agent_listener, console } = resources;
        let shape = &launch.shape;
        xsave::ask_for_amx();
        let kvm = Kvm::new().step("open /dev/kvm")?;
        let vm = kvm.create_vm().step("create a VM")?;
        let mut ram = Ram::new(shape.memory_bytes)?;
        let window =
            (shape.layers_on == LayersOn::Pmem).then(|| ram::map_window(shape, &layers)).transpose()?;
        let memory = Arc::new(Memory { ram: ram.memory().clone(), window });
        // Before the interrupt controllers exist, the kernel has no readers of its memory map to wait for.
        register(&vm, &memory).step("give the VM its memory")?;
        chipset::create(&vm).step("create the interrupt controllers")?;
        let bus = Bus::new(&vm, shape, &memory, bus::Backends { disk, layers, agent_listener, console })?;
        let vcpus = (0..shape.vcpus).map(|id| Vcpu::new(&kvm, &vm, id, shape.vcpus).map(Arc::new));
        let vcpus = vcpus.collect::<Result<Vec<_>>>()?;
        let msrs = kvm.get_msr_index_list().step("list the registers to save")?.as_slice().into();
        drop(kvm);

        // From here on, what a guest has had a hand in is read with no privilege.
        jail::enter(&launch.confinement)?;
        filter::install()?;
        match source {
            Source::Boot { mut kernel, initramfs } => {
                let line = format!("{} pci=off acpi=off {}", boot::command_line(shape), bus.describe());
                let entry = loader::load(ram.memory(), &mut kernel, &initramfs, &line, shape.vcpus)?;
                vcpus[0].start_at(entry).step("set up the first vCPU")?;
            }
            Source::Restore { state, memory } => {
                let state: State = serde_json::from_reader(BufReader::new(state)).step("read a snapshot")?;
                ram.restore(state.ram, memory)?;
                let mut saved = vcpus.iter().zip(&state.vcpus);
                saved.try_for_each(|(vcpu, state)| vcpu.restore(state)).step("restore a vCPU")?;
                chipset::restore(&vm, &state.chipset).step("restore the interrupt controllers")?;
                bus.restore(&state.bus)?;
                vcpus.iter().for_each(|vcpu| vcpu.announce_pause());
            }
        }

        let (bus, gate) = (Arc::new(bus), Arc::<Gate>::default());
        bus.clone().run(gate.clone())?;
        vcpus.iter().try_for_each(|vcpu| vcpu.clone().run(bus.clone(), gate.clone()))?;
        Ok(Self { vm, ram, bus, vcpus, gate, msrs })
    }
}

impl Machine for KvmMachine {
    fn freeze(&mut self) -> Result<()> {
        self.gate.close(|| self.vcpus.iter().for_each(|vcpu| vcpu.interrupt()));
        self.vcpus.iter().for_each(|vcpu| vcpu.announce_pause());
        self.bus.quiesce();
        Ok(())
    }

    fn save(&mut self, memory: File, state: File) -> Result<Vec<usize>> {
        let vcpus = self.vcpus.iter().map(|vcpu| vcpu.state(&self.msrs));
        let (map, kept) = self.ram.write(&memory).step("write the guest's memory")?;
        let saved = State {
            vcpus: vcpus.collect::<io::Result<_>>().step("save a vCPU")?,
            chipset: chipset::state(&self.vm).step("save the interrupt controllers")?,
            bus: self.bus.state(),
            ram: map,
        };
        let mut state = BufWriter::new(state);
        serde_json::to_writer(&mut state, &saved).step("write the VM's state")?;
        state.flush().step("write the VM's state")?;
        self.ram.adopt(&saved.ram, &kept, memory);
        Ok(kept)
    }

    fn with_disk(&mut self, change: &mut dyn FnMut(&mut Disk)) {
        self.bus.disk.with(|block| change(block.disk().expect("a frozen machine has no I/O under way")));
    }

    fn thaw(&mut self) -> Result<()> {
        self.ram.share()?;
        self.vcpus.iter().for_each(|vcpu| vcpu.allow());
        self.gate.open();
        Ok(())
    }

    fn attach_tap(&mut self, tap: OwnedFd) -> Result<()> {
        self.bus.net.with(|net| net.attach(tap)).step("attach a tap")
    }
}

fn register(vm: &VmFd, Memory { ram, window }: &Memory) -> io::Result<()> {
    let regions = |memory: &GuestMemoryMmap, flags| {
        let describe = |region: &vm_memory::GuestRegionMmap| kvm_userspace_memory_region {
            slot: 0,
            flags,
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
        };
        memory.iter().map(describe).collect::<Vec<_>>()
    };
    let window = window.iter().flat_map(|window| regions(window, KVM_MEM_READONLY));
    for (slot, region) in (0..).zip(regions(ram, 0).into_iter().chain(window)) {
        // SAFETY: the regions are apart, and the devices keep them mapped until the process ends.
        unsafe { vm.set_user_memory_region(kvm_userspace_memory_region { slot, ..region }) }?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_releases_state_is_read_whole() {
        let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/upgrade/samples/snapshot/state");
        let text = std::fs::read_to_string(sample).unwrap();
        let state: State = serde_json::from_str(&text).unwrap();
        assert_eq!(serde_json::to_string(&state).unwrap(), text);
    }
}
