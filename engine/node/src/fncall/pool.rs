//! Cells made in advance, for one image.
//!
//! ```text
//! a new place ─▶ a cell is made ─▶ spare ─▶ lent to a call ─▶ the cell ends ─┐
//!                      ▲             └─ idle ─▶ removed                      │
//!                      └─────────────────────────────────────────────────────┘
//! ```
//!
//! A pool has up to two places for each call that uses it, so that one refills while the other runs.
//! It ends, with its nursery, when it has no place and no user left.

use std::cell::{Cell as Counter, RefCell};
use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dsec_container::Limits;
use dsec_image::Image;
use dsec_linux::channel::Channel;
use dsec_proto::message::{Done, Preload, Setup};
use dsec_proto::{Body, Code, Fault, Result};
use futures_lite::future;
use tokio::sync::{Notify, SetOnce};
use tracing::{debug, error, warn};

use super::cell::{Cell, Place};
use super::language::{Language, Languages};
use super::plan;
use super::wire::{Wire, lost};
use crate::layers::{Held, Mark};
use crate::runtime;
use crate::sandbox::container::{Container, Role, Spec};
use crate::shard::{Shard, take_seat};

/// On each shard. A further one ends the longest unused.
const MAX_POOLS: usize = 16;
const MAX_PLACES: usize = 64;

/// The nursery's own limits, which bound the preloaded modules.
const NURSERY_LIMITS: Limits =
    Limits { memory_bytes: 16 << 30, cpu_millis: None, pids: 4096, is_best_effort: false };
const PRELOAD_TIMEOUT: Duration = Duration::from_mins(5);

/// How often a pool looks for idle cells.
const TICK: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct Pools {
    pub languages: Languages,
    /// Those that take calls, least recently used first.
    open: RefCell<Vec<Rc<Pool>>>,
}

/// All that makes one pool's cells differ from another's.
#[derive(Debug, PartialEq)]
struct Recipe {
    layers: Arc<[String]>,
    setup: Setup,
    preload: Option<Preload>,
}

#[derive(Debug)]
pub struct Pool {
    recipe: Recipe,
    pub layers: Held,
    /// From before the interpreter read its first file.
    born: Mark,
    nursery: SetOnce<Channel>,
    /// With the time since which each has waited, oldest first.
    spare: RefCell<VecDeque<(Duration, Cell)>>,
    refilled: Notify,
    places: Counter<usize>,
    users: Counter<usize>,
    /// Why it makes no more cells.
    closed: SetOnce<Fault>,
}

/// A call's use of a pool. Dropping it ends the cell, and refills its place.
#[derive(Debug)]
pub struct Loan {
    shard: Rc<Shard>,
    pub pool: Rc<Pool>,
    cell: Option<Cell>,
}

impl Pools {
    pub fn new(languages: Languages) -> Self {
        Self { languages, open: RefCell::default() }
    }

    /// How many pools there are, their places, and the spare cells in those.
    pub fn sizes(&self) -> (usize, usize, usize) {
        let open = self.open.borrow();
        let places = open.iter().map(|pool| pool.places.get()).sum();
        (open.len(), places, open.iter().map(|pool| pool.spare.borrow().len()).sum())
    }

    /// Joins the pool for this image and language, which is made if need be.
    pub fn join(&self, shard: &Rc<Shard>, image: &Image, layers: Held, language: &Language) -> Loan {
        let recipe = Recipe {
            layers: image.layers.iter().map(|layer| layer.digest.to_string()).collect(),
            setup: crate::sandbox::setup(image),
            preload: language.preload.clone(),
        };
        let mut open = self.open.borrow_mut();
        open.retain(|pool| !pool.closed.initialized());
        let pool = match open.iter().position(|pool| pool.recipe == recipe) {
            Some(index) => open.remove(index),
            None => {
                if let Some(unused) =
                    open.iter().find(|pool| open.len() >= MAX_POOLS && pool.users.get() == 0)
                {
                    unused.close(lost());
                }
                let pool = Rc::new(Pool::new(recipe, layers));
                runtime::spawn(pool.clone().supervise(shard.clone(), image.name.clone()));
                pool
            }
        };
        open.push(pool.clone());
        pool.users.update(|users| users + 1);
        Loan { shard: shard.clone(), pool, cell: None }
    }
}

impl Loan {
    /// Waits for a cell. New places start with `limits`.
    pub async fn take(&mut self, limits: Limits) -> Result<()> {
        let pool = &self.pool;
        while self.cell.is_none() {
            pool.closed.get().cloned().map_or(Ok(()), Err)?;
            // The newest, so that those beyond the demand grow old.
            self.cell = pool.spare.borrow_mut().pop_back().map(|(_, cell)| cell);
            if self.cell.is_none() {
                if pool.places.get() < MAX_PLACES.min(2 * pool.users.get()) {
                    pool.places.update(|places| places + 1);
                    let (pool, shard) = (pool.clone(), self.shard.clone());
                    runtime::spawn(
                        async move { pool.refill(&shard, Place::create(&shard, limits).await).await },
                    );
                }
                pool.refilled.notified().await;
            }
        }
        Ok(())
    }

    pub fn cell(&mut self) -> &mut Cell {
        self.cell.as_mut().expect("a cell was taken")
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.pool.users.update(|users| users - 1);
        let (Some(cell), pool, shard) = (self.cell.take(), self.pool.clone(), self.shard.clone()) else {
            return;
        };
        runtime::spawn(async move {
            match cell.end(&shard).await {
                Some(place) => pool.refill(&shard, Ok(place)).await,
                None => pool.lose_place(),
            }
        });
    }
}

