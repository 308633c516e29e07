//! The machine that QEMU is asked for. Its devices are those for which stock Linux and Android have drivers.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use dsec_linux::mount::Mount;
use dsec_proto::guest::PORT_NAME;

use super::{Hardware, ublk};
use crate::qemu::{COMMON_OPTIONS, EMULATED_CPU, PROGRAM};
use crate::spec::Accelerator;

/// What the guest sees by DHCP. Like the links' own range, it is set aside for benchmarks, and so hides no real host.
const NETWORK: &str = "198.18.0.0/24";

/// Where distributions put firmware that has its variables in the same file.
const UEFI: [&str; 3] =
    ["/usr/share/ovmf/OVMF.fd", "/usr/share/edk2/ovmf/OVMF.stateless.fd", "/usr/share/edk2/x64/OVMF.4m.fd"];

pub fn find_uefi() -> Option<PathBuf> {
    UEFI.iter().find_map(|path| Path::new(path).canonicalize().ok())
}

/// How QEMU reaches the disk.
#[derive(Debug)]
pub enum Attachment {
    Ublk(String),
    Fuse(Mount),
}

/// QEMU's ends of its sockets.
pub struct Sockets {
    pub commands: RawFd,
    pub events: RawFd,
    pub serial: RawFd,
    pub agent: RawFd,
}

/// `model` is `q35`, or the version of that which a snapshot needs.
pub fn command(hardware: &Hardware, model: &str, disk: (&Attachment, u64), sockets: Sockets) -> Command {
    let (Hardware { memory_bytes, vcpus, .. }, Sockets { commands, events, serial, agent }) =
        (hardware, sockets);
    let processor = match hardware.accelerator {
        Accelerator::Kvm => "-accel kvm -cpu host,vmx=off,svm=off".to_owned(),
        // On several threads, QEMU before 8.1 now and then runs code that a kernel is patching.
        Accelerator::Emulated => format!("-accel tcg,tb-size=256,thread=single -cpu {EMULATED_CPU}"),
    };
    let file = match disk {
        (Attachment::Ublk(path), bytes) => format!(
            "offset={},size={bytes},cache.direct=on,file.driver=host_device,file.filename={path}",
            ublk::MARGIN_BYTES
        ),
        (Attachment::Fuse(mount), _) => {
            format!("file.driver=file,file.filename=/proc/self/fd/{}/disk", mount.as_fd().as_raw_fd())
        }
    };
    // With `graphics=off` the screen stays, and the BIOS also writes to the serial console.
    let words = format!(
        "{COMMON_OPTIONS} -machine {model},graphics=off,smm=off,vmport=off,mem-merge=off {processor} \
         -smp {vcpus} -m {memory_bytes}B -global ICH9-LPC.disable_s3=1 -action shutdown=pause,panic=pause \
         -chardev socket,id=commands,fd={commands} -mon chardev=commands,mode=control \
         -chardev socket,id=events,fd={events} -mon chardev=events,mode=control \
         -chardev socket,id=serial,fd={serial} -serial chardev:serial \
         -vga std -device qemu-xhci -device usb-tablet -device pvpanic \
         -blockdev node-name=disk,driver=raw,discard=unmap,cache.no-flush=on,{file},file.locking=off \
         -device virtio-blk,drive=disk,bootindex=0,werror=report,rerror=report \
         -netdev user,id=net,net={NETWORK} -device virtio-net,netdev=net,romfile= \
         -chardev socket,id=agent,fd={agent} -device virtio-serial,max_ports=2 \
         -device virtserialport,id=agent,chardev=agent,name={PORT_NAME} \
         -device virtio-rng -device virtio-balloon,free-page-reporting=on"
    );
    let mut command = Command::new(PROGRAM);
    command.args(words.split_whitespace()).current_dir("/").stdin(Stdio::null());
    if let Some(firmware) = &hardware.uefi {
        command.arg("-bios").arg(firmware);
    }
    command
}
