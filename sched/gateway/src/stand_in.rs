//! A node that runs nothing, for tests and benchmarks of a gateway. It speaks the real protocol.
//!
//! It does what a gateway relies on: it queues creates, finds a sandbox again by its key or attempt, locks keys, keeps
//! ledgers, asks for charges, and stops a sandbox whose create is never confirmed.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use dsec_proto::message::{
    Backend, Book, Charge, Claim, Create, Done, Exit, Fork, KeyBatch, KeyChoice, KeyLock, KeyReply, Locate,
    Located, NodeStatus, Placed, ProjectUse, SandboxInfo, Stopped, cpu_millis, duration, fingerprint,
};
use dsec_proto::mux::Mux;
use dsec_proto::socket::{self, Socket};
use dsec_proto::{Body, Call, Code, Fault, Link, Result, SandboxId, project};
use dsec_sched::keys::KeyHashes;
use dsec_sched::ledger::Ledger;
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

/// How long a sandbox waits for its create to be repeated, after its client was lost.
pub const ORPHAN_TIMEOUT: Duration = Duration::from_secs(60);
pub const DEFAULT_CORES: f64 = 1.0;
pub const DEFAULT_MEMORY_MB: u64 = 512;
const RECENT_IMAGES: usize = 2048;

#[derive(Debug)]
pub struct StandIn {
    pub id: u32,
    capacity: u32,
    /// From when a sandbox exists until its create is answered.
    start_time: Duration,
    epoch: Instant,
    state: Mutex<State>,
    /// A sandbox has been made or stopped, a key has been unlocked, or a gateway awaits a charge.
    changed: Notify,
    /// Whoever holds it stalls all batches of keys.
    pub journal: tokio::sync::Mutex<()>,
}

#[derive(Debug, Default)]
struct State {
    sandboxes: HashMap<SandboxId, Sandbox>,
    /// By key or attempt. As on a real node, a name outlives its sandbox.
    by_name: HashMap<String, SandboxId>,
    used: BTreeMap<String, ProjectUse>,
    locked_keys: HashSet<String>,
    placed_keys: HashMap<String, u32>,
    /// Of all keys in `by_name` and `placed_keys`.
    key_hashes: KeyHashes,
    images: VecDeque<u32>,
    is_draining: bool,
    ledger: Ledger,
    offers: VecDeque<Call>,
}

#[derive(Clone, Debug)]
struct Sandbox {
    project: String,
    cores: f64,
    memory_mb: u64,
    is_confirmed: bool,
}

impl StandIn {
    pub fn new(id: u32, capacity: u32, start_time: Duration) -> Arc<Self> {
        Arc::new(Self {
            id,
            capacity,
            start_time,
            epoch: Instant::now(),
            state: Mutex::default(),
            changed: Notify::new(),
            journal: Default::default(),
        })
    }

    pub fn sandboxes(&self) -> Vec<SandboxId> {
        self.state().sandboxes.keys().copied().collect()
    }

    /// Asks a gateway for room, which lasts until the call is dropped.
    pub async fn charge(&self, request: Charge) -> Result<Call> {
        let call = self.until(|state| state.offers.pop_front()).await;
        call.send(request).await?;
        call.expect::<Done>().await?;
        call.expect::<Done>().await.map(|_| call)
    }

    /// Answers one connection until it ends. It must run in a `LocalSet`.
    pub async fn serve(self: Arc<Self>, socket: impl Socket, token: Option<String>) {
        let link = Link::new(Mux::callee(token));
        let on_call = |call: Call, request| {
            if matches!(request, Body::AwaitCharge(_)) {
                self.state().offers.push_back(call);
                return self.changed.notify_waiters();
            }
            let node = self.clone();
            spawn_local(async move {
                let outcome = node.answer(&call, request).await;
                call.finish(outcome);
            });
        };
        link.close(socket::drive(&link, &socket, on_call).await);
    }

    async fn answer(&self, call: &Call, request: Body) -> Result<Body> {
        if let Some(id) = request.sandbox().map(str::parse::<SandboxId>).transpose()? {
            let sandbox = self.state().sandboxes.get(&id).cloned().ok_or_else(|| id.unknown())?;
            return match request {
                Body::Exec(_) => Ok(Exit::default().into()),
                Body::Inspect(_) => Ok(sandbox.describe(id).into()),
                Body::Fork(fork) => self.fork(call, sandbox, &fork).await.map(Body::from),
                Body::Stop(_) => {
                    self.stop(id);
                    Ok(Stopped { count: 1 }.into())
                }
                other => Err(other.unexpected()),
            };
        }
        match request {
            Body::Poll(_) => Ok(self.status().into()),
            Body::Create(create) => self.create(call, *create).await.map(Body::from),
            Body::Claim(claim) => self.lock_key(call, *claim).await.map(Body::from),
            Body::KeyBatch(first) => self.answer_batches(call, *first).await.map(Body::from),
            Body::Locate(names) => self.locate(call, *names).await.map(Body::from),
            Body::Book(book) => self.book(call, *book).await.map(Body::from),
            Body::Drain(drain) => {
                self.state().is_draining = drain.is_draining;
                Ok(Done {}.into())
            }
            other => Err(other.unexpected()),
        }
    }

