//! The first process of a call container. When it exits, the kernel ends all that the call has left.
//!
//! It answers `Done` once it is ready, and then does as the engine says:
//!
//! | Message          | Does                                                           |
//! |------------------|----------------------------------------------------------------|
//! | `UseCores`       | Chooses the cores of the steps                                 |
//! | `Part`, `Chunk`s | Stores a file or, with no path, stdin                          |
//! | `Exec`           | Runs a step, and answers `Chunk`s and an `Exit`                |
//! | `Tick`           | Says that the step's time is up, or the grace for its output   |
//! | `ReadFile`       | Answers a `Part` and `Chunk`s if there is a file, and `Done`   |
//!
//! It exits when the engine hangs up, or after a `Fault`.

use std::convert::Infallible;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::OwnedFd;

use dsec_proto::guest::Body;
use dsec_proto::message::{Done, Part};
use dsec_proto::{Code, Fault, Result};
use rustix::fs::MemfdFlags;

use super::frames::Frames;
use super::step::{self, Step};
use super::{ForkServer, folder, mounts, segments, unavailable};

/// `handed` is the root file system, a `/dev` if calls get GPUs, and then the files by which a process enters the
/// call's cgroups.
pub fn serve(server: &ForkServer, mut engine: Frames, handed: impl Iterator<Item = OwnedFd>) -> u8 {
    let Err(fault) = work(server, &mut engine, handed);
    if fault.code != Code::Cancelled {
        let _ = engine.send(fault).and_then(|()| engine.flush());
    }
    segments::remove_all();
    0
}

fn work(
    server: &ForkServer,
    engine: &mut Frames,
    mut handed: impl Iterator<Item = OwnedFd>,
) -> Result<Infallible> {
    let root = handed.next().ok_or_else(|| unavailable("the call container got no root"))?;
    mounts::set_up_call(root, server.has_gpu_driver.then(|| handed.next()).flatten()).map_err(unavailable)?;
    let join_files: Vec<_> = handed.collect();
    let mut stdin = new_input()?;
    let mut forked = server.zygote.as_ref().map(|zygote| zygote.fork(&stdin, &join_files)).transpose()?;
    engine.send(Done {})?;

    let (mut file, mut cores) = (None, Vec::new());
    loop {
        match engine.receive()? {
            Body::Part(part) => {
                let Part { path, .. } = *part;
                file = path.as_deref().map(folder::create_file).transpose()?;
            }
            Body::Chunk(chunk) => {
                file.as_ref().unwrap_or(&stdin).write_all(&chunk.data).map_err(unavailable)?
            }
            Body::UseCores(permit) => cores = permit.cores.iter().map(|core| *core as usize).collect(),
            Body::Exec(exec) => {
                // A file that is open for writing cannot be executed.
                file = None;
                stdin.rewind().map_err(Fault::internal)?;
                let step = match forked.take() {
                    Some(interpreter) => interpreter.release(&cores, &exec.env)?,
                    None if exec.stdin => Step::start(server, &exec, &stdin, &join_files, &cores)?,
                    None => Step::start(server, &exec, &new_input()?, &join_files, &cores)?,
                };
                step.finish(server, &exec, engine)?;
            }
            // The step ended while this was on its way.
            Body::Tick(_) => {}
            Body::ReadFile(request) => {
                step::kill_all();
                folder::fetch(request.path, engine)?;
                engine.send(Done {})?;
            }
            other => return Err(other.unexpected()),
        }
    }
}

/// A file and not a pipe, as in `program < input`. Contest solutions often ask for its size.
pub fn new_input() -> Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::NOEXEC_SEAL;
    rustix::fs::memfd_create(c"stdin", flags).map(File::from).map_err(unavailable)
}
