//! What a kernel is given to boot with, under either accelerator.

use std::io::{self, Write};

use cpio::newc::{Builder, trailer};
use dsec_proto::guest::PRIVILEGED_OPTION;

use crate::spec::Shape;

/// A panic reboots at once, through the keyboard controller, and a reboot ends the VM.
pub fn command_line(shape: &Shape) -> String {
    format!(
        "console=ttyS0 quiet panic=-1 reboot=k {}",
        if shape.is_privileged { PRIVILEGED_OPTION } else { "" }
    )
}

/// The agent as `/init`. The kernel's own initramfs has `/dev/console`.
pub fn initramfs(agent: &[u8]) -> io::Result<Vec<u8>> {
    let size = u32::try_from(agent.len()).map_err(io::Error::other)?;
    let mut init = Builder::new("init").ino(1).nlink(1).mode(libc::S_IFREG | 0o500).write(Vec::new(), size);
    init.write_all(agent)?;
    trailer(init.finish()?)
}
