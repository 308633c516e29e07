//! A full VM on the host. All of it blocks.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use dsec_linux::{Context, Error};
use dsec_proto::message::Create;
use dsec_proto::{Code, Fault, Result};
use dsec_sched::spec::SandboxSpec;
use dsec_vmm::full::{self, Hardware, Launch, ublk};
use dsec_vmm::probe;
use dsec_vmm::spec::{Accelerator, MAX_MEMORY_BYTES, MIN_MEMORY_BYTES};

use crate::backend::vm::{Life, RUNNING, Resources, host_limits, vcpus};
use crate::config::Settings;
use dsec_proto::limits::within;

const MAX_READY_TEXT_BYTES: usize = 1024;

/// For QEMU, the guest's screen and the monitor.
const QEMU_BYTES: u64 = 384 << 20;
const EMULATOR_BYTES: u64 = 1 << 30;

/// Checks what only a full VM takes, or only it does not.
pub fn check(request: &Create) -> Result<()> {
    let boot = request.boot.as_deref().cloned().unwrap_or_default();
    let needs_layers = [
        ("workspace", request.workspace.is_some()),
        ("toolkits", request.toolkits.iter().flatten().count() > 0),
        ("protected_paths", request.protected_paths.iter().flatten().count() > 0),
        ("worker", request.worker),
    ];
    let needs_agent = [
        ("env", !request.env.is_empty()),
        ("workdir", request.workdir.is_some()),
        ("init_user", request.user.is_some()),
        ("pids_limit", request.pids_limit.is_some()),
    ];
    if let Some((name, _)) = needs_layers.iter().find(|(_, is_given)| *is_given) {
        return Err(Fault::invalid(format!("a full VM takes no {name}")));
    }
    if let Some((name, _)) = needs_agent.iter().find(|(_, is_given)| *is_given && boot.without_agent) {
        return Err(Fault::invalid(format!("a full VM without the agent takes no {name}")));
    }
    within("ready_port", boot.ready_port.unwrap_or(1), 1..=u16::MAX)?;
    within("the length of ready_text", boot.ready_text.map_or(1, |text| text.len()), 1..=MAX_READY_TEXT_BYTES)
        .map(drop)
}

/// The machine that a sandbox calls for, if this node can run it.
pub fn hardware(settings: &Settings, spec: &SandboxSpec) -> Result<Hardware> {
    let refusal =
        |why: String| Fault::new(Code::Unsupported, format!("this node cannot run the full VM: {why}"));
    static HAS_QEMU: OnceLock<()> = OnceLock::new();
    if HAS_QEMU.get().is_none() {
        probe::emulator().map_err(|error| refusal(error.to_string()))?;
        let _ = HAS_QEMU.set(());
    }
    let accelerator = match probe::kvm() {
        Ok(()) => Accelerator::Kvm,
        Err(_) if settings.microvm.allow_emulation => Accelerator::Emulated,
        Err(why) => return Err(refusal(format!("{why}; `dsec serve --allow-emulation` does without it"))),
    };
    let find_uefi = || full::find_uefi().ok_or_else(|| refusal("UEFI needs the package ovmf".into()));
    let memory_mb = MIN_MEMORY_BYTES >> 20..=MAX_MEMORY_BYTES >> 20;
    Ok(Hardware {
        accelerator,
        memory_bytes: within("a full VM's memory_limit_mb", spec.memory_limit_mb, memory_mb)? << 20,
        vcpus: vcpus(settings, spec),
        uefi: spec.boot.as_ref().filter(|boot| boot.uefi).map(|_| find_uefi()).transpose()?,
    })
}

/// Turns the machine on.
pub fn start(
    vm: &Resources,
    spec: &SandboxSpec,
    hardware: Hardware,
    layers: Vec<PathBuf>,
) -> dsec_linux::Result<()> {
    let (settings, mut life) = (&vm.settings, vm.lock()?);
    let own_bytes = if hardware.accelerator == Accelerator::Kvm { QEMU_BYTES } else { EMULATOR_BYTES };
    // The guest is not known to hold itself to any limit, so QEMU's work counts against this one.
    vm.create(host_limits(settings, Some(spec), hardware.memory_bytes, own_bytes, 0))?;
    let monitor = full::start(Launch {
        hardware,
        layers,
        max_written_bytes: spec.disk_limit_mb << 20,
        folder: vm.path(RUNNING),
        agent_socket: settings.containers.agent_socket(&vm.name),
        confinement: vm.confinement(),
        orphan_timeout: Duration::from_secs_f64(settings.orphan_timeout_s),
        tag: tag(settings.node_id, vm.placement.permit),
    })?;
    *life = vm.take_in(monitor)?;
    Ok(())
}

/// A connection for calls to the monitor.
pub fn connect(vm: &Resources) -> dsec_linux::Result<UnixStream> {
    let socket = full::connect(&vm.path(RUNNING))?;
    socket.set_nonblocking(true).step("reach the monitor").map(|()| socket)
}

/// A pidfd of the monitor, whose network namespace is the sandbox's.
pub fn monitor(vm: &Resources) -> dsec_linux::Result<OwnedFd> {
    match &*vm.lock()? {
        Life::Running(monitor) => monitor.try_clone().step("find the monitor"),
        _ => Err(Error::new("find the monitor", "there is none")),
    }
}

pub fn remove(vm: &Resources) -> dsec_linux::Result<()> {
    let removed = vm.remove();
    ublk::remove(|found| found == tag(vm.settings.node_id, vm.placement.permit));
    removed
}

/// Removes a node's ublk devices, but for those of the `kept` permits. The other monitors must have been killed.
pub fn sweep_devices(node: u32, kept: &[u32]) {
    ublk::remove(|found| {
        found >> 16 == tag(node, 0) >> 16 && !kept.iter().any(|permit| found == tag(node, *permit))
    });
}

fn tag(node: u32, permit: u32) -> u64 {
    0xd5ec << 48 | u64::from(node) << 16 | u64::from(permit & 0xffff)
}
