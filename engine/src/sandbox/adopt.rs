//! Taking over the sandboxes of an earlier engine.
//!
//! The journal says which sandboxes clients were told of, and each agent says what ran in it since the
//! last write. Anything that the journal does not know was half made, and is swept away.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use dsec_journal::{Folder, Recovered};
use dsec_linux::{Context, Error};
use dsec_proto::message::{Adopt, Born, Died, Exec, Seat};
use dsec_proto::{Code, Fault, Result, SandboxId};
use dsec_sched::Ending;
use rustix::process::Pid;
use tracing::{info, warn};

use super::plan::within;
use super::supervise::{self, Origin};
use super::{Sandbox, rest, steps};
use crate::layers::Claim;
use crate::ledger::now_unix_s;
use crate::network::{self, Network};
use crate::node::Settings;
use crate::shard::Shard;

const STORE_RETRY_PERIOD: Duration = Duration::from_secs(1);

/// Far more than an agent will hold.
const MAX_HELD_STEPS: usize = 1 << 17;

/// What an earlier engine left to one shard.
#[derive(Debug)]
pub struct Inheritance {
    pub journal: Recovered,
    pub estate: Estate,
}

#[derive(Debug, Default)]
pub struct Estate {
    survivors: Vec<(Born, UnixStream, Pid, Claim)>,
    lost: Vec<(SandboxId, &'static str)>,
    networks: HashMap<SandboxId, Network>,
}

impl Estate {
    pub fn seats(&self) -> impl Iterator<Item = &Seat> {
        self.survivors.iter().map(|(born, ..)| &*born.seat)
    }
}

/// Reads the journals, reaches the agents, and removes all else. It blocks, and comes before any shard.
pub fn survey(settings: &Settings) -> dsec_linux::Result<Vec<Inheritance>> {
    let budget = settings.journal.budget(&settings.root, settings.shards);
    let budget = budget.map_err(|fault| Error::new("size the journal", fault.message))?;
    let journals = Folder::new(&settings.root, settings.shards).recover(budget).step("read the journal")?;
    let mut kept = Vec::new();
    let inherit = |journal: Recovered| {
        if journal.damaged_bytes > 0 {
            warn!(bytes = journal.damaged_bytes, "left out a torn or damaged part of the journal");
        }
        let mut estate = Estate::default();
        for (id, page) in journal.book.live() {
            let born = page.born();
            let Ok(network) = Network::recall(settings, page) else {
                estate.lost.push((id, "its network rules do not fit the node's new configuration"));
                continue;
            };
            match settings.site.connect_agent(&born.info.id) {
                Err(_) => {
                    estate.lost.push((id, "its node was stopped, its host rebooted or its agent killed"))
                }
                Ok(_) if ![0, settings.keeper_id].contains(&born.lazy_keeper) => {
                    estate.lost.push((id, "its node was killed while it was serving the sandbox's layers"));
                }
                Ok((socket, pid)) => {
                    estate.networks.insert(id, network);
                    kept.push((born.info.id.clone(), pid));
                    estate.survivors.push((born, socket, pid, Claim::stake()));
                }
            }
        }
        Inheritance { journal, estate }
    };
    let inheritances: Vec<_> = journals.into_iter().map(inherit).collect();
    network::sweep(settings, inheritances.iter().flat_map(|each| each.estate.networks.values()));
    settings.site.sweep(&kept).unwrap_or_else(|error| warn!(%error, "cannot remove all that was left"));
    Ok(inheritances)
}

/// Does not wait. A call that comes before its sandbox is ready does.
pub fn settle(shard: &Rc<Shard>, Estate { survivors, lost, mut networks }: Estate) -> Result<()> {
    if survivors.len() + lost.len() > 0 {
        info!(shard = shard.index, adopted = survivors.len(), lost = lost.len(), "took over");
    }
    for (id, why) in lost {
        shard.counters.ended(Ending::Lost);
        let epitaph = Fault::new(Code::SandboxLost, format!("sandbox {id} was lost: {why}")).into();
        shard.ledger.append(Died {
            sandbox: id.to_string(),
            unix_s: now_unix_s(),
            epitaph,
            frees_key: false,
        })?;
    }
    for (born, socket, pid, claim) in survivors {
        shard.counters.adopted();
        let image = serde_json::from_str(&born.image).map_err(Fault::internal)?;
        let mut sandbox = Sandbox::new(*born.info, image)?;
        sandbox.network = networks.remove(&sandbox.id).unwrap_or_default();
        let sandbox = Rc::new(sandbox);
        network::mend(shard, &sandbox);
        // A create that repeats an attempt never got the id. One that repeats a key may have.
        sandbox.claims.set(born.key.is_some().into());
        sandbox.life.borrow_mut().started(shard.timer.now());
        rest::recall(shard, &sandbox);
        supervise::start(shard, &sandbox, Origin::Adoption { socket, pid, seat: *born.seat, claim });
    }
    Ok(())
}

pub(super) async fn take_over(shard: &Rc<Shard>, sandbox: &Rc<Sandbox>, claim: Claim) -> Result<()> {
    // It is not idle while its calls are kept waiting.
    let busy = sandbox.count_call(shard)?;
    let layers = loop {
        match shard.layers.hold(&sandbox.image.layers).await {
            Err(fault) if fault.retryable => shard.timer.sleep(STORE_RETRY_PERIOD).await,
            held => break held?,
        }
    };
    let _ = sandbox.layers.set(layers);
    drop(claim);

    let (call, mut held) = (sandbox.agent.call(Adopt {}).await?, Vec::new());
    while let Some(exec) = call.next_item::<Exec>().await? {
        held.push(exec);
        within("the number of steps that an agent holds", held.len(), 0..=MAX_HELD_STEPS)?;
    }
    steps::adopt(shard, busy, held).await?;
    rest::restore(shard, sandbox).await
}
