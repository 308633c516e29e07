//! What differs between KVM and QEMU. Each takes [`Resources`] and gives a running [`Machine`].
//!
//! A machine runs on threads of its own, while the main thread serves the control socket. Any thread ends the
//! VM, and the process, with [`crate::console::end`].

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use dsec_image::disk::Disk;
use dsec_linux::Result;

use crate::console::Console;
use crate::spec::Launch;
use crate::window::Place;

/// Everything, opened. The process is still root and has one thread. It is in its cgroups, and is the first of
/// a PID namespace, so that its children end with it. The machine enters the [`crate::jail`].
#[derive(Debug)]
pub struct Resources<'a> {
    pub launch: &'a Launch,
    pub source: Source,
    pub layers: Vec<(Place, File)>,
    pub disk: Disk,
    /// It listens already, and does not block.
    pub agent_listener: UnixListener,
    pub console: Console,
}

#[derive(Debug)]
pub enum Source {
    /// The machine adds its own words to [`crate::boot::COMMAND_LINE`].
    Boot { kernel: File, initramfs: Vec<u8> },
    /// `memory` has the files that [`Machine::save`] kept, and then the one that was written.
    Restore { state: File, memory: Vec<File> },
}

pub trait Machine {
    /// Stops the vCPUs and devices. After a failure they run.
    fn freeze(&mut self) -> Result<()>;

    /// Fills two empty files, while it is frozen. Gives the places, among the memory files that it had, of those
    /// that the snapshot needs too. A failure changes nothing.
    fn save(&mut self, memory: File, state: File) -> Result<Vec<usize>>;

    /// Only while it is frozen.
    fn with_disk(&mut self, change: &mut dyn FnMut(&mut Disk));

    /// A failure ends the VM.
    fn thaw(&mut self) -> Result<()>;

    fn attach_tap(&mut self, tap: OwnedFd) -> Result<()>;
}
