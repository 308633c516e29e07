//! A plain command, started without a fork. That takes up to a quarter off its time.
//!
//! Its child can do little, since it runs in the agent's memory. So it only handles success: at anything unusual it
//! declines, having changed nothing, and the command is started again in a fork.

use std::os::fd::AsRawFd;
use std::rc::Rc;

use dsec_linux::reap::Spent;
use dsec_linux::spawn::Spawn;
use dsec_proto::Result;
use dsec_proto::message::Exec;
use futures_lite::future;
use rustix::io::Errno;

use crate::process::{End, Kind, Running};
use crate::process_tree::Tree;
use crate::runner::Runner;
use crate::spawn_plan::Plan;
use crate::streams::Streams;
use crate::{clock, heap};

/// The kernel counts the most memory that the agent has ever held as the least that such a child has used.
const MAX_HEAP_BYTES: usize = 4 << 20;

/// Dropping one that is still running kills it, with its whole tree.
#[derive(Debug)]
pub struct Spawned {
    runner: Rc<Runner>,
    tree: Tree,
    spawn: Rc<Spawn>,
}

impl Spawned {
    /// `None` if the command is not a plain one.
    pub fn start(runner: &Rc<Runner>, exec: &Exec) -> Result<Option<(Self, Streams)>> {
        if clock::is_stopped() || runner.is_restored.get() || heap::peak_bytes() > MAX_HEAP_BYTES {
            return Ok(None);
        }
        let Some(plan) = Plan::of(exec, &runner.defaults(), runner.image_shell()?) else { return Ok(None) };
        let (streams, _) = Streams::open(false, exec.merge_output)?;
        let stdio = streams.stdio(&runner.null).map(|fd| fd.as_raw_fd());
        let tree = Tree::new(runner, Kind::Command)?;
        let cgroup = tree.cgroup.as_ref().expect("a command has one");
        // SAFETY: `carry_out` keeps the rules, the plan is the child's alone, and the agent handles no signal.
        let started = unsafe { runner.cgroups.spawn(cgroup, move |child| _ = plan.carry_out(child, stdio)) };
        let Ok(spawn) = started.map(Rc::new) else { return Ok(None) };
        runner.reaper.watch_spawn(spawn.clone(), tree.ending.clone());
        Ok(Some((Self { runner: runner.clone(), tree, spawn }, streams)))
    }

    /// Returns only if no program was executed.
    pub async fn declined(&self) {
        self.tree.ending.wait().await;
        if !self.spawn.has_declined() {
            future::pending::<()>().await;
        }
        if self.spawn.child() == Some(Err(Errno::AGAIN)) {
            self.runner.cgroups.excuse_refused_fork();
        }
    }
}

impl Running for Spawned {
    async fn ended(&self) -> End {
        self.tree.ended().await
    }

    fn kill(&self) -> Result<()> {
        self.tree.kill(|| self.spawn.cancel())
    }

    fn check_faults(&self) -> Result<()> {
        Ok(())
    }

    fn spent(&self) -> Spent {
        self.tree.spent()
    }
}

impl Drop for Spawned {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}
