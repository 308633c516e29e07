//! A shard: one pinned thread that alone owns its sandboxes and its launcher. This is where its parts are put together.

pub mod clients;
mod housekeeping;
pub mod lanes;
mod mail;
mod pressure;
mod route;
pub mod scratch;
pub mod spread;
mod upkeep;
mod worker;

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dsec_container::space::Backing;
use dsec_journal::Folder;
use dsec_linux::cgroup::Owner;
use dsec_proto::shard::Permit;
use dsec_proto::sheet::Sheet;
use dsec_proto::{Body, Fault, Result};
use dsec_sched::Capacity;
use dsec_sched::sandbox::Event;
use futures_lite::future;
use futures_util::future::join_all;
use rustix::process::Pid;
use tokio::sync::mpsc::{self, Receiver};
use tokio::sync::oneshot;
use tracing::info;

use crate::admission::{ADMITTING_SHARD, Permits, Queue, Queues};
use crate::backend::KINDS;
use crate::borrowed::Holders;
use crate::checkpoints::Checkpoints;
use crate::config::{Fetch, Settings};
use crate::disk::Disk;
use crate::fncall::FnCalls;
use crate::gpus::Gpus;
use crate::host::{Host, ThreadLimits};
use crate::images::{self, Images, Recent};
use crate::launcher::Launcher;
use crate::layers::{self, FailedReads, Layers};
use crate::mesh::{Addresses, Mesh};
use crate::metrics::{self, Latencies};
use crate::network::{Router, RouterProcess};
use crate::recovery::Inherited;
use crate::runtime;
use crate::sandbox::{Environment, FailingRead, Sandboxes};
use crate::timer::Timer;

pub use self::mail::{Mail, Mailboxes, mailboxes};

const REPORT_PERIOD: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Shard {
    index: u16,
    host: Rc<Host>,
    sandboxes: Rc<Sandboxes>,
    fncalls: FnCalls,
    /// On the admitting shard.
    queues: Option<Queues>,
    addresses: Addresses<Mail>,
    relay: Mesh<Body>,
    mesh: Mesh<dsec_proto::shard::Body>,
    latencies: Latencies,
    connections: clients::Connections,
    spread: spread::Spread,
}

impl Shard {
    /// `permits_held` are those of all the node's survivors, with their weights.
    pub async fn start(
        index: u16,
        settings: Arc<Settings>,
        Mailboxes { mail, relayed, own, layers, journal_uses }: Mailboxes,
        cache: OwnedFd,
        Inherited { journal, survivors, lost }: Inherited,
        permits_held: Vec<(Permit, u32)>,
        gpus: Arc<Gpus>,
    ) -> Result<(Rc<Self>, Receiver<Mail>)> {
        let host = Rc::new(host(&settings, layers, cache, gpus.clone()).await?);
        if index == 0 {
            host.launcher.start().await?;
        }
        let (timer, mesh) = (host.timer.clone(), Mesh::new(index, own.0));
        let permits = Permits { mesh: mesh.clone(), timer: timer.clone(), gpus };
        let (workers, new_workers) = mpsc::unbounded_channel();
        let env = Environment {
            node_id: settings.node_id,
            shard: index,
            defaults: settings.defaults,
            scratch_bytes: settings.containers.scratch_bytes,
            network: settings.network.clone(),
            journal_uses,
            cache_id: settings.cache_id,
            engine_ended: settings.engine_ended,
            backends: KINDS.iter().map(|kind| (kind.id, (kind.start)(host.clone()))).collect(),
            checkpoints: Some(Checkpoints::new(host.clone())),
            permits: permits.clone(),
            router: Router::new(RouterProcess::of(&settings), timer.clone()),
            disk: host.disk.clone(),
            workers,
        };
        let shard = Rc::new(Self {
            index,
            sandboxes: Sandboxes::start(env, timer, Folder::new(&settings.root, settings.shards), journal),
            fncalls: FnCalls::new(index, host.clone(), permits)?,
            queues: (index == ADMITTING_SHARD).then(|| queues(&host, permits_held)),
            addresses: mail.0,
            relay: Mesh::new(index, relayed.0),
            mesh,
            latencies: Latencies::default(),
            connections: clients::Connections::of_shard(settings.shards),
            spread: spread::Spread::new(index, settings.shards),
            host,
        });

        // Another shard's first call may be on its way, and must find the survivors.
        if survivors.len() + lost.len() > 0 {
            info!(shard = index, adopted = survivors.len(), lost = lost.len(), "took over");
        }
        lost.into_iter().for_each(|(id, why)| shard.sandboxes.state.send(Event::Found(id, Err(why))));
        for survivor in survivors {
            shard.sandboxes.adopt(&shard.host, survivor)?;
        }
        // What became of the others is counted and written before anyone can ask. A full disk holds nothing up.
        let _ = shard.sandboxes.state.commit().await;
        let (first, second) = (shard.clone(), shard.clone());
        runtime::spawn(shard.relay.clone().serve(relayed.1, move |call, request| {
            runtime::spawn(route::relayed(first.clone(), call, request));
        }));
        runtime::spawn(shard.mesh.clone().serve(own.1, move |call, request| {
            runtime::spawn(route::from_shard(second.clone(), call, request));
        }));
        runtime::spawn(worker::serve_all(shard.clone(), new_workers));
        Ok((shard, mail.1))
    }

