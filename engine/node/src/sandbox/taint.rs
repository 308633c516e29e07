//! Which sandboxes may see a failed read of a layer, or a failed write to the scratch disk.

use std::rc::Rc;
use std::time::Duration;

use dsec_image::Digest;
use dsec_linux::cgroup::Owner;
use dsec_proto::Fault;
use dsec_sched::Lifecycle;
use dsec_sched::disk::Level;
use rustc_hash::FxHashMap;

use super::{Sandbox, Sandboxes};
use crate::disk;

/// How long a read waits for the removal of a sandbox whose end could not be recorded.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(5);

/// Well over the time between two looks at the disk.
const UNWATCHED: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct FailingRead {
    pub layer: Digest,
    pub fault: Fault,
    /// Whoever waits for the same page asks again by itself, so no others can see this error.
    pub readers: Vec<Owner>,
}

impl Sandboxes {
    /// Returns once no later engine could take any of them for sound.
    pub async fn taint_readers(&self, read: &FailingRead) {
        let mut tainted = Vec::new();
        for sandbox in self.all() {
            if may_see(&sandbox, read).await {
                sandbox.context.taint(read.fault.clone());
                tainted.push(sandbox.id());
            }
        }
        if !tainted.is_empty() && self.state.commit().await.is_err() {
            let timer = self.state.timer();
            timer.before(timer.now() + REMOVAL_TIMEOUT, self.stop(tainted)).await;
        }
    }

    /// Watches the scratch disk. If it runs out, only those that have not run since it was last sound are spared.
    pub async fn taint_writers(&self) {
        let (timer, mut cpu_when_low, mut noted) = (self.state.timer(), FxHashMap::default(), None);
        loop {
            let space = self.env.disk.look().ok();
            match space.map(|space| space.level()) {
                None | Some(Level::Ample) => (cpu_when_low, noted) = Default::default(),
                Some(Level::Low) if noted.is_some_and(|at| timer.now() < at + UNWATCHED) => {}
                Some(Level::Low) => {
                    let (mark, mut cpu) = (self.env.disk.mark(), FxHashMap::default());
                    for sandbox in self.all() {
                        cpu.insert(sandbox.id(), cpu_used(&sandbox).await);
                    }
                    if self.env.disk.check_since(mark).is_ok() {
                        (cpu_when_low, noted) = (cpu, Some(timer.now()));
                    }
                }
                Some(level) => {
                    for sandbox in self.all().iter().filter(|sandbox| sandbox.is_alive()) {
                        let cpu = cpu_used(sandbox).await;
                        let is_still = cpu.is_some() && cpu_when_low.insert(sandbox.id(), cpu) == Some(cpu);
                        let pause = sandbox.life(|life| life.this_pause(timer.now())).flatten();
                        if level == Level::Failed || !(is_still || pause >= Some(UNWATCHED)) {
                            sandbox.context.taint(disk::fault(level));
                        }
                    }
                }
            }
            timer.sleep(space.map_or(UNWATCHED, |space| space.period())).await;
        }
    }
}

async fn cpu_used(sandbox: &Sandbox) -> Option<Duration> {
    sandbox.instance.sample().await.ok().map(|sample| sample.cpu_used)
}

async fn may_see(sandbox: &Rc<Sandbox>, FailingRead { layer, readers, .. }: &FailingRead) -> bool {
    let (about, instance) = (&sandbox.context.about, &sandbox.instance);
    let has_layer =
        |sandbox: &Sandbox| sandbox.context.about.image.layers.iter().any(|own| own.digest == *layer);
    let is_in_volumes =
        sandbox.group.as_ref().and_then(|group| group.infra()).is_some_and(|infra| has_layer(&infra));
    if instance.is_saved() || !(has_layer(sandbox) || is_in_volumes) {
        return false;
    }
    let is_named = |reader: &Owner| match reader {
        Owner::Sandbox(name) => *name == about.name,
        Owner::Agent(candidates) => instance.agent().is_some_and(|agent| candidates.contains(&Some(agent))),
        Owner::Node | Owner::Gone | Owner::Unknown => false,
    };
    // A reader with no name is at least not asleep.
    let is_awake = async {
        sandbox.life(Lifecycle::calls) > Some(0)
            || !instance.sample().await.is_ok_and(|it| it.is_all_asleep())
    };
    readers.iter().any(is_named) || (readers.contains(&Owner::Unknown) && is_awake.await)
}
