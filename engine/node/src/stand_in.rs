//! Shards on the [stand-in backend](crate::backend::stand_in), for tests and benchmarks. They have the real lanes, state
//! machine, admission and journal, and need neither root nor any of the host. A listing covers one shard.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use dsec_container::space;
use dsec_journal::{Folder, Recovered};
use dsec_proto::frame::Frame;
use dsec_proto::message::Backend;
use dsec_proto::mux::Mux;
use dsec_proto::{Body, Call, Fault, Link, Result, shard};
use dsec_sched::sandbox::Event;
use dsec_sched::spec::Defaults;
use dsec_sched::{Capacity, Reading, Thresholds};
use futures_lite::future;
use tokio::sync::mpsc::Receiver;

use crate::admission::{Permits, Queue};
use crate::backend::stand_in::StandIn;
use crate::config::{journal, network};
use crate::disk::Disk;
use crate::journal::Uses;
use crate::mesh::{self, Addresses, Frames, Mesh};
use crate::network::{Router, RouterProcess};
use crate::runtime::{self, Watched};
use crate::sandbox::{Environment, Sandboxes};
use crate::shard::clients;
use crate::shard::lanes::{self, Home, Lane};
use crate::shard::spread::Spread;
use crate::timer::Timer;

const DISK: space::Reading = space::Reading {
    capacity_bytes: 1 << 40,
    used_bytes: 0,
    unwritten_bytes: 0,
    host_free_bytes: 1 << 40,
    has_failed: false,
};

/// Admission chooses among as many as a node of the report has.
const CORES: u32 = 192;

enum Mail {
    Connection(OwnedFd),
    Lane(Lane, Arc<[u8]>),
}

struct Shard {
    index: u16,
    shards: u16,
    sandboxes: Rc<Sandboxes>,
    spread: Spread,
    addresses: Addresses<Mail>,
}

/// Serves calls on sandboxes from threads of its own, until the process ends. Its journal is in `root`.
pub fn serve(root: &Path, listener: UnixListener, shards: u16, max_sandboxes: u32) -> Result<()> {
    let (folder, uses) = (Folder::new(root, shards), Uses::default());
    let journals = folder.recover(journal::Config::default().budget(root)?).map_err(Fault::internal)?;
    listener.set_nonblocking(true).map_err(Fault::internal)?;
    let ((addresses, mailboxes), (peers, peer_mailboxes)) =
        (mesh::mailboxes(shards), mesh::mailboxes(shards));
    let (cores, mut listener) = (core_affinity::get_core_ids().unwrap_or_default(), Some(listener));
    let parts = journals.into_iter().zip(mailboxes).zip(peer_mailboxes).zip(cores.iter().cycle());
    for (index, (((journal, mailbox), from_peers), core)) in (0..).zip(parts) {
        let (folder, uses, addresses, peers, listener) =
            (folder.clone(), uses.clone(), addresses.clone(), peers.clone(), listener.take());
        let main = async move || {
            let timer = Timer::new().expect("the process has a descriptor left");
            let permits = Permits {
                mesh: admit(Mesh::new(index, peers), from_peers, max_sandboxes),
                timer: timer.clone(),
                gpus: Arc::default(),
            };
            let sandboxes = sandboxes(index, permits, folder, journal, uses);
            let shard =
                Rc::new(Shard { index, shards, sandboxes, spread: Spread::new(index, shards), addresses });
            listener.into_iter().for_each(|listener| runtime::spawn(shard.clone().accept(listener)));
            future::or(timer.run(), shard.read_mail(mailbox)).await;
        };
        runtime::start_executor(&format!("shard-{index}"), core.id, main).map_err(Fault::internal)?;
    }
    Ok(())
}

