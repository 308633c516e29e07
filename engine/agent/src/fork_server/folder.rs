//! A call's work folder. Init touches it only while no process of the call is alive.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use dsec_linux::Context;
use dsec_proto::limits::CHUNK_BYTES;
use dsec_proto::message::{Part, PartKind, Stream};
use dsec_proto::{Fault, Result};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::frames::Frames;
use super::unavailable;

pub const PATH: &str = "/fncall";

/// Makes it, and enters it.
pub fn create() -> dsec_linux::Result<()> {
    fs::create_dir_all(PATH).and_then(|()| std::env::set_current_dir(PATH)).step("make the work folder")
}

/// The engine has checked that `path` stays inside. Files are executable, so that a call can bring a script.
pub fn create_file(path: &str) -> Result<File> {
    let parents = Path::new(path).parent().map_or(Ok(()), fs::create_dir_all);
    parents.and_then(|()| File::options().write(true).create_new(true).mode(0o755).open(path)).map_err(
        |error| match Errno::from_io_error(&error) {
            Some(Errno::EXIST | Errno::NOTDIR | Errno::NAMETOOLONG) => {
                Fault::invalid(format!("files: cannot create '{path:.256}': {error}"))
            }
            _ => unavailable(error),
        },
    )
}

/// Sends nothing if the call left no regular file at `path`, or a link into `/proc` or `/dev`.
pub fn fetch(path: String, engine: &mut Frames) -> Result<()> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
    let whole = Path::new(PATH).join(&path);
    let mut file = match rustix::fs::openat2(CWD, whole, flags, Mode::empty(), ResolveFlags::NO_XDEV) {
        Ok(file) => File::from(file),
        Err(errno @ (Errno::NOMEM | Errno::NFILE | Errno::IO)) => return Err(unavailable(errno)),
        Err(_) => return Ok(()),
    };
    if !file.metadata().map_err(unavailable)?.is_file() {
        return Ok(());
    }
    engine.send(Part { kind: PartKind::File, path: Some(path) })?;
    let mut bytes = vec![0; CHUNK_BYTES];
    loop {
        match file.read(&mut bytes).map_err(unavailable)? {
            0 => return Ok(()),
            length => engine.send_bytes(Stream::Data, &bytes[..length])?,
        }
    }
}
