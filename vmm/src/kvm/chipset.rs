//! What KVM emulates by itself: the interrupt controllers, the timer and the paravirtual clock.

use std::io;

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_PIT_SPEAKER_DUMMY, kvm_clock_data,
    kvm_irqchip, kvm_pit_config, kvm_pit_state2,
};
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

use super::layout;

#[derive(Serialize, Deserialize)]
pub struct State {
    controllers: Vec<kvm_irqchip>,
    timer: kvm_pit_state2,
    clock_ns: u64,
}

pub fn create(vm: &VmFd) -> io::Result<()> {
    vm.set_tss_address(layout::TASK_STATE)?;
    vm.create_irq_chip()?;
    Ok(vm.create_pit2(kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() })?)
}

pub fn state(vm: &VmFd) -> io::Result<State> {
    let read = |chip_id| {
        let mut controller = kvm_irqchip { chip_id, ..Default::default() };
        vm.get_irqchip(&mut controller).map(|()| controller)
    };
    let controllers =
        [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC].into_iter().map(read);
    let controllers = controllers.collect::<Result<_, _>>()?;
    Ok(State { controllers, timer: vm.get_pit2()?, clock_ns: vm.get_clock()?.clock })
}

/// The guest's monotonic time goes on from where it was. Its agent is told the date.
pub fn restore(vm: &VmFd, state: &State) -> io::Result<()> {
    state.controllers.iter().try_for_each(|controller| vm.set_irqchip(controller))?;
    vm.set_pit2(&state.timer)?;
    Ok(vm.set_clock(&kvm_clock_data { clock: state.clock_ns, ..Default::default() })?)
}
