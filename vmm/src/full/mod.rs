//! A full VM: a stock disk under QEMU, with firmware, a screen and a network card.
//!
//! ```text
//!           ┌ monitor: jailed, and alive for as long as the sandbox is ─────────────────┐
//! engine ───┼─ calls ─▶ QMP ──▶ ┌ QEMU ───────┐ ── ublk, or FUSE ─▶ layered disk ───────┼─▶ the cache
//! engine ───┼─ serial line ───▶ │ guest agent │ ── its own TCP/IP ─▶ sockets ─▶ eth0 ───┼─▶ the filter
//!           │                   └─────────────┘                                         │
//!           └───────────────────────────────────────────────────────────────────────────┘
//! ```
//!
//! QEMU ends at a pause, and when the guest halts. The monitor has the disk, the console and the network
//! namespace, so those last. It answers the engine in the wire protocol, and clients' calls pass straight through.

mod command;
mod keyboard;
mod machine;
mod ports;
mod screen;
mod serial;
mod serve;
mod spec;
pub mod ublk;

use std::convert::Infallible;
use std::fs::File;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use dsec_image::disk::Disk;
use dsec_linux::channel::Channel;
use dsec_linux::{Context, Error, Result};
use rustix::net::SocketType;
use rustix::process::Pid;

use self::command::Attachment;
use self::machine::{Machine, Resources};
use crate::console::Console;
use crate::control::{self, Progress, StartRequest};
use crate::qemu::drive::Drive;
use crate::qemu::files::Files;
use crate::socket::{self, listen};
use crate::spec::Accelerator;
use crate::{folder, jail};

pub use self::command::find_uefi;
pub use self::spec::{Hardware, Launch};

/// Returns once the machine is on. The monitor is then the caller's child, to be ended with `SIGKILL`.
pub fn start(launch: Launch) -> Result<Pid> {
    folder::recreate(&launch.folder)?;
    control::run_monitor(&StartRequest::Full(launch))
}

/// A connection for calls to the monitor, which takes the place of any earlier one.
pub fn connect(folder: &Path) -> Result<UnixStream> {
    let connect = |socket| {
        socket::connect(&socket, &folder.join(folder::CONTROL))?;
        Ok(UnixStream::from(socket))
    };
    socket::new(SocketType::STREAM).and_then(connect).step("reach the monitor")
}

pub(crate) fn run_vm(engine: &Channel, launch: Launch) -> Result<Infallible> {
    let Launch { hardware, folder, confinement, .. } = &launch;
    let calls = UnixListener::from(listen(&folder.join(folder::CONTROL), SocketType::STREAM)?);
    let agent_listener = UnixListener::from(listen(&launch.agent_socket, SocketType::STREAM)?);
    let create = |name| File::create_new(folder.join(name)).step(format_args!("create the VM's {name}"));
    let (snapshot, console) = (create("snapshot")?, Console::create(folder)?);
    let layers =
        launch.layers.iter().map(|path| File::open(path).step(format_args!("open the layer {path:?}")));
    let disk =
        Disk::open_shared(layers.collect::<Result<Vec<_>>>()?, create("top")?, launch.max_written_bytes);
    let drive = Drive::new(disk.map_err(|error| Error::new("open the disk", error.to_string()))?);

    jail::isolate()?;
    dsec_linux::net::raise_loopback()?;
    let mut devices = if hardware.accelerator == Accelerator::Kvm { vec!["/dev/kvm"] } else { Vec::new() };
    // Also where the kernel has ublk, but has no device left.
    let attachment = match ublk::serve(&drive, launch.tag, confinement) {
        Ok(path) => {
            devices.push(&path);
            jail::enter_with_programs(confinement, &devices)?;
            Attachment::Ublk(path)
        }
        Err(_) => {
            let files = Files { disk: drive.clone(), layers: Vec::new(), window_bytes: 0, boot: None };
            let (mount, serve) = files.mount()?;
            jail::enter_with_programs(confinement, &devices)?;
            std::thread::spawn(serve);
            Attachment::Fuse(mount)
        }
    };
    let machine = Machine::start(Resources {
        hardware: hardware.clone(),
        drive,
        attachment,
        snapshot,
        console,
        agent_listener,
    })?;
    engine.send(&Progress::Running, &[]).step("answer the engine")?;
    serve::run(machine, calls, launch.orphan_timeout)
}