impl Pool {
    fn new(recipe: Recipe, layers: Held) -> Self {
        Self {
            recipe,
            born: layers.mark(),
            layers,
            nursery: SetOnce::new(),
            spare: RefCell::default(),
            refilled: Notify::new(),
            places: Counter::new(0),
            users: Counter::new(0),
            closed: SetOnce::new(),
        }
    }

    /// After a failed read, a preloaded module or a cell may be broken in any way, so the pool closes.
    pub fn check_layers(&self) -> Result<()> {
        self.layers.check_since(self.born).inspect_err(|fault| self.close(fault.clone()))
    }

    fn close(&self, why: Fault) {
        let _ = self.closed.set(why);
        self.refilled.notify_waiters();
    }

    fn lose_place(&self) {
        self.places.update(|places| places - 1);
        self.refilled.notify_waiters();
    }

    async fn refill(&self, shard: &Shard, place: Result<Place>) {
        let closed = async { Err(self.closed.wait().await.clone()) };
        let cell = match (place, future::or(closed, async { Ok(self.nursery.wait().await) }).await) {
            (Ok(place), Ok(nursery)) => place.make_cell(shard, nursery, self.recipe.layers.clone()).await,
            (Ok(place), Err(fault)) => {
                place.remove(shard).await;
                Err(fault)
            }
            (Err(fault), _) => Err(fault),
        };
        match cell {
            Ok(cell) => {
                self.spare.borrow_mut().push_back((shard.timer.now(), cell));
                self.refilled.notify_waiters();
            }
            Err(fault) => {
                self.close(self.check_layers().err().unwrap_or(fault));
                self.lose_place();
            }
        }
    }

    /// Never cancelled, so whatever it makes, it removes.
    async fn supervise(self: Rc<Self>, shard: Rc<Shard>, image: String) {
        let id = format!("nursery-{:016x}", getrandom::u64().unwrap_or_default());
        let (mut container, mut seat) = (Container::default(), None);
        let nurse = async {
            let cores = plan::Limits::new(shard.settings.fncall.defaults)?.cores();
            let closed = async { Err(self.closed.wait().await.clone()) };
            let (taken, _) = seat.insert(
                future::or(closed, take_seat(&shard, dsec_proto::project::DEFAULT, cores, None)).await?,
            );
            let spec = Spec {
                id: id.clone(),
                role: Role::ForkServer,
                permit: taken.number,
                layers: self.recipe.layers.to_vec(),
                limits: NURSERY_LIMITS,
                disk_bytes: 16 << 20,
                cores: shard.settings.cores_of(taken),
                worker: false,
            };
            let (socket, launch) = container.launch(&shard, &spec, self.closed.wait()).await?;
            launch.await?;
            let wire = Wire::new(socket);
            future::or(self.serve(&shard, wire, &image), async { Err(self.closed.wait().await.clone()) })
                .await
        };
        let nurse = async {
            let Err(fault) = nurse.await;
            self.close(self.check_layers().err().unwrap_or(fault));
        };
        future::zip(nurse, self.shrink(&shard)).await;

        shard.pools.open.borrow_mut().retain(|pool| !Rc::ptr_eq(pool, &self));
        if let Err(fault) = container.remove(&shard.settings, id).await {
            error!(image, %fault, "cannot remove a nursery");
        }
        debug!(image, "a pool ended");
    }

    /// Sets the nursery up, and then waits for it to fail.
    async fn serve(&self, shard: &Shard, mut wire: Wire, image: &str) -> Result<std::convert::Infallible> {
        let set_up = async {
            wire.send(self.recipe.setup.clone()).await?;
            wire.send(self.recipe.preload.clone().map_or_else(|| Done {}.into(), Body::from)).await?;
            let mut answer = wire.receive().await?;
            if let Body::Chunk(complaint) = &answer {
                let reason = String::from_utf8_lossy(&complaint.data);
                warn!(image, %reason, "Python cannot be preloaded, so each call starts its own");
                answer = wire.receive().await?;
            }
            Done::try_from(answer)
        };
        let late = || Err(Fault::new(Code::Unavailable, format!("preloading took over {PRELOAD_TIMEOUT:?}")));
        shard.timer.before(shard.timer.now() + PRELOAD_TIMEOUT, set_up).await.unwrap_or_else(late)?;
        let _ = self.nursery.set(wire.as_fd().try_clone_to_owned().map_err(Fault::internal)?.into());
        wire.read().await;
        warn!(image, "a nursery failed");
        Err(lost())
    }

    /// Removes cells that have been spare for long, and returns when nothing is left.
    async fn shrink(&self, shard: &Shard) {
        let max_idle = Duration::from_secs_f64(shard.settings.fncall.idle_timeout);
        loop {
            shard.timer.sleep(TICK).await;
            let is_due = |since: Duration| self.closed.initialized() || since + max_idle <= shard.timer.now();
            let next_due = || self.spare.borrow_mut().pop_front_if(|(since, _)| is_due(*since));
            while let Some((_, cell)) = next_due() {
                if let Some(place) = cell.end(shard).await {
                    place.remove(shard).await;
                }
                self.lose_place();
            }
            if self.users.get() == 0 && self.places.get() == 0 {
                return self.close(lost());
            }
        }
    }
}
