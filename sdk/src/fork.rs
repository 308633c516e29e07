//! Copies of a sandbox, made from a snapshot that has a name only while they start.

use dsec_proto::message::{self, Create, Done, Inspect};
use dsec_proto::{Fault, Link};

use crate::reconnect::{Losses, random_key};
use crate::temporary::TemporaryName;
use crate::{Result, Sandbox};

/// The most copies that one [`Sandbox::fork`] makes.
pub const MAX_FORKS: usize = 256;

impl Sandbox {
    /// Starts `count` sandboxes with this one's files, limits, CPU class and labels, and none of its processes.
    /// None is a worker. If any of them cannot be made, none is left.
    pub async fn fork(&self, count: usize) -> Result<Vec<Sandbox>> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Fault::invalid(format!("count must be from 1 to {MAX_FORKS}, not {count}")).into());
        }
        let client = self.client();
        let original = client.ask(Inspect { sandbox: self.id().to_owned() }).await?;
        let mut snapshot = TemporaryName::new(client);
        let request = like(original, self.pack_diff(&snapshot.to_string(), None).await?);
        let attempts = (0..count).map(|_| random_key()).collect::<Result<Vec<_>>>()?;

        let (mut ids, mut losses) = (Vec::new(), Losses::default());
        let started = async {
            loop {
                let request = Create { is_repeat: losses.any(), ..request.clone() };
                match start(client.link().await?, request, &attempts, &mut snapshot, &mut ids).await {
                    Err(error) => losses.bear(client, error)?,
                    done => return done,
                }
            }
        };
        let started = started.await;
        let copies: Vec<_> = ids.into_iter().map(|id| client.sandbox(id)).collect();
        if started.is_err() {
            for copy in &copies {
                // If the node is out of reach, each would wait as long again.
                if copy.stop().await.is_err() {
                    break;
                }
            }
        }
        started.map(|()| copies)
    }
}

/// Confirms the copies only once all exist. The node removes what is not confirmed, so even a client that dies here
/// leaves none. `ids` has those that are known, also after a failure.
async fn start(
    link: Link,
    request: Create,
    attempts: &[String],
    snapshot: &mut TemporaryName,
    ids: &mut Vec<String>,
) -> Result<()> {
    let mut calls = Vec::new();
    for attempt in attempts {
        calls.push(link.call(Create { attempt: Some(attempt.clone()), ..request.clone() }).await?);
    }
    for (index, call) in calls.iter().enumerate() {
        let message::SandboxInfo { id, .. } = call.expect().await?;
        match ids.get_mut(index) {
            Some(earlier) => *earlier = id,
            None => ids.push(id),
        }
    }
    snapshot.remove().await?;
    calls.into_iter().for_each(|call| call.finish(Ok(Done {})));
    Ok(link.flushed().await?)
}

/// The variables, directory and user are in the snapshot.
fn like(original: message::SandboxInfo, image: String) -> Create {
    Create {
        image,
        memory_limit_mb: Some(original.memory_limit_mb.cast_signed()),
        cpu_cores_limit: Some(original.cpu_cores_limit),
        pids_limit: Some(original.pids_limit.cast_signed()),
        disk_limit_mb: Some(original.disk_limit_mb.cast_signed()),
        ttl_running_stop_s: Some(original.ttl_running_stop_s),
        ttl_paused_stop_s: Some(original.ttl_paused_stop_s),
        latency_sensitive: original.latency_sensitive,
        labels: original.labels,
        ..Create::default()
    }
}
