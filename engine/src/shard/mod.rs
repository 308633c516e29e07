//! A shard: one pinned thread that alone owns its sandboxes and its launcher.

pub mod clients;
mod desk;
mod disk;
mod latency;
pub mod mesh;
mod patience;
mod route;

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dsec_proto::{Fault, Result};
use futures_lite::future;
use tokio::sync::mpsc::Receiver;

use crate::fetch::{self, Fetcher};
use crate::fncall::{Pools, language};
use crate::images::{self, Images};
use crate::layers::Layers;
use crate::node::Settings;
use crate::runtime;
use crate::sandbox::Sandboxes;
use crate::sandbox::container::Launcher;
use crate::timer::Timer;
use desk::Desk;
use disk::Disk;
use latency::Latencies;
use mesh::{Addresses, Mail, Mesh};

pub use desk::{take_seat, take_turn};
pub use patience::Patience;

const REPORT_PERIOD: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Shard {
    pub index: u16,
    pub settings: Arc<Settings>,
    pub timer: Timer,
    pub images: Images,
    pub layers: Layers,
    pub fetcher: Fetcher,
    pub launcher: Launcher,
    pub disk: Disk,
    pub sandboxes: Sandboxes,
    pub pools: Pools,
    pub mesh: Mesh,
    /// These two are used on one shard only.
    seats: Desk,
    turns: Desk,
    latencies: Latencies,
    connections: Cell<usize>,
    /// Counts the creates that this shard has dealt out.
    dealt: Cell<u16>,
}

impl Shard {
    pub async fn start(
        index: u16,
        settings: Arc<Settings>,
        addresses: Addresses,
        cache: OwnedFd,
    ) -> Result<Rc<Self>> {
        let directory = settings.store.clone();
        let store =
            runtime::offload(move || dsec_image::Store::open(&directory)).await.map_err(images::fault)?;
        let fetcher = Fetcher::new(cache);
        Ok(Rc::new(Self {
            index,
            timer: Timer::new().map_err(Fault::internal)?,
            images: Images::new(store.clone()),
            layers: Layers::new(store, addresses.clone(), fetcher.link.clone()),
            fetcher,
            launcher: Launcher::start(&settings.site).await?,
            disk: Disk::default(),
            sandboxes: Sandboxes::default(),
            mesh: Mesh::new(index, addresses),
            pools: Pools::new(language::table(&settings.fncall.languages)?),
            seats: Desk::new("sandboxes", settings.seats, settings.queue, &settings),
            turns: Desk::new(
                "function calls",
                settings.fncall.turns(settings.usable_cores),
                settings.fncall.max_queued,
                &settings,
            ),
            latencies: Latencies::default(),
            connections: Cell::new(0),
            dealt: Cell::new(index),
            settings,
        }))
    }

    /// Serves until the engine shuts down.
    pub async fn run(self: &Rc<Self>, mailbox: Receiver<Mail>) {
        let report = async {
            loop {
                self.timer.sleep(REPORT_PERIOD).await;
                self.report();
                self.layers.forget_unmounted();
            }
        };
        runtime::spawn(fetch::run(self.clone()));
        let chores = future::or(report, self.disk.watch(&self.settings.site, &self.timer));
        future::or(self.read_mail(mailbox), future::or(self.timer.run(), chores)).await;
        self.report();
        self.layers.tenures.leave().await;
    }

    fn report(&self) {
        self.latencies.report(self.index);
        self.fetcher.report(self.index);
    }

    /// Never waits for anything but mail, so shards that wait on each other's mailboxes cannot deadlock.
    async fn read_mail(self: &Rc<Self>, mut mailbox: Receiver<Mail>) {
        while let Some(mail) = mailbox.recv().await {
            match mail {
                Mail::Frames(frames) => {
                    for (call, request) in self.mesh.deliver(&frames) {
                        runtime::spawn(route::from_shard(self.clone(), call, request));
                    }
                }
                Mail::Connection(socket) => runtime::spawn(clients::serve(self.clone(), socket)),
                Mail::Layers(request) => self.layers.tenures.take(self, request),
                Mail::Shutdown => break,
            }
        }
    }
}
