//! Copies of a sandbox. The node clones a microVM, and those of a container are made from a snapshot that has
//! a name only while they start.

use dsec_proto::message::{self, Backend, Create, Fork, Inspect};
use dsec_proto::{Fault, Link};

use crate::client::{Unclaimed, confirm, created};
use crate::reconnect::{Losses, random_key};
use crate::temporary::TemporaryName;
use crate::{Client, Result, Sandbox};

/// The most copies that one [`Sandbox::fork`] makes.
pub const MAX_FORKS: usize = 256;

impl Sandbox {
    /// Starts `count` sandboxes with this one's files, limits, CPU class, network rules and labels, and none of
    /// its processes. None is a worker. If any of them cannot be made, none is left.
    ///
    /// The copies of a microVM have its processes and sessions too. Those of a full VM boot its disk as it is now.
    pub async fn fork(&self, count: usize) -> Result<Vec<Sandbox>> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Fault::invalid(format!("count must be from 1 to {MAX_FORKS}, not {count}")).into());
        }
        let client = self.client();
        let original: message::SandboxInfo = client.ask(Inspect { sandbox: self.id().to_owned() }).await?;
        if original.backend == "microvm" {
            let (count, attempt) = (count.try_into().map_err(Fault::internal)?, Some(random_key()?));
            let request = &Fork { sandbox: original.id, count, timeout_s: None, attempt };
            return client.persist(|link, _| clone(client, link, request.clone())).await;
        }
        let mut snapshot = TemporaryName::new(client);
        let request = like(original, self.pack_diff(&snapshot.to_string(), None).await?);
        let attempts = (0..count).map(|_| random_key()).collect::<Result<Vec<_>>>()?;

        let (mut copies, mut losses) = (Unclaimed::default(), Losses::default());
        let started = async {
            loop {
                let request = Create { is_repeat: losses.any(), ..request.clone() };
                match start(client, request, &attempts, &mut copies.0).await {
                    Err(error) => losses.bear(client, error)?,
                    Ok(()) => return snapshot.remove().await,
                }
            }
        };
        if let Err(error) = started.await {
            // If the node is out of reach, each would wait as long again, so the rest are left to the drop.
            while let Some(copy) = copies.0.pop()
                && copy.stop().await.is_ok()
            {}
            return Err(error);
        }
        Ok(copies.claim())
    }
}

async fn clone(client: &Client, link: Link, request: Fork) -> Result<Vec<Sandbox>> {
    let (count, mut clones) = (request.count, Unclaimed::default());
    let call = link.call(request).await?;
    for _ in 0..count {
        clones.0.push(client.sandbox(call.expect::<message::SandboxInfo>().await?.id));
    }
    let confirmed = confirm(&link, vec![call], clones.0[0].id()).await;
    // If the connection was lost, the repeat claims them.
    confirmed.and(Ok(clones.claim()))
}

/// Confirms the copies only once all exist. The node removes what is not confirmed, so even a client that dies here
/// leaves none. `copies` has those that are known, also after a failure.
async fn start(
    client: &Client,
    request: Create,
    attempts: &[String],
    copies: &mut Vec<Sandbox>,
) -> Result<()> {
    let (link, mut calls) = (client.link().await?, Vec::new());
    for attempt in attempts {
        calls.push(link.call(Create { attempt: Some(attempt.clone()), ..request.clone() }).await?);
    }
    for (index, call) in calls.iter().enumerate() {
        let copy = client.sandbox(created(call).await?.id);
        match copies.get_mut(index) {
            Some(earlier) => *earlier = copy,
            None => copies.push(copy),
        }
    }
    confirm(&link, calls, copies[0].id()).await
}

/// The variables, directory and user are in the snapshot.
fn like(original: message::SandboxInfo, image: String) -> Create {
    Create {
        image,
        memory_limit_mb: Some(original.memory_limit_mb.cast_signed()),
        cpu_cores_limit: Some(original.cpu_cores_limit),
        pids_limit: Some(original.pids_limit.cast_signed())
            .filter(|_| original.boot.as_ref().is_none_or(|boot| !boot.without_agent)),
        disk_limit_mb: Some(original.disk_limit_mb.cast_signed()),
        ttl_running_stop_s: Some(original.ttl_running_stop_s),
        ttl_paused_stop_s: Some(original.ttl_paused_stop_s),
        latency_sensitive: original.latency_sensitive,
        labels: original.labels,
        network_rules: original.network_rules.unwrap_or_default(),
        protected_paths: original.protected_paths,
        backend: if original.boot.is_some() { Backend::FullVm } else { Backend::Container },
        boot: original.boot,
        ..Create::default()
    }
}