    async fn create(&self, call: &Call, request: Create) -> Result<Done> {
        let project = call.project.as_deref().unwrap_or(project::DEFAULT);
        let name = request.key.as_ref().or(request.attempt.as_ref());
        let names = [name.map(|name| project::scoped(project, name).into_owned())];
        let queue_for = request.queue_for_s.map(Duration::from_secs_f64);
        if queue_for.is_some() && self.state().is_draining {
            return Err(Fault::new(Code::Unavailable, "the node is draining"));
        }
        let sandbox = Sandbox {
            project: project.into(),
            cores: request.cpu_cores_limit.unwrap_or(DEFAULT_CORES),
            memory_mb: request.memory_limit_mb.map_or(DEFAULT_MEMORY_MB, i64::cast_unsigned),
            is_confirmed: request.key.is_some(),
        };
        let limit = request.timeout()?;
        let ids = self.admit(call, &names, &sandbox, queue_for.unwrap_or(limit).min(limit)).await?;
        self.state().note_image(&request.image);
        self.hand_over(call, &ids, &sandbox).await
    }

    async fn fork(&self, call: &Call, original: Sandbox, request: &Fork) -> Result<Done> {
        let names: Vec<_> = (0..request.count).map(|index| request.attempt_of_copy(index)).collect();
        let copy = Sandbox { is_confirmed: false, ..original };
        let limit = duration("timeout", request.timeout_s.unwrap_or(1.0))?;
        let ids = self.admit(call, &names, &copy, limit).await?;
        self.hand_over(call, &ids, &copy).await
    }

    /// Gives a sandbox for each name: all the earlier ones, or else new ones once there is room.
    async fn admit(
        &self,
        call: &Call,
        names: &[Option<String>],
        sandbox: &Sandbox,
        limit: Duration,
    ) -> Result<Vec<SandboxId>> {
        let admitted = self.until(|state| {
            let alive = |name: &Option<String>| {
                state.by_name.get(name.as_ref()?).copied().filter(|id| state.sandboxes.contains_key(id))
            };
            names.iter().map(alive).collect::<Option<_>>().or_else(|| {
                let has_room = state.sandboxes.len() + names.len() <= self.capacity as usize;
                has_room.then(|| names.iter().map(|name| state.add(self.id, name.clone(), sandbox)).collect())
            })
        });
        let full = |_| Fault { had_no_effect: true, ..Fault::new(Code::Overloaded, "the node is full") };
        let ids = call.unless_failed(async { timeout(limit, admitted).await.map_err(full) }).await?;
        self.changed.notify_waiters();
        Ok(ids)
    }

    async fn hand_over(&self, call: &Call, ids: &[SandboxId], sandbox: &Sandbox) -> Result<Done> {
        if !self.start_time.is_zero() {
            sleep(self.start_time).await;
        }
        let confirmation = async {
            for id in ids {
                call.send(sandbox.describe(*id)).await?;
            }
            call.expect::<Done>().await
        };
        let outcome = confirmation.await;
        if outcome.as_ref().is_err_and(|fault| fault.code != Code::Cancelled) {
            sleep(ORPHAN_TIMEOUT).await;
        }
        for id in ids {
            let is_orphan = self.state().sandboxes.get_mut(id).is_some_and(|sandbox| {
                sandbox.is_confirmed |= outcome.is_ok();
                !sandbox.is_confirmed
            });
            if is_orphan {
                self.stop(*id);
            }
        }
        outcome
    }

    fn stop(&self, id: SandboxId) {
        let mut state = self.state();
        if let Some(sandbox) = state.sandboxes.remove(&id) {
            state.count(&sandbox, u64::wrapping_sub);
        }
        self.changed.notify_waiters();
    }

    async fn book(&self, call: &Call, request: Book) -> Result<Done> {
        let booked = self.state().ledger.book(&request, self.epoch.elapsed())?;
        let _ = call.send(booked).await;
        let fault = call.failed().await;
        self.state().ledger.release(&request);
        Err(fault)
    }

    async fn lock_key(&self, call: &Call, Claim { key }: Claim) -> Result<Done> {
        let lock = self.until(|state| state.locked_keys.insert(key.clone()).then_some(Ok(())));
        call.unless_failed(lock).await?;
        let hold = async {
            call.send(Done {}).await?;
            while let Some(Placed { node, .. }) = call.next_item().await? {
                self.state().place(&key, node);
                call.send(Done {}).await?;
            }
            Ok(Done {})
        };
        let outcome = hold.await;
        self.state().locked_keys.remove(&key);
        self.changed.notify_waiters();
        outcome
    }

