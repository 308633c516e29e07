//! What an earlier engine left. Anything that the journal does not know was half made, and is swept away.

use std::collections::HashSet;
use std::sync::Arc;

use dsec_journal::{Damage, Folder, History, Index, Recovered};
use dsec_linux::{Context, Error};
use dsec_proto::SandboxId;
use dsec_proto::message::MarkKind;
use tracing::{error, warn};

use crate::backend::{self, Absent, Description, KINDS};
use crate::checkpoints::folder_name;
use crate::config::Settings;
use crate::last_loss::LastLoss;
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
    settings.containers.await_dumps();
    let live = journals.iter().flat_map(|journal| journal.index.live());
    let manifests = live.flat_map(|(_, history)| history.marks().held()).filter_map(|marked| marked.manifest);
    let held: HashSet<_> = manifests
        .flat_map(|it| (0..it.parts.len()).map(move |part| folder_name(&it.checkpoint.id, part)))
        .collect();
    let last_loss = LastLoss::read(&settings.root);
    let inherit = |journal: Recovered| {
        let Damage { repaired_bytes, torn_bytes, lost_bytes } = journal.damage;
        if lost_bytes > 0 {
            error!(lost_bytes, "the journal has lost records; ending all sandboxes, and refusing new keys");
        } else if repaired_bytes + torn_bytes > 0 {
            warn!(repaired_bytes, torn_bytes, "the journal was torn or damaged, and has been repaired");
        }
        let (mut survivors, mut lost) = (Vec::new(), Vec::new());
        for (id, history) in journal.index.live() {
            match find(settings, history, &journal.index, &last_loss) {
                Ok(survivor) => survivors.push(survivor),
                Err(why) => lost.push((id, why)),
            }
        }
        Inherited { journal, survivors, lost }
    };
    let shards: Vec<_> = journals.into_iter().map(inherit).collect();
    let survivors: Vec<_> = shards.iter().flat_map(|shard| &shard.survivors).collect();
    let names: HashSet<_> = survivors.iter().map(|survivor| survivor.about.name.as_str()).collect();
    let is_kept =
        |name: &str| held.contains(name) && name.split_once('-').is_some_and(|(id, _)| names.contains(id));
    settings
        .containers
        .sweep_checkpoints(is_kept)
        .unwrap_or_else(|error| warn!(%error, "cannot remove all old checkpoints"));
    sweep(settings, &survivors);
    Ok(shards)
}

fn find(
    settings: &Arc<Settings>,
    history: &History,
    index: &Index,
    last_loss: &LastLoss,
) -> Result<Survivor, &'static str> {
    let created = history.created();
    // What is lost may be a command's key, or stricter network rules.
    if Some(created.info.created_unix_s) <= index.loss_unix_s {
        return Err("the node's journal has lost records, which may have been about it");
    }
    let has_layers = [0, settings.cache_id].contains(&created.lazy_cache);
    let network = Recalled::from(history, &settings.network);
    let network = network.map_err(|_| "its network rules do not fit the node's new configuration")?;
    let about = Description::recall(created).map_err(|_| "this version of dsec cannot read its record")?;
    let pending = index.history(about.spec.group.unwrap_or(about.id)).and_then(|head| head.marks().pending());
    if pending.is_some_and(|pending| pending.mark.kind == MarkKind::Rollback) {
        return Ok(Survivor { about, network, found: Box::new(Absent), claim: Claim::stake() });
    }
    let kind = KINDS
        .iter()
        .find(|kind| kind.id == about.spec.backend)
        .ok_or("this build of dsec lacks its backend")?;
    let found = (kind.find)(settings, &about).map_err(|_| last_loss.explain(about.created_unix_s))?;
    if !has_layers {
        return Err("the node's cache was killed while it was serving the sandbox's layers");
    }
    Ok(Survivor { about, network, found, claim: Claim::stake() })
}

fn sweep(settings: &Arc<Settings>, kept: &[&Survivor]) {
    if settings.has_router {
        RouterProcess::of(settings).sweep(kept.iter().filter_map(|survivor| survivor.network.slot()));
    }
    let agents: Vec<_> = kept
        .iter()
        .filter(|survivor| survivor.found.is_on_host())
        .map(|survivor| (survivor.about.name.clone(), survivor.found.agent()))
        .collect();
    backend::sweep_vms(settings, |name| agents.iter().any(|(kept, _)| kept == name))
        .and(settings.containers.sweep(&agents))
        .unwrap_or_else(|error| warn!(%error, "cannot remove all that was left"));
    let permits: Vec<_> = kept.iter().map(|survivor| survivor.about.permit.number).collect();
    backend::sweep_devices(settings.node_id, &permits);
}
