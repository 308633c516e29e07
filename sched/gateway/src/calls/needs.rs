//! What placement and quotas must know of a sandbox or a group.

use dsec_proto::message::{Backend, Create, Pair, SandboxInfo, cpu_millis, fingerprint};
use dsec_proto::{Fault, Result, SandboxId};
use dsec_sched::placement::{Wish, Work};
use dsec_sched::quota::Amount;

use crate::state::Gateway;
use crate::state::quotas::amount_of;

/// Its sandbox may run on burst nodes.
const BURST_LABEL: &str = "dsec.burst";
/// These name a sandbox whose node it must share.
pub const PINNING_LABELS: [&str; 2] = ["dsec.worker", "dsec.near"];

#[derive(Debug)]
pub struct Needs {
    pub work: Work,
    pub images: Vec<u32>,
    pub may_burst: bool,
    pub amount: Amount,
    /// The sandbox whose node it must share.
    pub neighbour: Option<SandboxId>,
}

impl Needs {
    pub fn of(gateway: &Gateway, request: &Create) -> Result<Self> {
        // A limit that is absent takes the nodes' default.
        let (cores, memory_mb) = gateway.quotas.defaults.get();
        let amount = |each: &Create| {
            let memory_mb = each.memory_limit_mb.map_or(memory_mb, |limit| limit.try_into().unwrap_or(0));
            Amount::of(cpu_millis(each.cpu_cores_limit.unwrap_or(cores)), memory_mb, each.gpus)
        };
        // A node takes any value of a worker's label, so one that names no node of ours is only a label.
        let [worker, near] =
            PINNING_LABELS.map(|name| label(&request.labels, name).map(str::parse::<SandboxId>));
        let worker = worker.and_then(Result::ok).filter(|id| gateway.nodes.get(id.node()).is_some());
        let near =
            near.transpose().map_err(|fault| Fault::invalid(format!("the label dsec.near: {fault}")))?;
        Ok(Self {
            work: Work::sandbox(request.backend, request.gpus),
            images: request.images().map(|name| fingerprint(name)).collect(),
            may_burst: label(&request.labels, BURST_LABEL) == Some("true"),
            amount: request.sandboxes().map(amount).sum(),
            neighbour: worker.or(near),
        })
    }

    /// Of a copy of a sandbox, or of a group's services.
    pub fn like(sandboxes: &[SandboxInfo]) -> Result<Self> {
        let last = sandboxes.last().ok_or_else(|| Fault::protocol("a node has described no sandbox"))?;
        Ok(Self {
            work: Work::sandbox(Backend::named(&last.backend)?, last.gpus),
            images: sandboxes.iter().map(|sandbox| fingerprint(&sandbox.image)).collect(),
            may_burst: label(&last.labels, BURST_LABEL) == Some("true"),
            amount: amount_of(sandboxes),
            neighbour: None,
        })
    }

    pub fn wish(&self) -> Wish<'_> {
        Wish { work: self.work, images: &self.images, may_burst: self.may_burst, avoid: &[] }
    }
}

pub fn label<'a>(labels: &'a [Pair], name: &str) -> Option<&'a str> {
    labels.iter().find(|label| label.name == name).map(|label| &*label.value)
}
