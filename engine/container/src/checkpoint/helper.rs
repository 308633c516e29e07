//! The process that does one dump or restore for an engine.

use std::fs::File;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use dsec_linux::channel::Channel;
use dsec_linux::process::{Fork, SingleThreaded};
use dsec_linux::{Context, Error, Result};
use dsec_sandbox::parking::{self, BUSY, CHANNEL, Labelled, PARK};
use rustix::process::{Pid, PidfdGetfdFlags, WaitOptions};
use serde::{Deserialize, Serialize};

use super::checksums::checksum;
use super::{dump, memory, restore};
use crate::{Containers, Limits, scratch};

/// It comes with a pidfd of the agent.
#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub containers: Containers,
    pub sandbox: String,
    pub agent: i32,
    pub state: PathBuf,
    pub memory_folders: Vec<String>,
    /// Its files are from the store, and some had several names.
    pub has_parted_links: bool,
    /// CRIU, and the agent's number of the socket on which it waits to park. Without them, no process is concerned.
    pub processes: Option<(PathBuf, i32)>,
    /// Those of its link to the router.
    pub addresses: Vec<IpAddr>,
    pub direction: Direction,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Direction {
    /// Its commands are frozen, and stay so. Folders that it watches are looked for in these.
    Dump { watched: Vec<String> },
    /// Its agent has been set up on the checkpoint's files. The restored one takes its place, with its commands frozen.
    Restore(Target),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Target {
    pub agent_user: u32,
    pub limits: Limits,
    pub cores: Vec<usize>,
    pub has_own_cookie: bool,
    /// The AppArmor profile of its commands.
    pub profile: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Failure {
    /// The sandbox has something that cannot be saved.
    Unfit(String),
    Failed(String),
}

/// With the restored agent, if there is one.
pub type Outcome = Result<Option<i32>, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// Takes a [`Job`] on standard input, and answers with its [`Outcome`].
pub fn run(alone: SingleThreaded) -> Result<()> {
    let engine = Channel::from_stdin().step("reach the engine")?;
    let (job, mut given): (Job, _) = engine.receive().step("hear from the engine")?;
    let agent = given.pop().ok_or_else(|| Error::new("hear from the engine", "it sent no agent"))?;
    let answer = |outcome: Outcome| engine.send(&outcome, &[]).step("answer the engine");
    match (&job.direction, &job.processes) {
        (Direction::Restore(target), Some(_)) => answer(restore::run(alone, &job, target, agent).map(Some)),
        (Direction::Restore(_), None) => {
            answer(memory::restore(alone, &job).map(|()| None).map_err(Into::into))
        }
        (Direction::Dump { .. }, None) => {
            answer(memory::save(alone, &job).map(|()| None).map_err(Into::into))
        }
        (Direction::Dump { watched }, Some(_)) => {
            let (lock, cgroup) =
                (scratch::open(&job.containers.checkpoints())?, job.containers.cgroups.open_agents()?);
            lock.lock_shared().step("announce a dump")?;
            // Among the agents, it is not killed with the engine.
            let how = Fork { cgroup: Some(cgroup.as_fd()), ..Fork::PLAIN };
            let work = |_| answer(dump::run(alone, &job, watched, &agent).map(|()| None)).is_err().into();
            reap(alone.fork(how, work).step("start a dump")?)
        }
    }
}

impl Job {
    pub(super) fn agent(&self) -> Pid {
        Pid::from_raw(self.agent).expect("the engine has a process")
    }

    /// Also gives its checksum.
    pub(super) fn open_agents_program(&self) -> Result<(File, u32)> {
        let path = PathBuf::from(format!("/proc/{}/exe", self.agent));
        File::open(&path).and_then(|file| Ok((file, checksum(&path)?))).step("read the agent's program")
    }

    /// Gives the agent's socket, the inode of its own end of that, and its descriptors. It then waits for them.
    pub(super) fn park(&self, agent: &OwnedFd) -> Result<(Channel, u64, Labelled), Failure> {
        const STEP: &str = "park the agent";
        let (_, descriptor) = self.processes.as_ref().expect("only a job with processes parks");
        let channel = Channel::from(
            rustix::process::pidfd_getfd(agent, *descriptor, PidfdGetfdFlags::empty()).step(STEP)?,
        );
        channel.send_labelled(PARK, None).step(STEP)?;
        let (mut parked, word) = parking::receive(&channel, Ok).step(STEP)?;
        if word == BUSY {
            return Err(Failure::Failed("a file call is still under way in it".into()));
        }
        let own_end = parked.extract_if(.., |(label, _)| label == CHANNEL).next();
        let own_end = own_end.ok_or_else(|| Error::new(STEP, "it did not name its socket"))?.1;
        Ok((channel, rustix::fs::fstat(own_end).step(STEP)?.st_ino, parked))
    }
}

pub(super) fn reap(child: Pid) -> Result<()> {
    rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(child), WaitOptions::empty()))
        .map(drop)
        .step("wait for a process")
}
