//! The same guest under QEMU's TCG, for hosts where KVM does not work. QEMU is the monitor's child.
//!
//! It takes disks only as whole files and has no vsock of its own, so the monitor serves it [`files`] and carries
//! the agent's connections over a serial [`line`]. A snapshot is its migration stream, which is read whole.

pub mod drive;
pub mod files;
pub mod line;
pub mod qmp;
mod wire;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread;

use dsec_image::disk::Disk;
use dsec_linux::net::LINK_MAC;
use dsec_linux::{Context, Result};
use dsec_proto::guest::SERIAL_OPTION;
use rustix::io::FdFlags;
use serde_json::json;

use self::drive::Drive;
use self::files::Files;
use self::qmp::Qmp;
use self::wire::Wire;
use crate::machine::{Machine, Resources, Source};
use crate::socket::pair;
use crate::spec::{LayersOn, Shape};
use crate::{boot, console, jail};

pub const PROGRAM: &str = "qemu-system-x86_64";
pub const COMMON_OPTIONS: &str = "-nodefaults -no-user-config -display none -S \
    -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
pub const EMULATED_CPU: &str = "max,la57=off,svm=off";

pub struct QemuMachine {
    qmp: Qmp,
    disk: Drive,
    wire: Arc<Wire>,
}

impl QemuMachine {
    pub fn start(resources: Resources) -> Result<Self> {
        let Resources { launch, source, layers, disk, agent_listener, mut console } = resources;
        let (boot, stream) = match source {
            Source::Boot { kernel, initramfs } => (Some((kernel, initramfs)), None),
            Source::Restore { mut memory, .. } => (None, memory.pop()),
        };
        let disk = Drive::new(disk);
        let files = Files { disk: disk.clone(), layers, window_bytes: launch.shape.window_bytes, boot };
        let (mount, serve_files) = files.mount()?;
        jail::isolate().and_then(|()| jail::enter_with_programs(&launch.confinement, &[]))?;
        thread::spawn(serve_files);

        let ((qmp, for_qmp), (agent, for_agent), (mut serial, for_serial)) = (pair()?, pair()?, pair()?);
        let (wire, for_wire) = UnixDatagram::pair().step("make a socket pair")?;
        let inherited =
            [mount.as_fd(), for_qmp.as_fd(), for_agent.as_fd(), for_serial.as_fd(), for_wire.as_fd()];
        pass_on(&inherited)?;
        let mut qemu = command(&launch.shape, stream.is_some(), inherited.map(|fd| fd.as_raw_fd()));
        let mut qemu = qemu.spawn().step(format_args!("run {PROGRAM}"))?;
        drop((mount, for_qmp, for_agent, for_serial, for_wire));

        thread::spawn(move || {
            let _ = io::copy(&mut serial, &mut console);
            match qemu.wait() {
                Ok(status) if !status.success() => console::end(format_args!("QEMU has ended with {status}")),
                _ => console::end(console::GUEST_ENDED),
            }
        });
        let mut qmp = Qmp::new(qmp);
        qmp.prepare().step("set up QEMU")?;
        stream.map_or(Ok(()), |stream| qmp.load(stream)).step("restore the guest")?;
        qmp.run("cont", json!({})).step("start the guest")?;
        line::carry(agent_listener, agent).step("carry the agent's connections")?;
        Ok(Self { qmp, disk, wire: Wire::new(wire) })
    }
}

impl Machine for QemuMachine {
    fn freeze(&mut self) -> Result<()> {
        self.qmp.run("stop", json!({})).map(drop).step("stop the guest")
    }

    fn save(&mut self, memory: File, _: File) -> Result<Vec<usize>> {
        self.qmp.save(memory).map(|()| Vec::new()).step("write the guest's memory")
    }

    fn with_disk(&mut self, change: &mut dyn FnMut(&mut Disk)) {
        change(&mut self.disk.change())
    }

    fn thaw(&mut self) -> Result<()> {
        self.qmp.run("cont", json!({})).map(drop).step("let the guest run")
    }

    fn attach_tap(&mut self, tap: OwnedFd) -> Result<()> {
        self.wire.attach(tap.into());
        Ok(())
    }
}

/// Lets QEMU inherit these. The monitor starts no other program.
pub fn pass_on(fds: &[BorrowedFd]) -> Result<()> {
    fds.iter().try_for_each(|fd| rustix::io::fcntl_setfd(fd, FdFlags::empty())).step("start QEMU")
}

fn command(shape: &Shape, is_restore: bool, [files, qmp, agent, serial, wire]: [i32; 5]) -> Command {
    let Shape { memory_bytes, vcpus, window_bytes, .. } = *shape;
    let (files, mac) =
        (format!("/proc/self/fd/{files}"), LINK_MAC.map(|byte| format!("{byte:02x}")).join(":"));
    let drive = |name| {
        format!("-drive file={files}/{name},format=raw,if=none,id={name},cache=unsafe,file.locking=off")
    };
    let mut words = format!(
        "{COMMON_OPTIONS} -no-reboot \
         -machine pc,smm=off,vmport=off,mem-merge=off -accel tcg,tb-size=128 -cpu {EMULATED_CPU} -smp {vcpus} \
         -m {memory_bytes}B,slots=1,maxmem={}B \
         -chardev socket,id=qmp,fd={qmp} -mon chardev=qmp,mode=control \
         -chardev socket,id=serial,fd={serial} -serial chardev:serial \
         -chardev socket,id=agent,fd={agent} -device virtio-serial,max_ports=2 -device virtserialport,chardev=agent \
         -netdev socket,id=wire,fd={wire} -device virtio-net,netdev=wire,mac={mac},romfile= \
         -device virtio-rng {} -device virtio-blk,drive=disk ",
        memory_bytes + window_bytes,
        drive("disk"),
    );
    words += &match shape.layers_on {
        LayersOn::Pmem => format!(
            "-object memory-backend-file,id=window,mem-path={files}/window,size={window_bytes},share=on,readonly=on \
             -device virtio-pmem-pci,memdev=window"
        ),
        LayersOn::Block => drive("window") + ",readonly=on -device virtio-blk,drive=window",
    };
    if shape.reclaims {
        words += " -device virtio-balloon,free-page-reporting=on";
    }
    let mut command = Command::new(PROGRAM);
    command.args(words.split_whitespace()).current_dir("/").stdin(Stdio::null());
    if is_restore {
        // `-kernel` adds that, and the stream has it.
        command.args(["-incoming", "defer", "-option-rom", "pvh.bin"]);
    } else {
        command.args(["-kernel", &format!("{files}/kernel"), "-initrd", &format!("{files}/initramfs")]);
        // An emulated processor does not speculate.
        let line = format!("{} no_timer_check mitigations=off {SERIAL_OPTION}", boot::command_line(shape));
        command.args(["-append", &line]);
    }
    command
}