    async fn answer_batches(&self, call: &Call, first: KeyBatch) -> Result<Done> {
        let (mut held, mut next) = (HashMap::new(), Some(first));
        let exchange = async {
            while let Some(batch) = next.take() {
                drop(self.journal.lock().await);
                let reply = self.state().apply(batch, &mut held);
                self.changed.notify_waiters();
                call.send(reply).await?;
                next = call.next_item().await?;
            }
            Ok(Done {})
        };
        let outcome = exchange.await;
        held.values().for_each(|key| _ = self.state().locked_keys.remove(key));
        self.changed.notify_waiters();
        outcome
    }

    async fn locate(&self, call: &Call, Locate { keys, attempts, .. }: Locate) -> Result<Done> {
        for name in keys.into_iter().chain(attempts) {
            let sandbox = self.state().by_name.get(&name).map(SandboxId::to_string);
            let node = self.state().placed_keys.get(&name).copied();
            if sandbox.is_some() || node.is_some() {
                call.send(Located { name, sandbox, node }).await?;
            }
        }
        Ok(Done {})
    }

    fn status(&self) -> NodeStatus {
        let state = self.state();
        let mut images = Vec::from(state.images.clone());
        images.sort_unstable();
        images.dedup();
        NodeStatus {
            id: Some(self.id),
            is_draining: state.is_draining,
            backends: vec![Backend::Container],
            permits: self.capacity,
            permits_taken: state.sandboxes.len().try_into().unwrap_or(u32::MAX),
            default_cpu_cores_limit: DEFAULT_CORES,
            default_memory_limit_mb: DEFAULT_MEMORY_MB,
            projects: state.used.values().cloned().collect(),
            images,
            ..NodeStatus::default()
        }
    }

    async fn until<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = ready(&mut self.state()) {
                return value;
            }
            changed.await;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder has panicked")
    }
}

impl State {
    fn add(&mut self, node: u32, name: Option<String>, sandbox: &Sandbox) -> SandboxId {
        let id = SandboxId::new(std::array::from_fn(|_| fastrand::u8(..)), node, 0);
        self.sandboxes.insert(id, sandbox.clone());
        // Only a sandbox with a key is confirmed from the start.
        name.iter().filter(|_| sandbox.is_confirmed).for_each(|key| self.key_hashes.add(key));
        self.by_name.extend(name.map(|name| (name, id)));
        self.count(sandbox, u64::wrapping_add);
        id
    }

    fn apply(&mut self, batch: KeyBatch, held: &mut HashMap<u64, String>) -> KeyReply {
        let KeyBatch { hashes: mut known, locks, choices, unlocks } = batch;
        let mut refused = Vec::new();
        known.retain(|hash| self.key_hashes.contains(*hash));
        for KeyLock { ticket, key } in locks {
            let is_known = self.by_name.contains_key(&key) || self.placed_keys.contains_key(&key);
            if !is_known && self.locked_keys.insert(key.clone()) {
                held.insert(ticket, key);
            } else {
                refused.push(ticket);
            }
        }
        for KeyChoice { ticket, node } in choices {
            match held.get(&ticket) {
                Some(key) => self.place(key, node),
                None => refused.push(ticket),
            }
        }
        unlocks
            .iter()
            .filter_map(|ticket| held.remove(ticket))
            .for_each(|key| _ = self.locked_keys.remove(&key));
        KeyReply { known, refused }
    }

    fn place(&mut self, key: &str, node: Option<u32>) {
        if self.placed_keys.remove(key).is_some() {
            self.key_hashes.remove(key);
        }
        if let Some(node) = node {
            self.placed_keys.insert(key.into(), node);
            self.key_hashes.add(key);
        }
    }

    fn count(&mut self, Sandbox { project, cores, memory_mb, .. }: &Sandbox, apply: fn(u64, u64) -> u64) {
        let unused = || ProjectUse { project: project.clone(), ..ProjectUse::default() };
        let used = self.used.entry(project.clone()).or_insert_with(unused);
        used.sandboxes = apply(used.sandboxes, 1);
        used.cpu_millis = apply(used.cpu_millis, cpu_millis(*cores).into());
        used.memory_mb = apply(used.memory_mb, *memory_mb);
    }

    fn note_image(&mut self, image: &str) {
        self.images.push_front(fingerprint(image));
        self.images.truncate(RECENT_IMAGES);
    }
}

impl Sandbox {
    fn describe(&self, id: SandboxId) -> SandboxInfo {
        SandboxInfo {
            id: id.to_string(),
            project: self.project.clone(),
            backend: "container".into(),
            state: "running".into(),
            cpu_cores_limit: self.cores,
            memory_limit_mb: self.memory_mb,
            ..SandboxInfo::default()
        }
    }
}
