//! Admission for the whole node, on one shard, so that no create waits while a permit is free elsewhere.
//!
//! A permit is an open call to that shard. Dropping the call frees the permit, or the place in the queue.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dsec_proto::shard::{Admit, AdmitCall, Body, Call, Permit};
use dsec_proto::sheet::Sheet;
use dsec_proto::{Code, Fault, Result, project};
use dsec_sched::gpus::Holder;
use dsec_sched::spec::SandboxSpec;
use dsec_sched::{Admission, Capacity, Headroom, Load, QueueFull, Reading, Thresholds, Ticket};
use tokio::sync::oneshot;

use crate::gpus::{Gpus, Lease};
use crate::mesh::Mesh;
use crate::timer::Timer;

pub const ADMITTING_SHARD: u16 = 0;

pub const NO_PERMIT: &str = "the node is at its limit of sandboxes, or short of memory";
pub const NO_GPUS: &str = "the node's GPUs are taken";

/// A permit, which lasts until this is dropped.
#[derive(Debug)]
pub struct Granted {
    pub permit: Permit,
    _call: Call,
    _gpus: Option<Lease>,
}

/// Any shard's way to the permits.
#[derive(Clone, Debug)]
pub struct Permits {
    pub mesh: Mesh<Body>,
    pub timer: Timer,
    pub gpus: Arc<Gpus>,
}

impl Permits {
    pub async fn for_sandbox(
        &self,
        project: &str,
        spec: &SandboxSpec,
        queue_for: Option<Duration>,
        gpus: Option<Lease>,
    ) -> Result<Granted> {
        let (cores, weight, at_once) = (spec.cores(), spec.weight(), queue_for == Some(Duration::ZERO));
        let granted =
            self.wait(project, Admit { cores, weight, at_once, is_extra: weight == 0, kept: None }.into());
        let Granted { permit, _call, .. } = match queue_for.filter(|_| !at_once) {
            Some(time) => self
                .timer
                .before(self.timer.now() + time, granted)
                .await
                .unwrap_or_else(|| Err(no_room(NO_PERMIT))),
            None => granted.await,
        }?;
        Ok(Granted { permit: Permit { gpus: gpus.as_ref().map(Lease::ids), ..permit }, _call, _gpus: gpus })
    }

    /// So many for each of `copies`, all at once. They come before the permits, so that a create which waits hours for
    /// them keeps no other out.
    pub async fn gpus_for(
        &self,
        project: &str,
        (each, copies): (u32, u32),
        queue_for: Option<Duration>,
    ) -> Result<Vec<Lease>> {
        let (wish, until) = ((each * copies, Holder::Sandbox), queue_for.map(|time| self.timer.now() + time));
        let lease = self.gpus.take(&self.timer, project, wish, until).await?;
        Ok(lease.ok_or_else(|| no_room(NO_GPUS))?.split(each as usize))
    }

    pub async fn for_fork_server(&self, cores: u32) -> Result<Granted> {
        self.wait(project::DEFAULT, Admit { cores, is_extra: true, ..Admit::default() }.into()).await
    }

    pub async fn for_call(&self, project: &str, cores: u32, has_gpus: bool) -> Result<Granted> {
        self.wait(project, AdmitCall { cores, has_gpus }.into()).await
    }

    /// Takes over a permit that [`Queue::restore`] set aside.
    pub async fn keep(&self, permit: Permit) -> Result<Granted> {
        let request = Admit { kept: Some(permit.number), ..Admit::default() };
        let gpus = permit.gpus.as_ref().and_then(|ids| self.gpus.keep(ids));
        Ok(Granted { permit, _call: self.mesh.to(ADMITTING_SHARD).call(request).await?, _gpus: gpus })
    }

    async fn wait(&self, project: &str, request: Body) -> Result<Granted> {
        let call = self.mesh.to(ADMITTING_SHARD).call_for(Some(project), request).await?;
        Ok(Granted { permit: call.expect().await?, _call: call, _gpus: None })
    }
}

fn no_room(why: &str) -> Fault {
    Fault { had_no_effect: true, ..Fault::new(Code::Overloaded, why) }
}

/// The admitting shard's side, for one kind of permit.
#[derive(Debug)]
pub struct Queue {
    /// What it admits, in the plural.
    what: &'static str,
    capacity: Capacity,
    admission: RefCell<Admission>,
    headroom: RefCell<Headroom>,
    epoch: Instant,
    waiting: RefCell<HashMap<Ticket, oneshot::Sender<Permit>>>,
    /// Restored permits that no call holds yet, by number.
    restored: RefCell<HashMap<u32, Vec<Ticket>>>,
}

impl Queue {
    pub fn new(what: &'static str, capacity: Capacity, thresholds: Thresholds) -> Self {
        Self {
            what,
            capacity,
            admission: RefCell::new(Admission::new(capacity)),
            headroom: RefCell::new(Headroom::new(thresholds)),
            epoch: Instant::now(),
            waiting: RefCell::default(),
            restored: RefCell::default(),
        }
    }

    pub fn load(&self) -> Load {
        self.admission.borrow().load()
    }

