//! Copies of a sandbox, made from a snapshot that has a name only while they start.

use std::hash::{BuildHasher, RandomState};

use dsec_proto::Fault;
use dsec_proto::message::{self, Create, Done, Inspect};

use crate::{Client, Result, Sandbox};

/// The most copies that one [`Sandbox::fork`] makes.
pub const MAX_FORKS: usize = 256;

/// How the names of forks' snapshots begin. No registry has such a name, so none is ever asked for one.
pub const FORK_PREFIX: &str = "_fork/";

impl Sandbox {
    /// Starts `count` sandboxes with this one's files, limits and labels, and none of its processes.
    /// If any of them cannot be made, none is left.
    pub async fn fork(&self, count: usize) -> Result<Vec<Sandbox>> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Fault::invalid(format!("count must be from 1 to {MAX_FORKS}, not {count}")).into());
        }
        let original = self.link().ask(Inspect { sandbox: self.id().to_owned() }).await?;
        let name = format!("{FORK_PREFIX}{:016x}", RandomState::new().hash_one(self.id()));
        let mut snapshot = Snapshot { client: self.client().clone(), name: Some(name.clone()) };
        self.pack_diff(&name, None).await?;

        // The node removes what is not confirmed, so even a client that dies here leaves no copies.
        let (request, mut calls, mut copies) = (like(original, name), Vec::new(), Vec::new());
        let started = async {
            for _ in 0..count {
                calls.push(self.link().call(request.clone()).await?);
            }
            for call in &calls {
                let info: message::SandboxInfo = call.expect().await?;
                copies.push(Sandbox::new(self.client().clone(), info.id));
            }
            Result::Ok(())
        };
        let started = started.await;
        if let Err(error) = started.and(snapshot.remove().await) {
            drop(calls);
            for copy in copies {
                let _ = copy.stop().await;
            }
            return Err(error);
        }
        calls.into_iter().for_each(|call| call.finish(Ok(Done {})));
        self.link().flushed().await?;
        Ok(copies)
    }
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
        labels: original.labels,
        ..Create::default()
    }
}

/// An image's name, which goes even if the fork is cancelled.
struct Snapshot {
    client: Client,
    name: Option<String>,
}

impl Snapshot {
    async fn remove(&mut self) -> Result<()> {
        let Some(name) = &self.name else { return Ok(()) };
        let removed = self.client.remove_image(name).await;
        self.name = None;
        removed
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        if let (Some(name), Ok(runtime)) = (self.name.take(), tokio::runtime::Handle::try_current()) {
            let client = self.client.clone();
            runtime.spawn(async move { client.remove_image(&name).await });
        }
    }
}
