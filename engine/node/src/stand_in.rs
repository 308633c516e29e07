//! One shard's sandboxes on the [stand-in backend](crate::backend::stand_in), for tests and benchmarks. It has the real
//! state machine, admission and journal, and needs neither root nor any of the host.

use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use dsec_container::space;
use dsec_journal::{Folder, Recovered};
use dsec_proto::message::Backend;
use dsec_proto::mux::Mux;
use dsec_proto::{Fault, Link, Result, shard};
use dsec_sched::sandbox::Event;
use dsec_sched::spec::Defaults;
use dsec_sched::{Capacity, Reading, Thresholds};
use futures_lite::future;

use crate::admission::{ADMITTING_SHARD, Permits, Queue};
use crate::backend::stand_in::StandIn;
use crate::config::{journal, network};
use crate::disk::Disk;
use crate::mesh::{self, Mesh};
use crate::network::{Router, RouterProcess};
use crate::runtime::{self, Watched};
use crate::sandbox::{Environment, Sandboxes};
use crate::shard::clients;
use crate::timer::Timer;

const DISK: space::Reading = space::Reading {
    capacity_bytes: 1 << 40,
    used_bytes: 0,
    unwritten_bytes: 0,
    host_free_bytes: 1 << 40,
    has_failed: false,
};

/// Serves calls on sandboxes from a thread of its own, until the process ends. Its journal is in `root`.
pub fn serve(root: &Path, listener: UnixListener, max_sandboxes: u32) -> Result<()> {
    let folder = Folder::new(root, 1);
    let journal =
        folder.recover(journal::Config::default().budget(root)?).map_err(Fault::internal)?.remove(0);
    listener.set_nonblocking(true).map_err(Fault::internal)?;
    let main = async move || run(folder, journal, listener, max_sandboxes).await;
    runtime::start_executor("stand-in", 0, main).map_err(Fault::internal)
}

async fn run(folder: Folder, journal: Recovered, listener: UnixListener, max_sandboxes: u32) {
    let timer = Timer::new().expect("the process has a descriptor left");
    let lost: Vec<_> = journal.index.live().map(|(id, _)| id).collect();
    let no_router = RouterProcess { socket: PathBuf::new(), kill: Arc::new(|| Ok(())), last_ended: None };
    let env = Environment {
        node_id: 0,
        shard: ADMITTING_SHARD,
        defaults: Defaults::default(),
        scratch_bytes: DISK.capacity_bytes,
        network: network::Config::default(),
        journal_uses: Arc::default(),
        checkpoints: None,
        cache_id: 0,
        engine_ended: None,
        backends: vec![(Backend::Container, Rc::new(StandIn))],
        permits: Permits { mesh: admit(max_sandboxes), timer: timer.clone() },
        router: Router::new(no_router, timer.clone()),
        disk: Rc::new(Disk::new(DISK.capacity_bytes, || Ok(DISK))),
        workers: tokio::sync::mpsc::unbounded_channel().0,
    };
    let sandboxes = Sandboxes::start(env, timer.clone(), folder, journal);
    lost.into_iter()
        .for_each(|id| sandboxes.state.send(Event::Found(id, Err("a stand-in ends with its engine"))));

    let listener = Watched::new(listener.into());
    let accept = async {
        loop {
            let (socket, timer, sandboxes) =
                (clients::next_connection(&timer, &listener).await, timer.clone(), sandboxes.clone());
            runtime::spawn(async move {
                let on_call = |call: dsec_proto::Call, request| {
                    let sandboxes = sandboxes.clone();
                    runtime::spawn(async move {
                        let outcome = sandboxes.answer(&call, request).await;
                        call.finish(outcome);
                    });
                };
                clients::converse(&timer, socket, None, &Link::new(Mux::callee(None)), on_call).await;
            });
        }
    };
    future::or(timer.run(), accept).await;
}

fn admit(permits: u32) -> Mesh<shard::Body> {
    let (addresses, mut mailboxes) = mesh::mailboxes(1);
    let thresholds = Thresholds { burst_allowance_bytes: 0, ..Thresholds::of_node(0) };
    let queue = Rc::new(Queue::new("sandboxes", Capacity { permits, queue: permits, cores: 1 }, thresholds));
    queue.observe(Reading { available_bytes: u64::MAX, free_bytes: u64::MAX, stall: 0.0 }, Instant::now());
    let mesh = Mesh::new(ADMITTING_SHARD, addresses);
    runtime::spawn(mesh.clone().serve(mailboxes.remove(0), move |call, request: shard::Body| {
        let queue = queue.clone();
        runtime::spawn(async move {
            let outcome = async { queue.answer(&call, request.try_into()?).await }.await;
            call.finish(outcome);
        });
    }));
    mesh
}
