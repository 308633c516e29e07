//! The launcher's process, as its shard sees it.

use std::os::fd::BorrowedFd;
use std::process::Child;

use dsec_container::Containers;
use dsec_container::launcher::{Launched, Request};
use dsec_linux::channel::Channel;
use dsec_proto::{Code, Fault, Result};
use tracing::warn;

use crate::interface;
use crate::runtime::{Watched, offload};

#[derive(Debug)]
pub struct Process {
    child: Child,
    channel: Watched<Channel>,
    /// Whether it was this one that made the shard's spare, and with success.
    pub has_spare: bool,
}

impl Process {
    pub async fn start(containers: &Containers) -> Result<Self> {
        let (child, channel) =
            offload(|| interface::start("/proc/self/exe", "launcher")).await.map_err(failed)?;
        let process = Self { child, channel: Watched::new(channel), has_spare: false };
        let ready = async {
            process.channel.get().send(containers, &[]).map_err(failed)?;
            process.answer().await
        };
        match ready.await {
            Ok(_) => Ok(process),
            Err(fault) => Err(process.end(fault).await),
        }
    }

    pub fn ask(&self, request: &Request, descriptors: &[BorrowedFd]) -> Result<()> {
        self.channel.get().send(request, descriptors).map_err(failed)
    }

    pub async fn answer(&self) -> Result<Launched> {
        self.channel.ready_to_read().await.map_err(failed)?;
        Ok(self.channel.get().receive().map_err(failed)?.0)
    }

    /// For one that has failed. Gives `cause` back.
    pub async fn end(mut self, cause: Fault) -> Fault {
        warn!(pid = self.child.id(), %cause, "replacing a launcher");
        let _ = self.child.kill();
        let mut child = self.child;
        let _ = offload(move || child.wait()).await;
        cause
    }
}

pub fn failed(cause: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Unavailable, format!("the launcher failed: {cause}"))
}
