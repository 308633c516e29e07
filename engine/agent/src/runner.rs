//! What it takes to start a process in the sandbox, and to watch it.

use std::cell::{Cell, OnceCell, RefCell};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use dsec_linux::cgroup::{self, Delegate, OutOfMemory};
use dsec_linux::machine;
use dsec_linux::process::SingleThreaded;
use dsec_proto::guest::Setup;
use dsec_proto::{Code, Fault, Result};

use crate::container::Parts;
use crate::image_shell::ImageShell;
use crate::reaper::Reaper;
use crate::refusals::Refused;
use crate::session_cgroups::SessionCgroups;
use crate::signals::Targets;

#[derive(Debug)]
pub struct Runner {
    pub alone: SingleThreaded,
    pub cgroups: &'static Delegate,
    pub session_cgroups: SessionCgroups,
    /// Found while the agent was idle, for the next command.
    pub spare_cgroup: RefCell<Option<cgroup::Command>>,
    /// The input of commands that are given none.
    pub null: OwnedFd,
    pub reaper: Reaper,
    pub refused: Refused,
    /// How the node has failed the sandbox, where no call was there to be told.
    pub failure: OnceCell<String>,
    pub targets: Targets,
    pub defaults: OnceCell<Rc<Setup>>,
    /// Those with the AppArmor profile of the sandbox that it has been restored as.
    pub restored_defaults: RefCell<Option<Rc<Setup>>>,
    /// Its files in `/proc` then belong to the sandbox's root, and only those of its first thread are covered.
    pub is_restored: Cell<bool>,
    pub image_shell: OnceCell<Option<ImageShell>>,
}

impl Runner {
    pub fn new(alone: SingleThreaded, reaper: Reaper, parts: Parts) -> Self {
        let (null, cgroups, session_cgroups) = parts;
        Self {
            alone,
            cgroups,
            session_cgroups,
            spare_cgroup: RefCell::default(),
            null,
            reaper,
            refused: Refused::default(),
            failure: OnceCell::new(),
            targets: Targets::default(),
            defaults: OnceCell::new(),
            restored_defaults: RefCell::default(),
            is_restored: Cell::new(false),
            image_shell: OnceCell::new(),
        }
    }

    pub fn defaults(&self) -> Rc<Setup> {
        self.restored_defaults.borrow().as_ref().or(self.defaults.get()).cloned().unwrap_or_default()
    }

    /// Fails once the host has failed the sandbox, even between calls. No outcome leaves without this. Otherwise it
    /// gives the number of kills for the sandbox's own memory limit.
    pub fn vouch(&self) -> Result<u64> {
        let cause = match (self.cgroups.out_of_memory().map_err(Fault::internal)?, self.failure.get()) {
            (OutOfMemory { kills, by_host: false }, None) => return Ok(kills),
            (_, None) => "the node ran out of memory, and killed a process of this sandbox".to_owned(),
            (_, Some(cause)) => cause.clone(),
        };
        Err(Fault::new(Code::SandboxLost, cause))
    }

    /// Found for the first call that could change it, so that a create does not pay for it.
    pub fn image_shell(&self) -> Result<Option<&ImageShell>> {
        match self.image_shell.get() {
            Some(shell) => Ok(shell.as_ref()),
            None => ImageShell::find().map(|shell| self.image_shell.get_or_init(|| shell).as_ref()),
        }
    }

    /// Uses the time between an answer and the next command.
    pub async fn prepare(&self) {
        // The real root of a VM could remove a spare.
        if machine::is_claimed() {
            return;
        }
        tokio::task::yield_now().await;
        self.spare_cgroup.replace_with(|spare| spare.take().or_else(|| self.cgroups.acquire().ok()));
    }
}
