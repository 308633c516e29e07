//! All that the agent keeps between requests.

use std::cell::{Cell, OnceCell, RefCell};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use dsec_linux::channel::Channel;
use dsec_linux::process::SingleThreaded;
use dsec_linux::seccomp::Listener;
use dsec_proto::{Fault, Result};
use tokio::task::AbortHandle;

use crate::files::watch::Watchers;
use crate::jobs::Jobs;
use crate::main_process;
use crate::name_server::Names;
use crate::protection::Protected;
use crate::reaper::Reaper;
use crate::runner::Runner;
use crate::session::Sessions;
use crate::shares::Shares;
use crate::steps::Steps;
use crate::{container, outside, system_calls};

#[derive(Debug)]
pub struct Agent {
    pub runner: Rc<Runner>,
    pub steps: Steps,
    pub sessions: Sessions,
    pub protected: OnceCell<Protected>,
    pub main: main_process::Slot,
    /// Of a main process that had ended before a checkpoint.
    pub earlier_log: RefCell<Vec<u8>>,
    /// The task that waits to be dumped.
    pub dump: RefCell<Option<AbortHandle>>,
    pub jobs: Rc<Jobs>,
    pub watchers: Watchers,
    pub shares: Shares,
    pub names: Names,
    /// Until the sandbox is set up. Its volumes come that way.
    pub launcher: RefCell<Option<Channel>>,
    /// Zero until the sandbox is set up, since no engine would adopt it.
    pub orphan_timeout: Cell<Duration>,
}

impl Agent {
    /// Puts the agent, and all that it starts, under the system call filter. Then waits for the launcher, and enters
    /// the sandbox's root.
    pub fn take_over(alone: SingleThreaded, launcher: OwnedFd) -> Result<Rc<Self>> {
        let (reaper, listener) = (Reaper::new()?, Listener::install().map_err(Fault::internal)?);
        outside::label(dsec_sandbox::parking::LISTENER, &listener);
        let launcher = Channel::from(launcher);
        let parts = container::take_over_with_sessions(&launcher).map_err(Fault::internal)?;
        rustix::thread::set_name(c"dsec-agent").map_err(Fault::internal)?;
        let agent = Self::new(Runner::new(alone, reaper, parts));
        agent.launcher.replace(Some(launcher));
        tokio::task::spawn_local(system_calls::answer(listener, agent.runner.clone()));
        Ok(agent)
    }

    /// For a sandbox whose root is the real one, with a disk of its own.
    pub fn of_machine(alone: SingleThreaded, parts: container::Parts) -> Result<Rc<Self>> {
        let agent = Self::new(Runner::new(alone, Reaper::new()?, parts));
        agent.runner.refused.has_own_disk.set(true);
        // A copy of the shell would guard nothing from that root.
        let _ = agent.runner.image_shell.set(None);
        Ok(agent)
    }

    fn new(runner: Runner) -> Rc<Self> {
        let runner = Rc::new(runner);
        Rc::new(Self {
            sessions: Sessions::new(runner.clone()),
            runner,
            steps: Steps::default(),
            protected: OnceCell::new(),
            main: OnceCell::new(),
            earlier_log: RefCell::default(),
            dump: RefCell::default(),
            jobs: Rc::default(),
            watchers: Watchers::default(),
            shares: Shares::default(),
            names: Names::default(),
            launcher: RefCell::default(),
            orphan_timeout: Cell::default(),
        })
    }
}
