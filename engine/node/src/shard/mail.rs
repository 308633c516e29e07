//! All that reaches a shard from the others.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use dsec_proto::tls::Identity;
use dsec_proto::{Fault, SandboxId};
use tokio::sync::mpsc::Receiver;
use tokio::sync::oneshot;

use super::lanes::Lane;
use crate::journal::Uses;
use crate::layers;
use crate::mesh::{self, Addresses, Frames};
use crate::sandbox::FailingRead;

#[derive(Debug)]
pub enum Mail {
    /// A client's socket, to be served.
    Connection(OwnedFd, Option<Identity>),
    /// This shard's share of another's connection, and the client's greeting.
    Lane(Lane, Arc<[u8]>),
    /// The answer is the shard's longest idle, each with how long.
    ListIdle(oneshot::Sender<Vec<(SandboxId, Duration)>>),
    /// The answer is the bytes freed.
    Reclaim(SandboxId, oneshot::Sender<u64>),
    /// It holds more of the disk than the node can spare.
    Evict(SandboxId, Fault),
    /// The answer says that the read may fail now.
    Taint(Arc<FailingRead>, oneshot::Sender<()>),
    /// Unless it is final, another engine will adopt the sandboxes.
    Shutdown { is_final: bool },
}

/// One shard's, each with the addresses of all.
#[derive(Debug)]
pub struct Mailboxes {
    pub mail: (Addresses<Mail>, Receiver<Mail>),
    /// Clients' calls that another shard passes on, and shards' own calls.
    pub relayed: (Addresses<Frames>, Receiver<Frames>),
    pub own: (Addresses<Frames>, Receiver<Frames>),
    pub layers: layers::Mailbox,
    pub journal_uses: Uses,
}

pub fn mailboxes(shards: u16) -> (Addresses<Mail>, Vec<Mailboxes>) {
    fn each<M>(shards: u16) -> impl Iterator<Item = (Addresses<M>, Receiver<M>)> {
        let (addresses, receivers) = mesh::mailboxes(shards);
        receivers.into_iter().map(move |receiver| (addresses.clone(), receiver))
    }
    let all = each(shards).zip(each(shards)).zip(each(shards)).zip(layers::mailboxes(shards));
    let uses = Uses::default();
    let all: Vec<_> = all
        .map(|(((mail, relayed), own), layers)| Mailboxes {
            mail,
            relayed,
            own,
            layers,
            journal_uses: uses.clone(),
        })
        .collect();
    (all[0].mail.0.clone(), all)
}
