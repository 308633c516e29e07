//! The devices at their addresses, and the thread that serves them.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, MutexGuard};

use dsec_image::disk::Disk;
use dsec_linux::{Context, Error, Result};
use dsec_proto::guest::AGENT_PORT;
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::gate::Gate;
use super::layout;
use crate::console::{self, Console};
use crate::spec::{LayersOn, Shape};
use crate::virtio::{
    self, Balloon, Block, DOORBELL_OFFSET, Device, Entropy, Fault, MMIO_BYTES, Memory, Mmio, Net, Pmem, Vsock,
};
use crate::window::Place;

const SERIAL_PORT: u16 = 0x3f8;
const SERIAL_LINE: u32 = 4;
/// Each virtio device has the next.
const FIRST_LINE: u32 = 5;
/// The keyboard controller's, by which `reboot=k` asks for a reset.
const RESET: (u16, u8) = (0x64, 0xfe);

/// The serial port's registers that its driver sets once: interrupts, line and modem.
const SERIAL_SETTINGS: [u8; 3] = [1, 3, 4];

pub struct Backends {
    pub disk: Disk,
    pub layers: Vec<(Place, File)>,
    pub agent_listener: UnixListener,
    pub console: Console,
}

pub struct Bus {
    serial: Mutex<Serial<Line, NoEvents, Console>>,
    /// In the order of their addresses, with the two below.
    devices: Vec<Arc<Mmio>>,
    pub disk: Arc<Mmio<Block>>,
    pub net: Arc<Mmio<Net>>,
}

#[derive(Serialize, Deserialize)]
pub struct State {
    serial: [u8; SERIAL_SETTINGS.len()],
    devices: Vec<virtio::State>,
}

struct Line(EventFd);

impl Trigger for Line {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

impl Bus {
    pub fn new(vm: &VmFd, shape: &Shape, memory: &Arc<Memory>, backends: Backends) -> Result<Self> {
        let line = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).step("make an eventfd")?;
        vm.register_irqfd(&line, SERIAL_LINE).step("wire the serial port")?;
        let bus = Self::assemble(shape, memory, backends, Line(line)).map_err(failed("make a device"))?;
        for (address, line, device) in bus.places() {
            let doorbell = IoEventAddress::Mmio(address + DOORBELL_OFFSET);
            vm.register_ioevent(device.doorbell(), &doorbell, NoDatamatch)
                .and_then(|()| vm.register_irqfd(device.interrupt(), line))
                .step("wire a device")?;
        }
        Ok(bus)
    }

    fn assemble(shape: &Shape, memory: &Arc<Memory>, backends: Backends, line: Line) -> Result<Self, Fault> {
        fn plug<D: Device>(device: D, memory: &Arc<Memory>) -> Result<Arc<Mmio<D>>, Fault> {
            Mmio::new(device, memory.clone()).map(Arc::new)
        }
        let Backends { disk, layers, agent_listener, console } = backends;
        let (disk, net) = (plug(Block::new(disk)?, memory)?, plug(Net::default(), memory)?);
        let window: Arc<Mmio> = match shape.layers_on {
            LayersOn::Pmem => {
                plug(Pmem { start: layout::window(shape.memory_bytes), bytes: shape.window_bytes }, memory)?
            }
            LayersOn::Block => {
                let files = layers.into_iter().map(|(place, file)| (place.offset, file)).collect();
                plug(Block::side_by_side(files, shape.window_bytes)?, memory)?
            }
        };
        let vsock = plug(Vsock::new(agent_listener, AGENT_PORT)?, memory)?;
        let mut devices: Vec<Arc<Mmio>> =
            vec![disk.clone(), window, vsock, net.clone(), plug(Entropy, memory)?];
        if shape.reclaims {
            devices.push(plug(Balloon, memory)?);
        }
        Ok(Self { serial: Serial::new(line, console).into(), devices, disk, net })
    }

    /// For the kernel's command line.
    pub fn describe(&self) -> String {
        let describe = |(address, line, _)| format!("virtio_mmio.device={MMIO_BYTES}@{address:#x}:{line}");
        self.places().map(describe).collect::<Vec<_>>().join(" ")
    }

    pub fn run(self: Arc<Self>, gate: Arc<Gate>) -> Result<()> {
        let serve = move || {
            let mut watched: Vec<_> =
                self.devices.iter().map(|device| PollFd::new(device, PollFlags::IN)).collect();
            loop {
                if poll(&mut watched, None).is_ok() {
                    let ready =
                        self.devices.iter().zip(&watched).filter(|(_, seen)| !seen.revents().is_empty());
                    gate.pass(|| {
                        ready.for_each(|(device, _)| device.serve().unwrap_or_else(|why| console::end(why)))
                    });
                }
            }
        };
        std::thread::Builder::new().name("devices".into()).spawn(serve).map(drop).step("start the devices")
    }

    pub fn quiesce(&self) {
        self.devices.iter().for_each(|device| device.quiesce().unwrap_or_else(|why| console::end(why)));
    }

    pub fn state(&self) -> State {
        let serial = SERIAL_SETTINGS.map(|register| self.serial().read(register));
        State { serial, devices: self.devices.iter().map(|device| device.state()).collect() }
    }

    pub fn restore(&self, state: &State) -> Result<()> {
        for (register, value) in SERIAL_SETTINGS.into_iter().zip(state.serial) {
            let _ = self.serial().write(register, value);
        }
        let mut saved = self.devices.iter().zip(&state.devices);
        saved.try_for_each(|(device, state)| device.restore(state)).map_err(failed("restore the devices"))
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(serial_register(port).map_or(0, |register| self.serial().read(register)));
    }

    pub fn write_port(&self, port: u16, data: &[u8]) {
        match (serial_register(port), data) {
            (Some(register), [byte]) => _ = self.serial().write(register, *byte),
            (None, [byte]) if (port, *byte) == RESET => console::end(console::GUEST_ENDED),
            _ => {}
        }
    }

    pub fn read(&self, address: u64, data: &mut [u8]) {
        match self.device_at(address) {
            Some(device) => device.read(address % MMIO_BYTES, data),
            None => data.fill(0),
        }
    }

    /// A write to the window comes here too, and is lost.
    pub fn write(&self, address: u64, data: &[u8]) {
        if let Some(device) = self.device_at(address) {
            device.write(address % MMIO_BYTES, data);
        }
    }

    /// Each device, with its address and its interrupt.
    fn places(&self) -> impl Iterator<Item = (u64, u32, &Arc<Mmio>)> {
        let place =
            |(index, device)| (layout::DEVICES + MMIO_BYTES * u64::from(index), FIRST_LINE + index, device);
        (0..).zip(&self.devices).map(place)
    }

    fn device_at(&self, address: u64) -> Option<&Arc<Mmio>> {
        self.devices.get(usize::try_from(address.checked_sub(layout::DEVICES)? / MMIO_BYTES).ok()?)
    }

    fn serial(&self) -> MutexGuard<'_, Serial<Line, NoEvents, Console>> {
        self.serial.lock().expect("a panic ends the monitor")
    }
}

fn serial_register(port: u16) -> Option<u8> {
    u8::try_from(port.checked_sub(SERIAL_PORT)?).ok().filter(|register| *register < 8)
}

fn failed(step: &'static str) -> impl FnOnce(Fault) -> Error {
    move |fault| Error::new(step, fault.to_string())
}
