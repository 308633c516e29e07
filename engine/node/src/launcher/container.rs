//! A container's first process, from its launch to its removal.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use dsec_container::Containers;
use dsec_proto::{Fault, Result};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};

use super::users::AgentUser;
use crate::runtime::{Watched, offload};

/// What may exist of one container. It must be given to [`Launcher::remove`](super::Launcher::remove).
#[derive(Debug, Default)]
pub struct Container {
    pub(super) progress: Cell<Progress>,
    pub(super) user: RefCell<Option<AgentUser>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Progress {
    #[default]
    Nothing,
    /// The launcher was asked, and so may have made something.
    Asked,
    /// Its first process is our child until we reap it, so the number cannot come to mean another.
    Child(Pid),
    /// An earlier engine's, which someone else reaps. Its user tells it from a later process of that number, where a
    /// pidfd would cost a second descriptor for each sandbox.
    Adopted(Pid),
}

impl Container {
    pub fn adopted(pid: Pid, user: AgentUser) -> Self {
        Self { progress: Progress::Adopted(pid).into(), user: Some(user).into() }
    }

    /// For what is made of it ahead of its launch.
    pub fn expect_remains(&self) {
        self.progress.set(Progress::Asked);
    }

    pub fn agent(&self) -> Option<Pid> {
        match self.progress.get() {
            Progress::Child(pid) | Progress::Adopted(pid) => Some(pid),
            Progress::Nothing | Progress::Asked => None,
        }
    }

    /// Its agent's, once it has been launched.
    pub fn user(&self) -> Option<u32> {
        self.user.borrow().as_ref().map(AgentUser::id)
    }

    /// For one whose first process has ended, and been replaced by a restored one.
    pub async fn replace_agent(&self, pid: Pid) -> Result<()> {
        let Progress::Child(first) = self.progress.replace(Progress::Adopted(pid)) else { return Ok(()) };
        offload(move || reap(first)).await
    }

    pub(super) fn open(&self, containers: &Containers) -> Option<OwnedFd> {
        match self.progress.get() {
            Progress::Child(pid) => rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok(),
            Progress::Adopted(pid) => containers.open_adopted(pid, self.user()?),
            Progress::Nothing | Progress::Asked => None,
        }
    }

    pub(super) fn kill(&self, containers: &Containers) {
        match self.progress.get() {
            Progress::Child(pid) => _ = rustix::process::kill_process(pid, Signal::KILL),
            _ => self
                .open(containers)
                .iter()
                .for_each(|it| _ = rustix::process::pidfd_send_signal(it, Signal::KILL)),
        }
    }

    /// A spare has no `name`, and nothing but its process.
    pub(super) async fn remove(&self, containers: Arc<Containers>, name: Option<String>) -> Result<()> {
        let first = self.open(&containers);
        self.kill(&containers);
        let (progress, _user) = (self.progress.take(), self.user.take());
        if matches!(progress, Progress::Nothing) {
            return Ok(());
        }
        if let Some(first) = first {
            // The first process of a namespace ends only after all the others have.
            Watched::new(first).ready_to_read().await.map_err(Fault::internal)?;
        }
        offload(move || {
            if let Progress::Child(pid) = progress {
                reap(pid)?;
            }
            name.map_or(Ok(()), |name| containers.remove_container(&name)).map_err(Fault::internal)
        })
        .await
    }
}

fn reap(child: Pid) -> Result<()> {
    rustix::process::waitpid(Some(child), WaitOptions::empty()).map(drop).map_err(Fault::internal)
}
