//! Programs whose two streams go into one log, in the order written.

use std::cell::RefCell;
use std::os::fd::AsFd;
use std::rc::{Rc, Weak};

use dsec_proto::Result;
use dsec_proto::message::Exec;
use tokio::task::spawn_local;

use crate::capture::Capture;
use crate::pipe::Pipe;
use crate::process::{Kind, Process, Stdio, exhausted, open_pipe};
use crate::runner::Runner;
use crate::{program, streams, terminal};

#[derive(Debug)]
pub struct Log {
    kept: RefCell<Capture>,
    /// Of the latest program, while anything can write to it.
    pipe: RefCell<Weak<Pipe>>,
}

impl Log {
    pub fn new(cap_bytes: usize) -> Rc<Self> {
        Rc::new(Self { kept: Capture::new(cap_bytes).into(), pipe: RefCell::default() })
    }

    /// With `stdin`, its input stays open for as long as its output does.
    pub fn run(self: &Rc<Self>, runner: &Rc<Runner>, exec: &Exec) -> Result<Process> {
        let (defaults, shell) = (runner.defaults(), runner.image_shell()?);
        let execute = |stdio: &Stdio| program::execute(exec, &defaults, shell, stdio);
        let input = exec.stdin.then(open_pipe).transpose()?;
        let (process, output) = if let Some(size) = &exec.terminal {
            let (process, streams) = terminal::spawn(runner, size, false, execute)?;
            (process, streams.stdout.into_pipe())
        } else {
            let (reader, writer) = open_pipe()?;
            let stdin = input.as_ref().map_or(&runner.null, |(reader, _)| reader);
            let stdio = [stdin.as_fd(), writer.as_fd(), writer.as_fd()];
            (
                Process::fork(runner, Kind::Command, stdio, None, execute)?,
                Pipe::new(reader).map_err(exhausted)?,
            )
        };
        self.drain();
        let (log, output) = (Rc::downgrade(self), Rc::new(output));
        self.pipe.replace(Rc::downgrade(&output));
        spawn_local(async move {
            let _input = input;
            while let Some(bytes) = output.read().await.ok().filter(|bytes| !bytes.is_empty()) {
                log.upgrade().into_iter().for_each(|log| log.kept.borrow_mut().push(&bytes));
            }
        });
        Ok(process)
    }

    /// All that has been written by now, or its two ends.
    pub fn read(&self) -> Vec<u8> {
        self.drain();
        self.kept.borrow().parts().concat()
    }

    fn drain(&self) {
        if let Some(pipe) = self.pipe.borrow().upgrade() {
            self.kept.borrow_mut().push(&streams::remainder(&pipe).unwrap_or_default());
        }
    }
}
