//! What an earlier engine left. Anything that the journal does not know was half made, and is swept away.

use std::sync::Arc;

use dsec_journal::{Damage, Folder, History, Recovered};
use dsec_linux::{Context, Error};
use dsec_proto::SandboxId;
use tracing::{error, warn};

use crate::backend::{self, Description, KINDS};
use crate::config::Settings;
use crate::layers::Claim;
use crate::network::{Recalled, RouterProcess};
use crate::sandbox::Survivor;

/// One shard's part.
#[derive(Debug)]
pub struct Inherited {
    pub journal: Recovered,
    pub survivors: Vec<Survivor>,
    pub lost: Vec<(SandboxId, &'static str)>,
}

/// Reads the journals, reaches the agents, and removes all else. It blocks, and comes before any shard.
pub fn recover(settings: &Arc<Settings>) -> dsec_linux::Result<Vec<Inherited>> {
    let budget = settings.journal.budget(&settings.root);
    let budget = budget.map_err(|fault| Error::new("size the journal", fault.message))?;
    let journals = Folder::new(&settings.root, settings.shards).recover(budget).step("read the journal")?;
    let inherit = |journal: Recovered| {
        let Damage { repaired_bytes, torn_bytes, lost_bytes } = journal.damage;
        if lost_bytes > 0 {
            error!(lost_bytes, "the journal has lost records; ending all sandboxes, and refusing new keys");
        } else if repaired_bytes + torn_bytes > 0 {
            warn!(repaired_bytes, torn_bytes, "the journal was torn or damaged, and has been repaired");
        }
        let (mut survivors, mut lost) = (Vec::new(), Vec::new());
        for (id, history) in journal.index.live() {
            match find(settings, history, journal.index.loss_unix_s) {
                Ok(survivor) => survivors.push(survivor),
                Err(why) => lost.push((id, why)),
            }
        }
        Inherited { journal, survivors, lost }
    };
    let shards: Vec<_> = journals.into_iter().map(inherit).collect();
    sweep(settings, &shards.iter().flat_map(|shard| &shard.survivors).collect::<Vec<_>>());
    Ok(shards)
}

fn find(
    settings: &Arc<Settings>,
    history: &History,
    loss_unix_s: Option<f64>,
) -> Result<Survivor, &'static str> {
    let created = history.created();
    // What is lost may be a command's key, or stricter network rules.
    if Some(created.info.created_unix_s) <= loss_unix_s {
        return Err("the node's journal has lost records, which may have been about it");
    }
    let has_layers = [0, settings.cache_id].contains(&created.lazy_cache);
    let network = Recalled::from(history, &settings.network);
    let network = network.map_err(|_| "its network rules do not fit the node's new configuration")?;
    let about = Description::recall(created).map_err(|_| "this version of dsec cannot read its record")?;
    let kind = KINDS
        .iter()
        .find(|kind| kind.id == about.spec.backend)
        .ok_or("this build of dsec lacks its backend")?;
    let found = (kind.find)(settings, &about)
        .map_err(|_| "its node was stopped, its host rebooted or its agent killed")?;
    if !has_layers {
        return Err("the node's cache was killed while it was serving the sandbox's layers");
    }
    Ok(Survivor { about, network, found, claim: Claim::stake() })
}

fn sweep(settings: &Arc<Settings>, kept: &[&Survivor]) {
    if settings.has_router {
        RouterProcess::of(settings).sweep(kept.iter().filter_map(|survivor| survivor.network.slot()));
    }
    let agents: Vec<_> =
        kept.iter().map(|survivor| (survivor.about.name.clone(), survivor.found.agent())).collect();
    backend::sweep_vms(settings, |name| agents.iter().any(|(kept, _)| kept == name))
        .and(settings.containers.sweep(&agents))
        .unwrap_or_else(|error| warn!(%error, "cannot remove all that was left"));
    let permits: Vec<_> = kept.iter().map(|survivor| survivor.about.permit.number).collect();
    backend::sweep_devices(settings.node_id, &permits);
}
