//! Taking over the sandboxes of an earlier engine.
//!
//! The journal says which sandboxes clients were told of, and each agent says what ran in it since the
//! last write. Anything that the journal does not know was half made, and is swept away.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dsec_journal::{Folder, Recovered};
use dsec_linux::{Context, Error};
use dsec_proto::message::{Adopt, Born, Died, Exec, Seat};
use dsec_proto::{Code, Fault, Result, SandboxId};
use dsec_sched::{Ending, State};
use rustix::process::Pid;
use tracing::{info, warn};

use super::machine::{Found, Guest, Machine};
use super::plan::within;
use super::supervise::{self, Origin};
use super::{Sandbox, describe, rest, steps};
use crate::layers::Claim;
use crate::ledger::now_unix_s;
use crate::network::{self, Network};
use crate::node::Settings;
use crate::shard::Shard;
use crate::{fullvm, microvm};

const RETRY_PERIOD: Duration = Duration::from_secs(1);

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
    survivors: Vec<(Born, Remains, Claim)>,
    lost: Vec<(SandboxId, &'static str)>,
    networks: HashMap<SandboxId, Network>,
}

#[derive(Debug)]
enum Remains {
    Container(UnixStream, Pid),
    Machine(Box<Found>),
}

impl Remains {
    fn find(settings: &Arc<Settings>, born: &Born) -> dsec_linux::Result<Self> {
        if born.info.backend != describe::CONTAINER {
            return Found::find(settings, &born.info, &born.seat).map(|found| Self::Machine(found.into()));
        }
        settings.site.connect_agent(&born.info.id).map(|(socket, pid)| Self::Container(socket, pid))
    }
}

impl Estate {
    pub fn seats(&self) -> impl Iterator<Item = &Seat> {
        self.survivors.iter().map(|(born, ..)| &*born.seat)
    }
}

/// Reads the journals, reaches the agents, and removes all else. It blocks, and comes before any shard.
pub fn survey(settings: &Arc<Settings>) -> dsec_linux::Result<Vec<Inheritance>> {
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
            match Remains::find(settings, &born) {
                Err(_) => {
                    estate.lost.push((id, "its node was stopped, its host rebooted or its agent killed"))
                }
                Ok(_) if ![0, settings.keeper_id].contains(&born.lazy_keeper) => {
                    estate.lost.push((id, "its node was killed while it was serving the sandbox's layers"));
                }
                Ok(remains) => {
                    let agent = if let Remains::Container(_, pid) = remains { Some(pid) } else { None };
                    estate.networks.insert(id, network);
                    kept.push((born.info.id.clone(), agent));
                    estate.survivors.push((born, remains, Claim::stake()));
                }
            }
        }
        Inheritance { journal, estate }
    };
    let inheritances: Vec<_> = journals.into_iter().map(inherit).collect();
    network::sweep(settings, inheritances.iter().flat_map(|each| each.estate.networks.values()));
    let machines = microvm::sweep(settings, |name| kept.iter().any(|(id, _)| id == name));
    machines
        .and(settings.site.sweep(&kept))
        .unwrap_or_else(|error| warn!(%error, "cannot remove all that was left"));
    let seats: Vec<_> =
        inheritances.iter().flat_map(|each| each.estate.seats()).map(|seat| seat.number).collect();
    fullvm::sweep(settings.node_id, &seats);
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
    for (born, remains, claim) in survivors {
        shard.counters.adopted();
        let image = serde_json::from_str(&born.image).map_err(Fault::internal)?;
        let seat = *born.seat;
        let (machine, origin) = match remains {
            Remains::Container(socket, pid) => (None, Origin::Adoption { socket, pid, seat, claim }),
            Remains::Machine(found) => (Some(Machine::of(*found)?), Origin::AdoptedMachine { seat, claim }),
        };
        let mut sandbox = Sandbox::new(*born.info, image, machine)?;
        sandbox.network = networks.remove(&sandbox.id).unwrap_or_default();
        let sandbox = Rc::new(sandbox);
        network::mend(shard, &sandbox);
        // A create that repeats an attempt never got the id. One that repeats a key may have.
        sandbox.claims.set(born.key.is_some().into());
        sandbox.life.borrow_mut().started(shard.timer.now());
        rest::recall(shard, &sandbox);
        supervise::start(shard, &sandbox, origin);
    }
    Ok(())
}

pub(super) async fn take_over(shard: &Rc<Shard>, sandbox: &Rc<Sandbox>, claim: Claim) -> Result<()> {
    // It is not idle while its calls are kept waiting.
    let busy = sandbox.count_call(shard)?;
    let layers = persist(shard, || shard.layers.hold(&sandbox.image.layers)).await?;
    let _ = sandbox.layers.set(layers);
    drop(claim);

    let is_paused = sandbox.life.borrow().state() == State::Paused;
    let held = match Guest::of(shard, sandbox) {
        Some(guest) if guest.rejoin(is_paused).await? => guest.held_steps().await?,
        Some(_) => return Ok(()),
        None => Ok(held_steps(sandbox).await?),
    };
    steps::adopt(shard, busy, held).await?;
    rest::restore(shard, sandbox).await
}

pub(super) async fn held_steps(sandbox: &Sandbox) -> Result<Vec<Exec>> {
    let (call, mut held) = (sandbox.agent().call(Adopt {}).await?, Vec::new());
    while let Some(exec) = call.next_item::<Exec>().await? {
        held.push(exec);
        within("the number of steps that an agent holds", held.len(), 0..=MAX_HELD_STEPS)?;
    }
    Ok(held)
}

/// Tries for as long as a retry can help.
pub(super) async fn persist<T, F: Future<Output = Result<T>>>(
    shard: &Shard,
    attempt: impl Fn() -> F,
) -> Result<T> {
    loop {
        match attempt().await {
            Err(fault) if fault.retryable => shard.timer.sleep(RETRY_PERIOD).await,
            outcome => return outcome,
        }
    }
}
