//! Which sandboxes may be about to see a failed read of a layer.

use std::rc::Rc;
use std::time::Duration;

use dsec_image::Digest;
use dsec_linux::cgroup::Owner;
use dsec_proto::Fault;
use dsec_sched::Lifecycle;

use super::{Sandbox, Sandboxes};

/// How long a read waits for the removal of a sandbox whose end could not be recorded.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(5);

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
}

async fn may_see(sandbox: &Rc<Sandbox>, FailingRead { layer, readers, .. }: &FailingRead) -> bool {
    let (about, instance) = (&sandbox.context.about, &sandbox.instance);
    if instance.is_saved() || !about.image.layers.iter().any(|own| own.digest == *layer) {
        return false;
    }
    let is_named = |reader: &Owner| match reader {
        Owner::Sandbox(name) => *name == about.name,
        Owner::Agent(candidates) => instance.agent().is_some_and(|agent| candidates.contains(&Some(agent))),
        Owner::Node | Owner::Unknown => false,
    };
    // A reader with no name is at least not asleep.
    let is_awake = async {
        sandbox.life(Lifecycle::calls) > Some(0)
            || !instance.activity().await.is_ok_and(|it| it.is_all_asleep())
    };
    readers.iter().any(is_named) || (readers.contains(&Owner::Unknown) && is_awake.await)
}
