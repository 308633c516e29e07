//! A shard: one pinned thread that alone owns its sandboxes and its launcher.

pub mod clients;
mod desk;
pub mod disk;
mod latency;
pub mod mesh;
mod patience;
mod pressure;
mod route;
pub mod worker;

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dsec_image::Image;
use dsec_journal::{Folder, Page};
use dsec_proto::message::{Create, Seat};
use dsec_proto::{Call, Fault, Result, SandboxId, project};
use futures_lite::future;
use tokio::sync::mpsc::Receiver;

use crate::cluster::Recent;
use crate::config::Fetch;
use crate::fncall::{Pools, language};
use crate::images::{self, Images};
use crate::layers::{self, Held, Layers};
use crate::ledger::{self, Ledger};
use crate::metrics::Counters;
use crate::network::Router;
use crate::node::Settings;
use crate::runtime;
use crate::sandbox::adopt::{self, Inheritance};
use crate::sandbox::container::Launcher;
use crate::sandbox::crew::Crew;
use crate::sandbox::steps::Flights;
use crate::sandbox::{Sandbox, Sandboxes};
use crate::timer::Timer;
use desk::Desk;
use disk::Disk;
use latency::Latencies;
use mesh::{Addresses, Mail, Mesh};

pub use desk::{keep_seat, loads, take_seat, take_turn};
pub use patience::Patience;

const REPORT_PERIOD: Duration = Duration::from_secs(60);

/// The project in which a call makes things. One that is confined to none sees the sandboxes of all.
pub fn project_of(call: &Call) -> &str {
    call.project.as_deref().unwrap_or(project::DEFAULT)
}

#[derive(Debug)]
pub struct Shard {
    pub index: u16,
    pub settings: Arc<Settings>,
    pub timer: Timer,
    pub images: Images,
    pub recent_images: Recent,
    pub layers: Layers,
    pub launcher: Launcher,
    pub router: Router,
    pub disk: Disk,
    pub sandboxes: Sandboxes,
    pub ledger: Ledger,
    pub flights: Flights,
    pub crew: Crew,
    pub pools: Pools,
    pub mesh: Mesh,
    /// These two are used on one shard only.
    seats: Desk,
    turns: Desk,
    pub counters: Counters,
    pub latencies: Latencies,
    pub connections: Cell<usize>,
    /// Counts the creates that this shard has dealt out.
    dealt: Cell<u16>,
}

impl Shard {
    pub async fn start(
        index: u16,
        settings: Arc<Settings>,
        addresses: Addresses,
        cache: OwnedFd,
        layer_mailbox: layers::Mailbox,
        Inheritance { journal, estate }: Inheritance,
        seats_taken: &[Seat],
    ) -> Result<Rc<Self>> {
        let directory = settings.store.clone();
        let store =
            runtime::offload(move || dsec_image::Store::open(&directory)).await.map_err(images::fault)?;
        let timer = Timer::new().map_err(Fault::internal)?;
        let layer_config = layers::Config {
            node_id: settings.node_id,
            is_eager: settings.fetch == Fetch::Eager,
            cache_bytes: settings.cache_bytes,
            containers: Arc::new(settings.site.clone()),
        };
        let shard = Rc::new(Self {
            index,
            timer: timer.clone(),
            images: Images::new(store.clone()),
            recent_images: Recent::new(settings.shards),
            layers: Layers::new(layer_config, store, timer, cache, layer_mailbox),
            launcher: Launcher::start(&settings.site).await?,
            router: Router::default(),
            disk: Disk::default(),
            sandboxes: Sandboxes::default(),
            mesh: Mesh::new(index, addresses),
            ledger: Ledger::new(Folder::new(&settings.root, settings.shards), journal.book),
            flights: Flights::default(),
            crew: Crew::default(),
            pools: Pools::new(language::table(&settings.fncall.languages)?),
            seats: Desk::new("sandboxes", settings.seats, settings.queue, &settings),
            turns: Desk::new(
                "function calls",
                settings.fncall.turns(settings.usable_cores),
                settings.fncall.max_queued,
                &settings,
            ),
            counters: Counters::default(),
            latencies: Latencies::default(),
            connections: Cell::new(0),
            dealt: Cell::new(index),
            settings,
        });
        seats_taken.iter().for_each(|seat| shard.seats.restore(seat));
        let writer = shard.clone();
        runtime::spawn(async move { ledger::run(&writer, journal.log).await });
        adopt::settle(&shard, estate).map(|()| shard)
    }

    /// The image that a create names, with its layers mounted.
    pub async fn hold_image(&self, project: &str, request: &Create) -> Result<(Image, Held)> {
        let image = self.images.compose(project, request).await?;
        request.images().for_each(|name| self.recent_images.note(name));
        self.layers.hold(&image.layers).await.map(|layers| (image, layers))
    }

    /// A live sandbox, or what became of it.
    pub fn sandbox(&self, id: &str) -> Result<Rc<Sandbox>> {
        let id = id.parse()?;
        self.sandboxes.get(id).ok_or_else(|| self.epitaph(id))
    }

    /// The fault for a sandbox that is not alive.
    pub fn epitaph(&self, id: SandboxId) -> Fault {
        self.ledger.book().page(id).and_then(Page::died).map_or_else(|| id.unknown(), |died| *died.epitaph)
    }

    /// Another project's sandbox gets the answer for one that never was.
    fn check_access(&self, project: &str, id: SandboxId) -> Result<()> {
        let is_foreign = match self.sandboxes.get(id) {
            Some(sandbox) => sandbox.project() != project,
            None => self.ledger.book().page(id).is_some_and(|page| page.born().info.project != project),
        };
        if is_foreign { Err(id.unknown()) } else { Ok(()) }
    }

    /// Serves until the engine shuts down.
    pub async fn run(self: &Rc<Self>, mailbox: Receiver<Mail>) {
        let report = async {
            loop {
                self.timer.sleep(REPORT_PERIOD).await;
                self.report();
            }
        };
        runtime::spawn(pressure::watch(self.clone()));
        let chores = future::or(report, self.disk.watch(&self.settings.site, &self.timer));
        let chores = async {
            future::or(self.timer.run(), future::or(self.layers.run(), chores)).await;
            false
        };
        let is_final = future::or(self.read_mail(mailbox), chores).await;
        let _ = self.ledger.commit().await;
        self.report();
        self.layers.leave(is_final).await;
    }

    fn report(&self) {
        self.latencies.report(self.index);
    }

    /// Never waits for anything but mail, so shards that wait on each other's mailboxes cannot deadlock.
    /// Returns whether the shutdown is final.
    async fn read_mail(self: &Rc<Self>, mut mailbox: Receiver<Mail>) -> bool {
        while let Some(mail) = mailbox.recv().await {
            match mail {
                Mail::Frames(frames) => {
                    for (call, request) in self.mesh.deliver(&frames) {
                        runtime::spawn(route::from_shard(self.clone(), call, request));
                    }
                }
                Mail::Connection(socket, tls) => runtime::spawn(clients::serve(self.clone(), socket, tls)),
                Mail::Pressure(request) => pressure::take(self, request),
                Mail::Shutdown { is_final } => return is_final,
            }
        }
        false
    }
}