    /// Serves until the engine shuts down. The shard that gets `backing` looks after the scratch disk.
    pub async fn run(self: &Rc<Self>, mail: Receiver<Mail>, backing: Option<Backing>) {
        let Host { timer, layers, .. } = &*self.host;
        let report = async {
            loop {
                timer.sleep(REPORT_PERIOD).await;
                self.latencies.report(self.index);
            }
        };
        runtime::spawn(pressure::watch(self.clone()));
        let keeps_house = backing.is_some();
        if let Some(backing) = backing {
            runtime::spawn(housekeeping::run(self.host.clone()));
            runtime::spawn(scratch::keep_backed(self.clone(), backing));
            runtime::spawn(scratch::keep_floor(self.clone()));
            runtime::spawn(upkeep::remove_stale_quota_groups(self.host.clone()));
            runtime::spawn(upkeep::remove_expired_checkpoints(self.host.clone()));
            if self.host.gpus.load().gpus > 0 {
                runtime::spawn(self.host.gpus.clone().recheck(timer.clone()));
            }
        }
        let upkeep = async {
            future::or(
                future::or(timer.run(), layers.run(async |reads| self.taint_readers(reads).await)),
                future::or(report, self.sandboxes.taint_writers()),
            )
            .await;
            false
        };
        let is_final = future::or(self.read_mail(mail), upkeep).await;
        let _ = self.sandboxes.state.commit().await;
        self.latencies.report(self.index);
        layers.leave(is_final).await;
        if keeps_house && is_final {
            housekeeping::leave(&self.host).await;
        }
    }

    /// Never waits for anything but mail, so shards that wait on each other's mailboxes cannot deadlock.
    /// Returns whether the shutdown is final.
    async fn read_mail(self: &Rc<Self>, mut mailbox: Receiver<Mail>) -> bool {
        while let Some(mail) = mailbox.recv().await {
            match mail {
                Mail::Connection(socket, tls) => runtime::spawn(clients::serve(self.clone(), socket, tls)),
                Mail::Lane(lane, hello) => runtime::spawn(lane.serve(hello, clients::on_call(self.clone()))),
                Mail::ListIdle(answer) => drop(answer.send(pressure::longest(self.sandboxes.reclaimable()))),
                Mail::Reclaim(id, answer) => {
                    runtime::spawn(pressure::reclaim_one(self.sandboxes.clone(), id, answer))
                }
                Mail::Evict(id, cause) => drop(self.sandboxes.get(id).map(|it| it.context.taint(cause))),
                Mail::Taint(read, answer) => {
                    let sandboxes = self.sandboxes.clone();
                    runtime::spawn(async move {
                        sandboxes.taint_readers(&read).await;
                        let _ = answer.send(());
                    });
                }
                Mail::Shutdown { is_final } => return is_final,
            }
        }
        false
    }

    /// Its sandboxes, or more than any count if its launcher is at work.
    fn load(&self) -> usize {
        if self.host.launcher.is_idle() { self.sandboxes.count() } else { usize::MAX }
    }

    async fn post(&self, shard: u16, mail: Mail) {
        let _ = self.addresses[usize::from(shard)].send(mail).await;
    }

