//! The files by which the agent and a session's shell talk, as a shell cannot be handed a descriptor.
//!
//! They are in a file system of the agent's own, which the sandbox sees read-only. So no command can put
//! anything at a path that the agent opens, and a FIFO can still be written to.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use dsec_linux::mount::{Filesystem, Mount, READ_ONLY};
use dsec_proto::{Fault, Result};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Uid};

use crate::outside;
use crate::owner::with_known_ids;
use crate::pipe::Pipe;
use crate::process::exhausted;
use crate::streams::{Input, Output, Streams};

pub const MOUNT_POINT: &str = dsec_sandbox::parking::SESSIONS;

/// Made anew for each command, so that a service's later output goes to no other command.
const STREAMS: [&str; 3] = ["stdin", "stdout", "stderr"];

#[derive(Debug)]
pub struct Folders(Rc<Views>);

/// What stays open is opened where the sandbox sees it, since a dump finds files by their paths.
#[derive(Debug)]
struct Views {
    shown: Mount,
    writable: Mount,
}

/// A session's folder, which only its shell's user can enter.
#[derive(Debug)]
pub struct Folder {
    views: Rc<Views>,
    name: String,
    /// Where the shell finds it.
    pub path: String,
    pub begin: Text,
    pub end: Text,
    pub script: Text,
    pub reports: Pipe,
}

/// A file for the shell to run.
#[derive(Debug)]
pub struct Text {
    views: Rc<Views>,
    path: String,
}

/// Further descriptors on a command's streams.
#[derive(Debug)]
pub struct Ends {
    /// Opening a FIFO waits for a writer, so this one stays until the shell has opened it.
    pub input: Option<OwnedFd>,
    /// Readers, without which a cancelled call would end the shell by `SIGPIPE`.
    outputs: [OwnedFd; 2],
}

impl Folders {
    pub fn mount() -> Result<Self> {
        let mount = || -> dsec_linux::Result<Views> {
            let files = Filesystem::pseudo("tmpfs")?.set("mode", "0711")?.set("uid", 0)?.set("gid", 0)?;
            let shown = files.mount(READ_ONLY)?;
            // It is never writable there while a command runs, or that could keep hold of it from that moment.
            shown.attach(MOUNT_POINT)?;
            Ok(Views { writable: shown.writable_view()?, shown })
        };
        let views = mount().map_err(Fault::internal)?;
        outside::label("sessions", &views.writable);
        outside::label("sessions as shown", &views.shown);
        Ok(Self(views.into()))
    }

    pub fn create(&self, number: u64) -> Result<Folder> {
        let (Self(views), name) = (self, number.to_string());
        let create = || -> io::Result<Folder> {
            fs::mkdirat(&views.writable, &name, Mode::RWXU)?;
            let text = |file| {
                let path = format!("{name}/{file}");
                open(&views.writable, &path, OFlags::CREATE).map(|_| Text { views: views.clone(), path })
            };
            let (begin, end, script) = (text("begin")?, text("end")?, text("script")?);
            let reports = Pipe::new(views.make_fifo(&format!("{name}/report"), OFlags::RDWR)?)?;
            let path = format!("{MOUNT_POINT}/{name}");
            Ok(Folder { views: views.clone(), name, path, begin, end, script, reports })
        };
        with_known_ids(create).map_err(exhausted)
    }
}

impl Views {
    /// Any user that has it open may open it again, as `echo > /dev/stderr` does.
    fn make_fifo(&self, path: &str, flags: OFlags) -> io::Result<OwnedFd> {
        fs::mknodat(&self.writable, path, FileType::Fifo, Mode::empty(), 0)?;
        fs::chmodat(&self.writable, path, Mode::from_raw_mode(0o666), AtFlags::empty())?;
        open(&self.shown, path, flags)
    }
}

impl Folder {
    pub fn give_to(&self, uid: u32) -> Result<()> {
        fs::chownat(&self.views.writable, &self.name, Some(Uid::from_raw(uid)), None, AtFlags::empty())
            .map_err(Fault::internal)
    }

    fn path_of(&self, file: &str) -> String {
        format!("{}/{file}", self.name)
    }

    /// Lays out a command's script and streams.
    pub fn prepare(&self, script: &str, with_input: bool) -> Result<(Streams, Ends)> {
        self.script.replace(script)?;
        let pair = |name, flags| -> io::Result<_> {
            let path = self.path_of(name);
            Ok((self.views.make_fifo(&path, flags)?, open(&self.views.shown, &path, OFlags::WRONLY)?))
        };
        let make = || -> io::Result<_> {
            let [stdin, stdout, stderr] = STREAMS;
            let input = with_input.then(|| pair(stdin, OFlags::RDWR)).transpose()?;
            let (stdout, stderr) = (pair(stdout, OFlags::RDONLY)?, pair(stderr, OFlags::RDONLY)?);
            let outputs = [stdout.0.try_clone()?, stderr.0.try_clone()?];
            Ok((input.unzip(), stdout, stderr, outputs))
        };
        let ((input, writer), stdout, stderr, outputs) =
            with_known_ids(make).inspect_err(|_| self.clear()).map_err(exhausted)?;
        let (stdin, stdout, stderr) = (Input::new(writer)?, Output::new(stdout)?, Some(Output::new(stderr)?));
        Ok((Streams { stdin, stdout, stderr }, Ends { input, outputs }))
    }

    /// Adds to the command's error output, in place of a shell that could not start.
    pub fn append_error(&self, text: &[u8], is_merged: bool) -> Result<()> {
        let path = self.path_of(STREAMS[if is_merged { 1 } else { 2 }]);
        let stderr = open(&self.views.shown, &path, OFlags::WRONLY).map_err(exhausted)?;
        rustix::io::write(stderr, text).map(drop).map_err(Fault::internal)
    }

    /// Removes what [`Self::prepare`] laid out.
    pub fn clear(&self) {
        let _ = self.script.replace("");
        self.remove(&STREAMS);
    }

    fn remove(&self, names: &[&str]) {
        for name in names {
            let _ = fs::unlinkat(&self.views.writable, self.path_of(name), AtFlags::empty());
        }
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        self.remove(&["begin", "end", "script", "report"]);
        let _ = fs::unlinkat(&self.views.writable, &self.name, AtFlags::REMOVEDIR);
    }
}

impl Text {
    pub fn replace(&self, text: &str) -> Result<()> {
        let write = || {
            let mut file = File::from(open(&self.views.writable, &self.path, OFlags::WRONLY)?);
            file.write_all(text.as_bytes()).and_then(|()| file.set_len(text.len() as u64))
        };
        write().map_err(exhausted)
    }
}

impl Ends {
    /// Takes over the reading from a caller that has gone.
    pub fn discard_output(&self) {
        self.outputs
            .iter()
            .flat_map(|reader| reader.try_clone().and_then(Pipe::new))
            .for_each(Pipe::discard_rest);
    }
}

fn open(directory: impl std::os::fd::AsFd, name: &str, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(fs::openat(directory, name, flags | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::from_raw_mode(0o644))?)
}
