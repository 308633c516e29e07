//! What a VM is waiting for. The host sees only its monitor's threads.

use std::time::Duration;

use dsec_container::space::own_bytes;
use dsec_linux::thread;
use dsec_proto::Result;
use dsec_proto::guest::{AskThreads, Threads};
use dsec_sched::stall::Sample;
use rustix::process::Pid;

use super::folder::folder;
use crate::backend::context::Context;
use crate::backend::process_tree;
use crate::host::Host;
use crate::runtime::offload;

/// An agent that takes longer may be waiting for the store itself.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

/// Its one thread stands for all of the guest's.
pub async fn sample(host: &Host, context: &Context) -> Result<Sample> {
    let sample = process_tree::sample(host, context).await?;
    let blocked = sample.threads.iter().filter(|(_, is_blocked)| *is_blocked);
    let blocked: Vec<_> = blocked.filter_map(|(thread, _)| Pid::from_raw(*thread)).collect();
    let is_idle = sample.cores_wanted == 0;

    // A guest's reads are made for it, by the monitor's ring or the kernel's workers, with no thread of the monitor's
    // blocked. Whatever the guest says, it is excused for no longer than a read of its layers really waits.
    let may_wait = !blocked.is_empty()
        || match sample.store_wait {
            Some(_) => {
                ask(context).await.map_or(is_idle, |it| it.any_blocked || (it.any_runnable && is_idle))
            }
            None => is_idle,
        };

    let own_folder = folder(&host.settings).join(&context.about.name);
    let own_bytes = async { offload(move || Some(own_bytes(&own_folder))).await };
    let disk_wait = match process_tree::awaits_disk(host, &sample, own_bytes).await {
        // The guest's timers go on ticking, so only the blocked threads show whether it gets anywhere.
        true => offload(move || blocked.into_iter().map(thread::cpu_time).sum()).await,
        false => None,
    };
    Ok(Sample { threads: vec![(0, may_wait)], disk_wait, ..sample })
}

async fn ask(context: &Context) -> Option<Threads> {
    let (timer, agent) = (context.timer(), context.agent());
    timer.before(timer.now() + ANSWER_TIMEOUT, agent.ask(AskThreads {})).await?.ok()
}
