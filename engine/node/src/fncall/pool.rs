//! Containers made in advance, for one image.
//!
//! ```text
//! a new slot ─▶ a container is made ─▶ spare ─▶ lent to a call ─▶ the container ends ─┐
//!                      ▲             └─ idle ─▶ removed                      │
//!                      └─────────────────────────────────────────────────────┘
//! ```
//!
//! A pool has up to two slots for each call that uses it, so that one refills while the other runs.
//! It ends, with its fork server, when it has no slot and no user left.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dsec_container::Limits;
use dsec_container::launcher::HOSTNAME;
use dsec_container::launcher::{Extras, Role, Spec};
use dsec_image::Image;
use dsec_linux::channel::Channel;
use dsec_proto::guest::{Body, Preload, Setup};
use dsec_proto::message::Done;
use dsec_proto::{Code, Fault, Result};
use futures_lite::future;
use tokio::sync::{Notify, SetOnce};
use tracing::{debug, error, warn};

use super::container::{CallContainer, CgroupSlot};
use super::wire::{Wire, lost};
use crate::admission::Permits;
use crate::backend::defaults_of;
use crate::config::fncall;
use crate::config::language::Language;
use crate::host::Host;
use crate::launcher::Container;
use crate::layers::{Held, Mark};
use crate::runtime;

/// On each shard. A further one ends the longest unused.
const MAX_POOLS: usize = 16;
const MAX_SLOTS: usize = 64;

/// The fork server's own limits, which bound the preloaded modules.
const FORK_SERVER_LIMITS: Limits =
    Limits { memory_bytes: 16 << 30, cpu_millis: None, pids: 4096, is_best_effort: false };
const PRELOAD_TIMEOUT: Duration = Duration::from_mins(5);

/// How often a pool looks for idle containers.
const TICK: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct Pools {
    host: Rc<Host>,
    permits: Permits,
    /// Those that take calls, least recently used first.
    open: RefCell<Vec<Rc<Pool>>>,
}

/// All that makes one pool's containers differ from another's.
#[derive(Debug, PartialEq)]
struct Recipe {
    layers: Arc<[String]>,
    setup: Setup,
    preload: Option<Preload>,
    is_for_gpus: bool,
}

#[derive(Debug)]
pub struct Pool {
    recipe: Recipe,
    pub layers: Held,
    /// From before the interpreter read its first file.
    born: Mark,
    /// With the layers of its call containers, which are the recipe's and any links to the GPU driver.
    fork_server: SetOnce<(Channel, Arc<[String]>)>,
    /// With the time since which each has waited, oldest first.
    spare: RefCell<VecDeque<(Duration, CallContainer)>>,
    refilled: Notify,
    slots: Cell<usize>,
    users: Cell<usize>,
    /// Why it makes no more containers.
    closed: SetOnce<Fault>,
}

/// A call's use of a pool. Dropping it ends the container, and refills its slot.
#[derive(Debug)]
pub struct Loan {
    host: Rc<Host>,
    pub pool: Rc<Pool>,
    container: Option<CallContainer>,
}

impl Pools {
    pub fn new(host: Rc<Host>, permits: Permits) -> Rc<Self> {
        Rc::new(Self { host, permits, open: RefCell::default() })
    }

    /// How many pools there are, their slots, and the spare containers in those.
    pub fn sizes(&self) -> (usize, usize, usize) {
        let open = self.open.borrow();
        let slots = open.iter().map(|pool| pool.slots.get()).sum();
        (open.len(), slots, open.iter().map(|pool| pool.spare.borrow().len()).sum())
    }

    /// Joins the pool for this image and language, which is made if need be.
    pub fn join(
        self: &Rc<Self>,
        image: &Image,
        layers: Held,
        language: &Language,
        is_for_gpus: bool,
    ) -> Loan {
        let mut setup = defaults_of(image, Some(HOSTNAME));
        if is_for_gpus {
            setup.env.extend(self.host.gpus.env(&setup.env, &[]));
        }
        let recipe = Recipe {
            layers: image.layers.iter().map(|layer| layer.digest.to_string()).collect(),
            setup,
            preload: language.preload.clone(),
            is_for_gpus,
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
                runtime::spawn(pool.clone().supervise(self.clone(), image.name.clone()));
                pool
            }
        };
        open.push(pool.clone());
        pool.users.update(|users| users + 1);
        Loan { host: self.host.clone(), pool, container: None }
    }
}

impl Loan {
    /// Waits for a container. New slots start with `limits`.
    pub async fn take(&mut self, limits: Limits) -> Result<()> {
        let pool = &self.pool;
        while self.container.is_none() {
            pool.closed.get().cloned().map_or(Ok(()), Err)?;
            // The newest, so that those beyond the demand grow old.
            self.container = pool.spare.borrow_mut().pop_back().map(|(_, container)| container);
            if self.container.is_none() {
                if pool.slots.get() < MAX_SLOTS.min(2 * pool.users.get()) {
                    pool.slots.update(|slots| slots + 1);
                    let (pool, host) = (pool.clone(), self.host.clone());
                    runtime::spawn(async move {
                        pool.refill(&host, CgroupSlot::create(&host, limits).await).await
                    });
                }
                pool.refilled.notified().await;
            }
        }
        Ok(())
    }