    /// Gives `None` if the engine is ending.
    async fn ask<T>(&self, shard: u16, request: impl FnOnce(oneshot::Sender<T>) -> Mail) -> Option<T> {
        let (answer, answered) = oneshot::channel();
        self.post(shard, request(answer)).await;
        answered.await.ok()
    }

    /// On every shard.
    async fn taint_readers(&self, reads: &FailedReads) {
        let (settings, threads) = (self.host.settings.clone(), reads.readers.clone());
        let find = move || {
            let owner = |thread: &u32| match Pid::from_raw(thread.cast_signed()) {
                Some(thread) => settings.containers.cgroups().owner(thread),
                None => Owner::Unknown,
            };
            threads.iter().map(owner).chain(threads.is_empty().then_some(Owner::Unknown)).collect()
        };
        let (layer, fault) = (reads.layer, reads.fault.clone());
        let read = Arc::new(FailingRead { layer, fault, readers: runtime::offload(find).await });
        let shards = 0..self.host.settings.shards;
        let answers =
            join_all(shards.map(|shard| self.ask(shard, |answer| Mail::Taint(read.clone(), answer)))).await;
        // The next engine is told of these reads anew.
        if answers.contains(&None) {
            future::pending::<()>().await;
        }
    }

    /// Its part of the metrics, all from memory.
    fn measure(&self) -> Sheet {
        let mut sheet = Sheet::default();
        self.sandboxes.measure(&mut sheet);
        if let Some(queues) = &self.queues {
            queues.measure(&mut sheet);
            self.host.gpus.measure(&mut sheet);
        }
        self.fncalls.measure(&mut sheet);
        metrics::fetched(self.host.layers.fetched(), &mut sheet);
        self.latencies.measure(&mut sheet);
        sheet.gauge("dsec_connections", "Clients' connections.").add(&[], self.connections.count() as f64);
        sheet
    }
}

async fn host(
    settings: &Arc<Settings>,
    mailbox: layers::Mailbox,
    cache: OwnedFd,
    gpus: Arc<Gpus>,
) -> Result<Host> {
    let (location, uploads) = (settings.store.clone(), settings.root.join(images::UPLOADS));
    // Off the shard, so that a bucket's thread is not bound to this core.
    let objects = runtime::offload(move || location.objects(&uploads)).await.map_err(images::fault)?;
    let store = dsec_image::Store::opened_before(objects);
    let (timer, containers) = (Timer::new().map_err(Fault::internal)?, Arc::new(settings.containers.clone()));
    let gauge = containers.gauge().map_err(Fault::internal)?;
    let disk = Rc::new(Disk::new(containers.scratch_bytes, move || gauge.read()));
    let config = layers::Config {
        node_id: settings.node_id,
        is_eager: settings.fetch == Fetch::Eager,
        cache_bytes: settings.cache_bytes,
        containers: containers.clone(),
    };
    Ok(Host {
        settings: settings.clone(),
        images: Images::new(store.clone(), settings.node_id, &settings.registries),
        recent_images: Recent::new(settings.shards),
        layers: Layers::new(config, store, timer.clone(), cache, mailbox),
        launcher: Launcher::new(containers, timer.clone(), disk.clone()),
        holders: Holders::default(),
        gpus,
        threads: ThreadLimits::default(),
        timer,
        disk,
    })
}

fn queues(Host { settings, gpus, .. }: &Host, permits_held: Vec<(Permit, u32)>) -> Queues {
    let cores = settings.cores.len().try_into().unwrap_or(u32::MAX);
    let queue = |what, permits, queue| {
        Queue::new(what, Capacity { permits, queue, cores }, settings.memory.thresholds())
    };
    let sandboxes = queue("sandboxes", settings.max_sandboxes, settings.max_queued);
    permits_held.into_iter().for_each(|(permit, weight)| sandboxes.restore(permit, weight));
    let calls =
        queue("function calls", settings.fncall.permits(settings.usable_cores), settings.fncall.max_queued);
    let gpu_permits = settings.fncall.gpu_permits(settings.usable_cores, gpus.load().gpus);
    Queues {
        sandboxes,
        calls,
        gpu_calls: queue("function calls with GPUs", gpu_permits, settings.fncall.max_queued),
    }
}
