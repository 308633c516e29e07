//! Full VMs as the host has them, each in a [`Berth`]. What makes a sandbox of one is in
//! [`crate::sandbox::machine`]. All of it blocks.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use dsec_linux::{Context, Error};
use dsec_proto::message::{Create, SandboxInfo};
use dsec_proto::{Code, Fault, Result};
use dsec_vmm::full::{self, Hardware, Launch, ublk};
use dsec_vmm::probe;
use dsec_vmm::spec::{Accelerator, MAX_MEMORY_BYTES, MIN_MEMORY_BYTES};

use crate::microvm::{Berth, Life, RUNNING, host_limits, vcpus};
use crate::node::Settings;
use crate::sandbox::plan::within;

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
pub fn hardware(settings: &Settings, sandbox: &SandboxInfo) -> Result<Hardware> {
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
        memory_bytes: within("a full VM's memory_limit_mb", sandbox.memory_limit_mb, memory_mb)? << 20,
        vcpus: vcpus(settings, sandbox),
        uefi: sandbox.boot.as_ref().filter(|boot| boot.uefi).map(|_| find_uefi()).transpose()?,
    })
}

/// Turns the machine on.
pub fn start(
    berth: &Berth,
    sandbox: &SandboxInfo,
    hardware: Hardware,
    layers: Vec<PathBuf>,
) -> dsec_linux::Result<()> {
    let (settings, mut life) = (&berth.settings, berth.lock()?);
    let own_bytes = if hardware.accelerator == Accelerator::Kvm { QEMU_BYTES } else { EMULATOR_BYTES };
    // The guest is not known to hold itself to any limit, so QEMU's work counts against this one.
    berth.furnish(host_limits(settings, Some(sandbox), hardware.memory_bytes, own_bytes, 0))?;
    let monitor = full::start(Launch {
        hardware,
        layers,
        max_written_bytes: sandbox.disk_limit_mb << 20,
        folder: berth.path(RUNNING),
        agent_socket: settings.site.agent_socket(&berth.name),
        confinement: berth.confinement(),
        orphan_timeout: Duration::from_secs_f64(settings.orphan_timeout_s),
        tag: tag(settings.node_id, berth.placement.seat),
    })?;
    *life = berth.take_in(monitor)?;
    Ok(())
}

/// A connection for calls to the monitor.
pub fn connect(berth: &Berth) -> dsec_linux::Result<UnixStream> {
    let socket = full::connect(&berth.path(RUNNING))?;
    socket.set_nonblocking(true).step("reach the monitor").map(|()| socket)
}

/// A pidfd of the monitor, whose network namespace is the sandbox's.
pub fn monitor(berth: &Berth) -> dsec_linux::Result<OwnedFd> {
    match &*berth.lock()? {
        Life::Running(monitor) => monitor.try_clone().step("find the monitor"),
        _ => Err(Error::new("find the monitor", "there is none")),
    }
}

pub fn remove(berth: &Berth) -> dsec_linux::Result<()> {
    let removed = berth.remove();
    ublk::remove(|found| found == tag(berth.settings.node_id, berth.placement.seat));
    removed
}

/// Removes a node's ublk devices, but for those of the `kept` seats. The other monitors must have been killed.
pub fn sweep(node: u32, kept: &[u32]) {
    ublk::remove(|found| {
        found >> 16 == tag(node, 0) >> 16 && !kept.iter().any(|seat| found == tag(node, *seat))
    });
}

fn tag(node: u32, seat: u32) -> u64 {
    0xd5ec << 48 | u64::from(node) << 16 | u64::from(seat & 0xffff)
}