    pub fn container(&mut self) -> &mut CallContainer {
        self.container.as_mut().expect("a container was taken")
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.pool.users.update(|users| users - 1);
        let (Some(container), pool, host) = (self.container.take(), self.pool.clone(), self.host.clone())
        else {
            return;
        };
        runtime::spawn(async move {
            match container.end(&host).await {
                Some(slot) => pool.refill(&host, Ok(slot)).await,
                None => pool.lose_slot(),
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
            fork_server: SetOnce::new(),
            spare: RefCell::default(),
            refilled: Notify::new(),
            slots: Cell::new(0),
            users: Cell::new(0),
            closed: SetOnce::new(),
        }
    }

    /// After a failed read, a preloaded module or a container may be broken in any way, so the pool closes.
    pub fn check_layers(&self) -> Result<()> {
        self.layers.check_since(self.born).inspect_err(|fault| self.close(fault.clone()))
    }

    fn close(&self, why: Fault) {
        let _ = self.closed.set(why);
        self.refilled.notify_waiters();
    }

    fn lose_slot(&self) {
        self.slots.update(|slots| slots - 1);
        self.refilled.notify_waiters();
    }

    async fn refill(&self, host: &Host, slot: Result<CgroupSlot>) {
        let closed = async { Err(self.closed.wait().await.clone()) };
        let container = match (slot, future::or(closed, async { Ok(self.fork_server.wait().await) }).await) {
            (Ok(slot), Ok((fork_server, layers))) => {
                slot.make_container(host, fork_server, layers.clone(), self.recipe.is_for_gpus).await
            }
            (Ok(slot), Err(fault)) => {
                slot.remove(host).await;
                Err(fault)
            }
            (Err(fault), _) => Err(fault),
        };
        match container {
            Ok(container) => {
                self.spare.borrow_mut().push_back((host.timer.now(), container));
                self.refilled.notify_waiters();
            }
            Err(fault) => {
                self.close(self.check_layers().err().unwrap_or(fault));
                self.lose_slot();
            }
        }
    }

    /// Never cancelled, so whatever it makes, it removes.
    async fn supervise(self: Rc<Self>, pools: Rc<Pools>, image: String) {
        let id = format!("nursery-{:016x}", getrandom::u64().unwrap_or_default());
        let (host, container, mut granted, mut links) = (&pools.host, Container::default(), None, None);
        let serve = async {
            let cores = fncall::Limits::new(host.settings.fncall.defaults)?.cores();
            let closed = async { Err(self.closed.wait().await.clone()) };
            let wait = pools.permits.for_fork_server(cores);
            let taken = &granted.insert(future::or(closed, wait).await?).permit;
            let (mut layers, mut extras) = (self.recipe.layers.to_vec(), Extras::default());
            if self.recipe.is_for_gpus {
                let made = host.gpus.link_layer(&host.settings.containers, &id, &layers).await?;
                layers.push(links.insert(made).name.clone());
                extras.gpu_driver = Some(host.gpus.found.driver.files());
            }
            let spec = Spec {
                id: id.clone(),
                role: Role::ForkServer,
                layers: layers.clone(),
                limits: FORK_SERVER_LIMITS,
                disk_bytes: 16 << 20,
                cores: host.settings.cores_of(taken),
                worker: false,
                extras,
            };
            let (socket, launch) = host.launcher.launch(&container, spec, &[], self.closed.wait()).await?;
            launch.await?;
            let wire = Wire::new(socket);
            future::or(self.serve(host, wire, layers, &image), async {
                Err(self.closed.wait().await.clone())
            })
            .await
        };
        let serve = async {
            let Err(fault) = serve.await;
            self.close(self.check_layers().err().unwrap_or(fault));
        };
        future::zip(serve, self.shrink(host)).await;

        pools.open.borrow_mut().retain(|pool| !Rc::ptr_eq(pool, &self));
        if let Err(fault) = host.launcher.remove(&container, id).await {
            error!(image, %fault, "cannot remove a fork server");
        }
        debug!(image, "a pool ended");
    }

    /// Sets the fork server up, and then waits for it to fail.
    async fn serve(
        &self,
        host: &Host,
        mut wire: Wire,
        layers: Vec<String>,
        image: &str,
    ) -> Result<std::convert::Infallible> {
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
        host.timer.before(host.timer.now() + PRELOAD_TIMEOUT, set_up).await.unwrap_or_else(late)?;
        let channel = wire.as_fd().try_clone_to_owned().map_err(Fault::internal)?;
        let _ = self.fork_server.set((channel.into(), layers.into()));
        wire.read().await;
        warn!(image, "a fork server failed");
        Err(lost())
    }

    /// Removes containers that have been spare for long, and returns when nothing is left.
    async fn shrink(&self, host: &Host) {
        let max_idle = Duration::from_secs_f64(host.settings.fncall.idle_timeout);
        loop {
            host.timer.sleep(TICK).await;
            let is_due = |since: Duration| self.closed.initialized() || since + max_idle <= host.timer.now();
            let next_due = || self.spare.borrow_mut().pop_front_if(|(since, _)| is_due(*since));
            while let Some((_, container)) = next_due() {
                if let Some(slot) = container.end(host).await {
                    slot.remove(host).await;
                }
                self.lose_slot();
            }
            if self.users.get() == 0 && self.slots.get() == 0 {
                return self.close(lost());
            }
        }
    }
}