fn sandboxes(
    shard: u16,
    permits: Permits,
    folder: Folder,
    journal: Recovered,
    journal_uses: Uses,
) -> Rc<Sandboxes> {
    let timer = permits.timer.clone();
    let lost: Vec<_> = journal.index.live().map(|(id, _)| id).collect();
    let no_router = RouterProcess { socket: PathBuf::new(), kill: Arc::new(|| Ok(())), last_ended: None };
    let env = Environment {
        node_id: 0,
        shard,
        defaults: Defaults::default(),
        scratch_bytes: DISK.capacity_bytes,
        network: network::Config::default(),
        journal_uses,
        checkpoints: None,
        cache_id: 0,
        engine_ended: None,
        backends: vec![(Backend::Container, Rc::new(StandIn))],
        permits,
        router: Router::new(no_router, timer.clone()),
        disk: Rc::new(Disk::new(DISK.capacity_bytes, || Ok(DISK))),
        workers: tokio::sync::mpsc::unbounded_channel().0,
    };
    let sandboxes = Sandboxes::start(env, timer, folder, journal);
    lost.into_iter()
        .for_each(|id| sandboxes.state.send(Event::Found(id, Err("a stand-in ends with its engine"))));
    sandboxes
}

/// Only the admitting shard is ever asked.
fn admit(mesh: Mesh<shard::Body>, mailbox: Receiver<Frames>, permits: u32) -> Mesh<shard::Body> {
    let thresholds = Thresholds { burst_allowance_bytes: 0, ..Thresholds::of_node(0) };
    let queue =
        Rc::new(Queue::new("sandboxes", Capacity { permits, queue: permits, cores: CORES }, thresholds));
    queue.observe(Reading { available_bytes: u64::MAX, free_bytes: u64::MAX, stall: 0.0 }, Instant::now());
    runtime::spawn(mesh.clone().serve(mailbox, move |call, request: shard::Body| {
        let queue = queue.clone();
        runtime::spawn(async move {
            let outcome = async { queue.answer(&call, request.try_into()?).await }.await;
            call.finish(outcome);
        });
    }));
    mesh
}

impl Shard {
    async fn accept(self: Rc<Self>, listener: UnixListener) {
        let listener = Watched::new(listener.into());
        for shard in self.addresses.iter().cycle() {
            let _ =
                shard.send(Mail::Connection(clients::next_connection(self.timer(), &listener).await)).await;
        }
    }

    async fn read_mail(self: Rc<Self>, mut mailbox: Receiver<Mail>) {
        while let Some(mail) = mailbox.recv().await {
            match mail {
                Mail::Connection(socket) => runtime::spawn(self.clone().converse(socket)),
                Mail::Lane(lane, hello) => runtime::spawn(lane.serve(hello, self.on_call())),
            }
        }
    }

    async fn converse(self: Rc<Self>, socket: OwnedFd) {
        let drive = async |link: &_, stream: &_| lanes::drive(&self, link, stream, self.on_call()).await;
        clients::converse(self.timer(), socket, None, &Link::new(Mux::callee(None)), drive).await;
    }

    fn on_call(&self) -> impl Fn(Call, Body) + use<> {
        let sandboxes = self.sandboxes.clone();
        move |call, request| {
            let sandboxes = sandboxes.clone();
            runtime::spawn(async move {
                let outcome = sandboxes.answer(&call, request).await;
                call.finish(outcome);
            });
        }
    }
}

impl Home for Rc<Shard> {
    fn index(&self) -> u16 {
        self.index
    }

    fn shards(&self) -> u16 {
        self.shards
    }

    fn timer(&self) -> &Timer {
        self.sandboxes.state.timer()
    }

    fn choose(&self, opening: &Frame<Body>, open_calls: usize) -> u16 {
        self.spread.lane_of(opening, || self.sandboxes.count() + open_calls)
    }

    fn hand_over(&self, shard: u16, lane: Lane, hello: Arc<[u8]>) {
        let address = self.addresses[usize::from(shard)].clone();
        runtime::spawn(async move { drop(address.send(Mail::Lane(lane, hello)).await) });
    }
}
