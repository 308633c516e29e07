//! The Unix sockets of a monitor.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use dsec_linux::{Context, Result};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

pub fn new(kind: SocketType) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?)
}

pub fn pair() -> Result<(UnixStream, UnixStream)> {
    UnixStream::pair().step("make a socket pair")
}

pub fn listen(path: &Path, kind: SocketType) -> Result<OwnedFd> {
    let listen = || -> io::Result<_> {
        let socket = new(kind)?;
        // A VM that was paused has left its socket.
        fs::remove_file(path)
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        at_address(path, |address| rustix::net::bind(&socket, address))?;
        rustix::net::listen(&socket, i32::MAX)?;
        Ok(socket)
    };
    listen().step(format_args!("listen at {path:?}"))
}

pub fn connect(socket: impl AsFd, path: &Path) -> io::Result<()> {
    at_address(path, |address| rustix::net::connect(socket, address))
}

/// Names a socket through its folder's descriptor, since an address must be short and `path` need not be.
fn at_address(path: &Path, act: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<()>) -> io::Result<()> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    let folder = File::open(folder)?;
    Ok(act(&SocketAddrUnix::new(Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name))?)?)
}
