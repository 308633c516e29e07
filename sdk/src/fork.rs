//! Copies of a sandbox, made from a snapshot that has a name only while they start.

use dsec_proto::Fault;
use dsec_proto::message::{self, Create, Done, Inspect};

use crate::temporary::TemporaryName;
use crate::{Result, Sandbox};

/// The most copies that one [`Sandbox::fork`] makes.
pub const MAX_FORKS: usize = 256;

impl Sandbox {
    /// Starts `count` sandboxes with this one's files, limits and labels, and none of its processes.
    /// If any of them cannot be made, none is left.
    pub async fn fork(&self, count: usize) -> Result<Vec<Sandbox>> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Fault::invalid(format!("count must be from 1 to {MAX_FORKS}, not {count}")).into());
        }
        let original = self.link().ask(Inspect { sandbox: self.id().to_owned() }).await?;
        let mut snapshot = TemporaryName::new(self.client());
        let name = snapshot.to_string();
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