    /// Sets an adopted sandbox's permit aside, before any create, for [`Permits::keep`].
    pub fn restore(&self, Permit { number, cores, .. }: Permit, weight: u32) {
        let ticket = self.admission.borrow_mut().restore(dsec_sched::Permit { number, cores }, weight);
        self.restored.borrow_mut().entry(number).or_default().push(ticket);
    }

    /// Ends only when the caller drops the call, or if the request is refused.
    pub async fn answer(&self, call: &Call, request: Admit) -> Result<Body> {
        let ticket = match request.kept {
            Some(number) => {
                let ticket = self.restored.borrow_mut().get_mut(&number).and_then(Vec::pop);
                ticket.ok_or_else(|| Fault::internal(format_args!("permit {number} was not restored")))?
            }
            None if request.is_extra => {
                let (ticket, permit) = self.admission.borrow_mut().admit_extra(request.cores);
                let _ = call.send(Permit { number: permit.number, cores: permit.cores, gpus: None }).await;
                ticket
            }
            None => return self.hold(call, request).await,
        };
        let outcome = call.unless_failed(std::future::pending()).await;
        self.release(ticket);
        outcome
    }

    /// Ends only when the caller drops the call, or if the queue is full.
    pub async fn hold(&self, call: &Call, Admit { cores, weight, at_once, .. }: Admit) -> Result<Body> {
        if weight > self.capacity.permits.max(1) {
            let message = format!(
                "a group of {weight} is over this node's limit of {} sandboxes",
                self.capacity.permits
            );
            return Err(Fault::new(Code::Unsupported, message));
        }
        // A cancel that came ahead of this call has only woken its task, and must free its place first.
        if self.load().taken >= self.capacity.permits as usize {
            futures_lite::future::yield_now().await;
        }
        let ticket = self.admission.borrow_mut().request_many(project::of(call), cores, weight);
        let ticket = ticket.map_err(|QueueFull| self.refusal(weight))?;
        let (grant, granted) = oneshot::channel();
        self.waiting.borrow_mut().insert(ticket, grant);
        self.admit();
        if at_once && self.waiting.borrow().contains_key(&ticket) {
            self.release(ticket);
            return Err(no_room(NO_PERMIT));
        }
        let surplus = self.admission.borrow().surplus();
        surplus.into_iter().for_each(|surplus| self.release(surplus));

        let hold = async {
            call.send(granted.await.map_err(|_| self.refusal(weight))?).await?;
            std::future::pending().await
        };
        let outcome = call.unless_failed(hold).await;
        self.release(ticket);
        outcome
    }

    /// `taken` is when the reading was.
    pub fn observe(&self, reading: Reading, taken: Instant) {
        self.headroom.borrow_mut().observe(reading, taken.duration_since(self.epoch));
        self.admit();
    }

    /// It takes effect with the next reading of the memory.
    pub fn observe_cpu(&self, stall: f64) {
        self.headroom.borrow_mut().observe_cpu(stall);
    }

    /// Whether someone waits although a permit is free.
    pub fn lacks_memory(&self) -> bool {
        self.admission.borrow().can_admit()
    }

    /// For one that has no place in the queue.
    fn refusal(&self, weight: u32) -> Fault {
        let (Capacity { permits, queue, .. }, what) = (self.capacity, self.what);
        let message = match self.load().taken + weight as usize <= permits as usize {
            true => format!("the node is short of memory, and {queue} {what} are waiting for it"),
            false => format!("the node is at its limit of {permits} {what}, and {queue} more are waiting"),
        };
        Fault::new(Code::Overloaded, message)
    }

    fn release(&self, ticket: Ticket) {
        self.headroom.borrow_mut().withdraw(ticket);
        self.waiting.borrow_mut().remove(&ticket);
        self.admission.borrow_mut().withdraw(ticket);
        self.admit();
    }

    fn admit(&self) {
        let mut headroom = self.headroom.borrow_mut();
        while headroom.has_room()
            && let Some((ticket, permit)) = self.admission.borrow_mut().admit_next()
        {
            headroom.admitted(ticket, self.epoch.elapsed());
            if let Some(grant) = self.waiting.borrow_mut().remove(&ticket) {
                let _ = grant.send(Permit { number: permit.number, cores: permit.cores, gpus: None });
            }
        }
    }
}

/// The node's queues. Only the admitting shard has them.
#[derive(Debug)]
pub struct Queues {
    pub sandboxes: Queue,
    pub calls: Queue,
    /// Apart from the others, which they would keep out while they wait for GPUs.
    pub gpu_calls: Queue,
}

impl Queues {
    pub fn measure(&self, sheet: &mut Sheet) {
        let loads = [("sandbox", &self.sandboxes), ("fncall", &self.calls), ("gpu_fncall", &self.gpu_calls)];
        for (kind, load) in
            loads.map(|(kind, queue)| (kind, queue.load())).into_iter().filter(|it| it.1.permits > 0)
        {
            let labels = [("kind", kind)];
            sheet.gauge("dsec_seats", "How many the node admits at once.").add(&labels, load.permits.into());
            sheet.gauge("dsec_seats_taken", "How many are admitted.").add(&labels, load.taken as f64);
            sheet.gauge("dsec_queued", "How many wait to be admitted.").add(&labels, load.queued as f64);
        }
    }
}
