//! A virtual processor and its thread.

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use dsec_linux::{Context, Result};
use kvm_bindings::{
    KVM_MAX_CPUID_ENTRIES, Msrs, kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_msr_entry, kvm_regs,
    kvm_segment, kvm_sregs, kvm_vcpu_events, kvm_xcrs,
};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::bus::Bus;
use super::gate::Gate;
use super::{cpuid, layout, xsave};
use crate::console;

/// It only interrupts `KVM_RUN`.
const KICK: i32 = libc::SIGUSR1;
const STACK_BYTES: usize = 256 << 10;

/// Firmware would set these: all memory is cached, and string instructions are fast.
const FIRST_MSRS: [(u32, u64); 2] = [(0x2ff, 1 << 11 | 6), (0x1a0, 1)];

pub struct Vcpu {
    fd: Mutex<VcpuFd>,
    /// In the page that KVM shares with us. While it is set, the guest is not entered.
    must_exit: &'static AtomicU8,
    xsave: xsave::Area,
    thread: OnceLock<std::thread::JoinHandle<()>>,
}

#[derive(Serialize, Deserialize)]
pub struct State {
    activity: kvm_mp_state,
    registers: kvm_regs,
    special: kvm_sregs,
    extended: xsave::Start,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    extended_rest: Vec<u32>,
    extended_control: kvm_xcrs,
    debug: kvm_debugregs,
    apic: kvm_lapic_state,
    msrs: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
}

impl Vcpu {
    pub fn new(kvm: &Kvm, vm: &VmFd, id: u8, count: u8) -> Result<Self> {
        extern "C" fn ignore(_: i32) {}
        let create = || -> io::Result<_> {
            let mut fd = vm.create_vcpu(id.into())?;
            let mut features = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
            features.as_mut_slice().iter_mut().for_each(|entry| cpuid::fit(entry, id, count));
            fd.set_cpuid2(&features)?;
            FIRST_MSRS.into_iter().try_for_each(|(index, data)| set_msr(&fd, index, data))?;
            // SAFETY: the handler does nothing.
            unsafe { libc::signal(KICK, ignore as *const () as libc::sighandler_t) };
            // SAFETY: the page stays mapped for as long as this value lives, and only the kernel reads the byte.
            let must_exit = unsafe { AtomicU8::from_ptr(&raw mut fd.get_kvm_run().immediate_exit) };
            Ok(Self { fd: fd.into(), must_exit, xsave: xsave::Area::of(vm), thread: OnceLock::new() })
        };
        create().step("create a vCPU")
    }

