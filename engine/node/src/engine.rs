//! The engine process: it starts the shards, and ends when the keeper hangs up.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use dsec_container::Containers;
use dsec_linux::channel::Channel;
use dsec_linux::{Context, Error, Result};
use serde::{Deserialize, Serialize};

use crate::config::{Defaults, Fetch, Tls};
use crate::keeper::interface::{self, Farewell};
use crate::runtime;
use crate::sandbox::adopt;
use crate::shard::mesh::{self, Mail};
use crate::shard::{Shard, clients};

/// All that the keeper has decided. The keeper may be of an older build: see [`interface`] before adding a field.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub node_id: u32,
    pub shards: u16,
    /// The cores that the node may run on.
    pub cores: Vec<usize>,
    /// How many of them it can keep busy, which is fewer under a CPU limit of its own.
    pub usable_cores: usize,
    pub seats: u32,
    pub queue: u32,
    pub defaults: Defaults,
    pub fncall: crate::fncall::Config,
    pub journal: crate::ledger::Config,
    pub memory: crate::memory::Settings,
    pub orphan_timeout_s: f64,
    pub root: PathBuf,
    pub token: Option<String>,
    pub site: Containers,
    pub store: PathBuf,
    pub cache_bytes: u64,
    pub fetch: Fetch,
    /// Random, and never 0. Lazy layers end with the keeper that serves them.
    pub keeper_id: u64,
    /// When the last engine was found to have ended, if this keeper had one.
    pub engine_ended: Option<std::time::SystemTime>,
    #[serde(default)]
    pub network: crate::network::Config,
    #[serde(default)]
    pub microvm: crate::microvm::Config,
    /// Whether a router runs, which may have links of the last engine's.
    #[serde(default)]
    pub has_router: bool,
    /// No router has died since this time.
    #[serde(default)]
    pub router_ended: Option<std::time::SystemTime>,
    #[serde(default)]
    pub is_burst: bool,
    /// Each engine reads the files anew, so an upgrade also renews the certificate.
    #[serde(default)]
    pub tls: Option<Tls>,
    /// The places of the listeners that speak it.
    #[serde(default)]
    pub tls_listeners: Vec<usize>,
}

impl Settings {
    /// A limit of all that the node has is none.
    pub fn cpu_quota(&self, millis: u32) -> Option<u64> {
        Some(millis.into()).filter(|millis| *millis < 1000 * self.usable_cores as u64)
    }

    pub fn cores_of(&self, seat: &dsec_proto::message::Seat) -> Vec<usize> {
        seat.cores.iter().map(|index| self.cores[*index as usize]).collect()
    }
}

pub fn run() -> Result<()> {
    // It is started through a descriptor, whose number would be its name.
    rustix::thread::set_name(c"dsec-engine").step("name the engine")?;
    let _flush_on_exit = crate::logging::init_lossy();
    interface::check()?;
    let keeper = Channel::from_stdin().step("reach the keeper")?;
    let (settings, mut listeners) = keeper.receive::<Settings>().step("hear from the keeper")?;
    let settings = Arc::new(settings);

    let identity = settings.tls.as_ref().map(Tls::read).transpose()?;
    crate::cluster::recall(&settings);
    let inheritances = adopt::survey(&settings)?;
    let mut seats_taken: Vec<_> = inheritances.iter().flat_map(|each| each.estate.seats()).cloned().collect();

    // Each shard reports twice: when it is ready, and when it has finished.
    let (report, reports) = mpsc::channel();
    let (addresses, mailboxes) = mesh::mailboxes(settings.shards);
    let mailboxes = mailboxes.into_iter().zip(crate::layers::mailboxes(settings.shards));
    let shards = (0..).zip(mailboxes).zip(inheritances).zip(settings.cores.iter().cycle());
    for (((index, (mailbox, layer_mailbox)), inheritance), core) in shards {
        let (settings, addresses, report) = (settings.clone(), addresses.clone(), report.clone());
        // The first shard accepts connections and gives out seats.
        let (listeners, seats_taken) = (std::mem::take(&mut listeners), std::mem::take(&mut seats_taken));
        let tls_of = |place| identity.clone().filter(|_| settings.tls_listeners.contains(&place));
        let listeners: Vec<_> = listeners.into_iter().zip((0..).map(tls_of)).collect();
        let cache = keeper.receive_descriptors().step("hear from the keeper")?.pop();
        let cache = cache.ok_or_else(|| Error::new("start a shard", "it has too few descriptors"))?;
        runtime::start_executor(&format!("shard-{index}"), *core, async move || {
            match Shard::start(index, settings, addresses, cache, layer_mailbox, inheritance, &seats_taken)
                .await
            {
                Ok(shard) => {
                    listeners.into_iter().for_each(|(listener, tls)| {
                        runtime::spawn(clients::accept(shard.clone(), listener, tls))
                    });
                    let _ = report.send(Ok(()));
                    shard.run(mailbox).await;
                    let _ = report.send(Ok(()));
                }
                Err(fault) => drop(report.send(Err(fault))),
            }
        })
        .step("start a shard")?;
    }
    drop(report);
    let hear_from_all = || {
        (0..settings.shards).try_for_each(|_| match reports.recv() {
            Ok(outcome) => outcome.map_err(|fault| Error::new("start a shard", fault.message)),
            Err(_) => Err(Error::new("start a shard", "it ended early; is io_uring turned off?")),
        })
    };

    hear_from_all()?;
    keeper.send(&(), &[]).step("answer the keeper")?;
    let is_final = keeper.receive::<Farewell>().is_ok();
    addresses.iter().for_each(|shard| drop(shard.blocking_send(Mail::Shutdown { is_final })));
    hear_from_all()
}
