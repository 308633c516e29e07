//! The engine process: it starts the shards, and ends when the supervisor hangs up.

use std::sync::{Arc, mpsc};

use dsec_container::gpu::Inventory;
use dsec_linux::channel::Channel;
use dsec_linux::{Context, Error, Result};
use tracing::warn;

use crate::config::{Settings, Tls};
use crate::gpus::Gpus;
use crate::interface::{self, Shutdown};
use crate::shard::{self, Mail, Shard, clients};
use crate::{draining, recovery, runtime};

pub fn run() -> Result<()> {
    // It is started through a descriptor, whose number would be its name.
    rustix::thread::set_name(c"dsec-engine").step("name the engine")?;
    let _flush_on_exit = crate::logging::init_lossy();
    interface::check()?;
    let supervisor = Channel::from_stdin().step("reach the supervisor")?;
    let (settings, mut listeners) = supervisor.receive::<Settings>().step("hear from the supervisor")?;
    let settings = Arc::new(settings);

    let identity = settings.tls.as_ref().map(Tls::read).transpose()?;
    std::sync::LazyLock::force(&crate::state::START_UNIX_S);
    draining::recall(&settings.root);
    let inherited = recovery::recover(&settings)?;
    if let Err(error) = settings.containers.watch_for_lost_writes() {
        // The sandboxes that have filled the disk can only be ended by an engine.
        warn!(%error, "cannot watch the scratch disk for lost writes");
    }
    let mut backing = Some(shard::scratch::back(&settings)?);
    let survivors = inherited.iter().flat_map(|shard| &shard.survivors);
    let mut permits_held: Vec<_> =
        survivors.map(|survivor| (survivor.about.permit.clone(), survivor.about.spec.weight())).collect();

    let gpus_held = permits_held.iter().filter_map(|(permit, _)| permit.gpus.clone());
    let max_sharing = settings.fncall.max_sharing_a_gpu as usize;
    let gpus = Arc::new(Gpus::new(Inventory::find(&settings.cdi_dirs), max_sharing, gpus_held));

    // Each shard reports twice: when it is ready, and when it has finished.
    let (report, reports) = mpsc::channel();
    let (addresses, mailboxes) = shard::mailboxes(settings.shards);
    for (((index, mailboxes), inherited), core) in
        (0..).zip(mailboxes).zip(inherited).zip(settings.cores.iter().cycle())
    {
        let (settings, report, gpus) = (settings.clone(), report.clone(), gpus.clone());
        // The first shard accepts connections, gives out permits and looks after the scratch disk.
        let backing = backing.take();
        let (listeners, permits_held) = (std::mem::take(&mut listeners), std::mem::take(&mut permits_held));
        let tls_of = |listener| identity.clone().filter(|_| settings.tls_listeners.contains(&listener));
        let listeners: Vec<_> = listeners.into_iter().zip((0..).map(tls_of)).collect();
        let cache = supervisor.receive_descriptors().step("hear from the supervisor")?.pop();
        let cache = cache.ok_or_else(|| Error::new("start a shard", "it has too few descriptors"))?;
        runtime::start_executor(&format!("shard-{index}"), *core, async move || {
            match Shard::start(index, settings, mailboxes, cache, inherited, permits_held, gpus).await {
                Ok((shard, mail)) => {
                    for (listener, tls) in listeners {
                        runtime::spawn(clients::accept(shard.clone(), listener, tls));
                    }
                    let _ = report.send(Ok(()));
                    shard.run(mail, backing).await;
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
    supervisor.send(&(), &[]).step("answer the supervisor")?;
    let is_final = supervisor.receive::<Shutdown>().is_ok();
    addresses.iter().for_each(|shard| drop(shard.blocking_send(Mail::Shutdown { is_final })));
    hear_from_all()
}