    /// In flat 32-bit protected mode, as PVH has it.
    pub fn start_at(&self, entry: u64) -> io::Result<()> {
        let fd = self.lock();
        let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, db: 1, g: 1, ..Default::default() };
        let data = kvm_segment { selector: 0x10, type_: 0x3, ..flat };
        fd.set_sregs(&kvm_sregs {
            cs: kvm_segment { selector: 0x8, type_: 0xb, ..flat },
            ds: data,
            es: data,
            ss: data,
            tr: kvm_segment { selector: 0x18, type_: 0xb, limit: 0x67, present: 1, ..Default::default() },
            cr0: 1,
            ..fd.get_sregs()?
        })?;
        Ok(fd.set_regs(&kvm_regs { rip: entry, rbx: layout::START_INFO, rflags: 2, ..Default::default() })?)
    }

    pub fn run(self: Arc<Self>, bus: Arc<Bus>, gate: Arc<Gate>) -> Result<()> {
        let vcpu = self.clone();
        let run = move || {
            loop {
                gate.pass(|| vcpu.run_until_interrupted(&bus));
            }
        };
        let thread = std::thread::Builder::new().name("vcpu".into()).stack_size(STACK_BYTES).spawn(run);
        let _ = self.thread.set(thread.step("start a vCPU's thread")?);
        Ok(())
    }

    /// KVM finishes an instruction that we have answered before it heeds an interruption, so the state is whole.
    fn run_until_interrupted(&self, bus: &Bus) {
        let mut fd = self.lock();
        loop {
            match fd.run() {
                Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
                Ok(VcpuExit::IoOut(port, data)) => bus.write_port(port, data),
                Ok(VcpuExit::MmioRead(address, data)) => bus.read(address, data),
                Ok(VcpuExit::MmioWrite(address, data)) => bus.write(address, data),
                Ok(VcpuExit::Shutdown) => console::end(console::GUEST_ENDED),
                Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => return,
                Ok(VcpuExit::MemoryFault { .. }) => console::end(console::UNREADABLE),
                Err(error) if error.errno() == libc::EFAULT => console::end(console::UNREADABLE),
                other => console::end(format_args!("KVM cannot run the guest: {other:?}")),
            }
        }
    }

    /// It stays out of the guest until [`Self::allow`].
    pub fn interrupt(&self) {
        self.must_exit.store(1, Ordering::SeqCst);
        if let Some(thread) = self.thread.get() {
            // SAFETY: the thread never ends, and the signal has a handler.
            unsafe { libc::pthread_kill(thread.as_pthread_t(), KICK) };
        }
    }

    /// For one that is out of the guest, whose watchdogs then do not take the lost time for a stall.
    pub fn announce_pause(&self) {
        // It fails for a guest that has yet to use KVM's clock.
        let _ = self.lock().kvmclock_ctrl();
    }

    pub fn allow(&self) {
        self.must_exit.store(0, Ordering::SeqCst);
    }

    pub fn state(&self, msrs: &[u32]) -> io::Result<State> {
        let fd = self.lock();
        // First, since it takes in pending start-up signals, which changes the rest.
        let activity = fd.get_mp_state()?;
        let (extended, extended_rest) = self.xsave.save(&fd)?;
        Ok(State {
            activity,
            registers: fd.get_regs()?,
            special: fd.get_sregs()?,
            extended,
            extended_rest,
            extended_control: fd.get_xcrs()?,
            debug: fd.get_debug_regs()?,
            apic: fd.get_lapic()?,
            // The list has some that this guest lacks.
            msrs: msrs.iter().filter_map(|&index| Some((index, get_msr(&fd, index)?))).collect(),
            events: fd.get_vcpu_events()?,
        })
    }

    /// In an order in which no step undoes an earlier one.
    pub fn restore(&self, state: &State) -> io::Result<()> {
        let fd = self.lock();
        fd.set_mp_state(state.activity)?;
        fd.set_regs(&state.registers)?;
        fd.set_sregs(&state.special)?;
        self.xsave.restore(&fd, &state.extended, &state.extended_rest)?;
        fd.set_xcrs(&state.extended_control)?;
        fd.set_debug_regs(&state.debug)?;
        fd.set_lapic(&state.apic)?;
        // Some cannot be written, and those have not changed.
        let mut changed = state.msrs.iter().filter(|(index, data)| get_msr(&fd, *index) != Some(*data));
        changed.try_for_each(|(index, data)| set_msr(&fd, *index, *data))?;
        Ok(fd.set_vcpu_events(&state.events)?)
    }

    fn lock(&self) -> MutexGuard<'_, VcpuFd> {
        self.fd.lock().expect("a panic ends the monitor")
    }
}

fn get_msr(fd: &VcpuFd, index: u32) -> Option<u64> {
    let mut msrs = one_msr(index, 0);
    (fd.get_msrs(&mut msrs) == Ok(1)).then(|| msrs.as_slice()[0].data)
}

fn set_msr(fd: &VcpuFd, index: u32, data: u64) -> io::Result<()> {
    match fd.set_msrs(&one_msr(index, data))? {
        1 => Ok(()),
        _ => Err(io::Error::other(format!("KVM refuses {data:#x} for register {index:#x}"))),
    }
}

fn one_msr(index: u32, data: u64) -> Msrs {
    Msrs::from_entries(&[kvm_msr_entry { index, data, ..Default::default() }]).expect("one entry fits")
}
