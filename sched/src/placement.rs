//! Which node a gateway gives new work to.
//!
//! Reports are stale, and other gateways see the same ones. So each choice is the least loaded of a small random
//! sample, and a gateway adds in its own placements that no report shows yet. A choice costs the same however many
//! nodes there are.

use dsec_proto::message::Backend;
use fastrand::Rng;
use rustc_hash::{FxHashMap as HashMap, FxHashSet as HashSet};

use crate::gpus;
pub use crate::search::{Search, Try};

/// Draws for each place in a sample, before all nodes are searched.
const DRAWS: usize = 4;
/// A node that has the images wins while it is ahead by no more than this many, and this share of its own load.
const WARM_PERMITS: f64 = 2.0;
const WARM_SHARE: f64 = 0.05;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub sample: usize,
    /// The utilisation of the other nodes above which burst nodes are used.
    pub burst_above: f64,
}

impl Default for Policy {
    fn default() -> Self {
        Self { sample: 3, burst_above: 0.8 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Sandbox(Backend),
    FnCall,
    /// These two have a number of GPUs.
    GpuContainer(u32),
    GpuCall(u32),
}

impl Work {
    pub const CONTAINER: Self = Self::Sandbox(Backend::Container);

    pub fn sandbox(backend: Backend, gpus: u32) -> Self {
        if gpus > 0 { Self::GpuContainer(gpus) } else { Self::Sandbox(backend) }
    }

    pub fn call(gpus: u32) -> Self {
        if gpus > 0 { Self::GpuCall(gpus) } else { Self::FnCall }
    }

    pub fn gpus(self) -> u32 {
        match self {
            Self::GpuContainer(gpus) | Self::GpuCall(gpus) => gpus,
            Self::Sandbox(_) | Self::FnCall => 0,
        }
    }
}

/// The backends that a node runs. Every node runs containers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backends(u32);

impl Backends {
    fn contains(self, backend: Backend) -> bool {
        backend == Backend::Container || self.0 & Self::bit(backend) != 0
    }

    /// The number comes from a peer, and may be any.
    fn bit(backend: Backend) -> u32 {
        1_u32.checked_shl(backend.0.into()).unwrap_or(0)
    }
}

impl FromIterator<Backend> for Backends {
    fn from_iter<I: IntoIterator<Item = Backend>>(backends: I) -> Self {
        Self(backends.into_iter().fold(0, |bits, backend| bits | Self::bit(backend)))
    }
}

/// How much a node admits at once, and how much has been admitted or waits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Room {
    pub size: u32,
    pub wanted: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    pub permits: Room,
    /// The part of the wanted permits that is no live sandbox yet.
    pub pending: u32,
    pub call_permits: Room,
    pub gpus: gpus::Load,
    /// From 0 to 1.
    pub memory_used: f64,
    pub backends: Backends,
    pub is_burst: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Wish<'a> {
    pub work: Work,
    pub images: &'a [u32],
    pub may_burst: bool,
    /// Those that have refused it.
    pub avoid: &'a [NodeKey],
}

/// The caller's own number for a node.
pub type NodeKey = u32;

/// The sandboxes that had been made on a node when a report was asked for, and which that will show.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark(u64);

#[derive(Debug, Default)]
struct Node {
    report: Report,
    images: HashSet<u32>,
    is_open: bool,
    is_awaited: bool,
    starting: u32,
    calling: u32,
    /// What the work that is under way wants.
    gpus: u64,
    made: u64,
    /// How many of those that it has made, and will make, the report shows.
    reported: u64,
}

#[derive(Debug, Default)]
struct Pool {
    open: Vec<NodeKey>,
    permits: f64,
    /// The sum of each node's permits times its utilisation.
    used: f64,
}

#[derive(Debug, Default)]
pub struct Fleet {
    policy: Policy,
    nodes: HashMap<NodeKey, Node>,
    regular: Pool,
    burst: Pool,
    /// The closed nodes that should open again soon.
    awaited: usize,
    /// The open nodes that have each image.
    warm: HashMap<u32, Vec<NodeKey>>,
}

impl Fleet {
    pub fn new(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }

    pub fn mark(&self, key: NodeKey) -> Mark {
        Mark(self.nodes.get(&key).map_or(0, |node| node.made))
    }

    /// Opens a node for work, as it was at `mark`.
    pub fn observe(&mut self, key: NodeKey, report: Report, mark: Mark) {
        self.change(key, |node| {
            node.reported = mark.0 + node.met_on_the_way(&report, mark);
            (node.report, node.is_open, node.is_awaited) = (report, true, false);
        });
    }

    /// Replaces the images that an open node is known to have.
    pub fn observe_images(&mut self, key: NodeKey, images: &[u32]) {
        let mut gone = self.nodes.get(&key).map(|node| node.images.clone()).unwrap_or_default();
        for image in images.iter().filter(|image| !gone.remove(image)).collect::<Vec<_>>() {
            self.set_warm(key, *image, true);
        }
        gone.into_iter().for_each(|image| self.set_warm(key, image, false));
    }

    pub fn set_warm(&mut self, key: NodeKey, image: u32, is_warm: bool) {
        let Some(node) = self.nodes.get_mut(&key).filter(|node| node.is_open) else { return };
        if is_warm && node.images.insert(image) {
            self.warm.entry(image).or_default().push(key);
        } else if !is_warm && node.images.remove(&image) {
            let holders = self.warm.entry(image).or_default();
            holders.retain(|holder| *holder != key);
            if holders.is_empty() {
                self.warm.remove(&image);
            }
        }
    }

    /// For a node that is draining or gone.
    pub fn close(&mut self, key: NodeKey) {
        self.observe_images(key, &[]);
        self.change(key, |node| (node.is_open, node.is_awaited) = (false, false));
    }

    /// Closes a node that is slow or restarting, and that a waiting create should come back for.
    pub fn set_aside(&mut self, key: NodeKey) {
        self.observe_images(key, &[]);
        self.change(key, |node| (node.is_open, node.is_awaited) = (false, node.is_open || node.is_awaited));
    }

    pub fn awaited_nodes(&self) -> usize {
        self.awaited
    }

    pub fn open_nodes(&self) -> usize {
        self.regular.open.len() + self.burst.open.len()
    }

    /// Of the nodes that are not burst capacity.
    pub fn utilisation(&self) -> f64 {
        if self.regular.open.is_empty() { 1.0 } else { self.regular.used / self.regular.permits }
    }

    pub fn choose(&self, wish: &Wish, random: &mut Rng) -> Option<NodeKey> {
        let mut among = |is_burst| self.choose_among(is_burst, wish, random);
        if !wish.may_burst {
            return among(false);
        }
        if self.utilisation() > self.policy.burst_above
            && let Some(key) = among(true).filter(|key| self.nodes[key].utilisation() < 1.0)
        {
            return Some(key);
        }
        among(false).or_else(|| among(true))
    }

    /// Counts work that has been sent to a node, until [`Self::finish`].
    pub fn start(&mut self, key: NodeKey, wish: &Wish) {
        self.change(key, |node| {
            *node.under_way(wish.work) += 1;
            node.gpus += u64::from(wish.work.gpus());
        });
        wish.images.iter().for_each(|image| self.set_warm(key, *image, true));
    }

    pub fn finish(&mut self, key: NodeKey, work: Work, made_a_sandbox: bool) {
        self.change(key, |node| {
            *node.under_way(work) -= 1;
            node.gpus -= u64::from(work.gpus());
            node.made += u64::from(made_a_sandbox);
        });
    }

    fn choose_among(&self, is_burst: bool, wish: &Wish, random: &mut Rng) -> Option<NodeKey> {
        let pool = if is_burst { &self.burst.open } else { &self.regular.open };
        let fits = |key: &NodeKey| {
            let node = &self.nodes[key];
            node.is_open
                && node.report.is_burst == is_burst
                && node.runs(wish.work)
                && !wish.avoid.contains(key)
        };
        let size = self.policy.sample;
        let draws = if pool.len() > size { DRAWS * size } else { 0 };
        let mut sample = Vec::with_capacity(size + wish.images.len());
        for key in (0..draws).map(|_| pool[random.usize(..pool.len())]) {
            if fits(&key) && !sample.contains(&key) {
                sample.push(key);
            }
            if sample.len() == size {
                break;
            }
        }
        if sample.len() < size {
            sample = random.choose_multiple(pool.iter().copied().filter(fits), size);
            random.shuffle(&mut sample);
        }
        let holders = wish.images.iter().filter_map(|image| random.choice(self.warm.get(image)?).copied());
        sample.extend(holders.filter(fits));
        let costs = sample.into_iter().map(|key| (self.nodes[&key].cost(wish), key));
        costs.min_by(|(one, _), (other, _)| one.total_cmp(other)).map(|(_, key)| key)
    }

    /// Keeps the pools in step.
    fn change(&mut self, key: NodeKey, change: impl FnOnce(&mut Node)) {
        let node = self.nodes.entry(key).or_default();
        let part = |node: &Node| {
            let permits = f64::from(node.report.permits.size.max(1));
            node.is_open.then(|| (node.report.is_burst, permits, permits * node.utilisation()))
        };
        let before = part(node);
        self.awaited -= usize::from(node.is_awaited);
        change(node);
        self.awaited += usize::from(node.is_awaited);
        let after = part(node);
        if !node.is_open && !node.is_awaited && node.starting + node.calling == 0 && node.made == 0 {
            self.nodes.remove(&key);
        }
        let has_moved = before.map(|(is_burst, ..)| is_burst) != after.map(|(is_burst, ..)| is_burst);
        for (sign, part) in [(-1.0, before), (1.0, after)] {
            let Some((is_burst, permits, used)) = part else { continue };
            let pool = if is_burst { &mut self.burst } else { &mut self.regular };
            (pool.permits, pool.used) = (pool.permits + sign * permits, pool.used + sign * used);
            match has_moved {
                true if sign > 0.0 => pool.open.push(key),
                true => pool.open.retain(|other| *other != key),
                false => {}
            }
        }
    }
}

impl Node {
    fn runs(&self, work: Work) -> bool {
        match work {
            Work::Sandbox(backend) => self.report.backends.contains(backend),
            Work::FnCall => true,
            Work::GpuContainer(gpus) | Work::GpuCall(gpus) => gpus <= self.report.gpus.gpus,
        }
    }

    fn under_way(&mut self, work: Work) -> &mut u32 {
        if matches!(work, Work::FnCall | Work::GpuCall(_)) { &mut self.calling } else { &mut self.starting }
    }

    /// Sandboxes that this gateway has sent, and that the report may lack.
    fn unseen(&self) -> f64 {
        (u64::from(self.starting) + self.made).saturating_sub(self.reported) as f64
    }

    /// How many of the creates that were not over at `mark` a new report shows already.
    ///
    /// It does not name them. They are taken to be what the node has gained beyond the creates that were over, or,
    /// where stops hide that, what it has pending.
    fn met_on_the_way(&self, report: &Report, mark: Mark) -> u64 {
        let without_them = (u64::from(self.report.permits.wanted) + mark.0).saturating_sub(self.reported);
        let gained = u64::from(report.permits.wanted).saturating_sub(without_them);
        gained.max(report.pending.into()).min((u64::from(self.starting) + self.made).saturating_sub(mark.0))
    }

    fn utilisation(&self) -> f64 {
        let Room { size, wanted } = self.report.permits;
        ((f64::from(wanted) + self.unseen()) / f64::from(size.max(1))).max(self.report.memory_used).min(1.0)
    }

    /// The share of the node that would be taken, were it chosen.
    fn cost(&self, wish: &Wish) -> f64 {
        let (room, own) = match wish.work {
            Work::FnCall => (self.report.call_permits, f64::from(self.calling)),
            Work::GpuContainer(gpus) | Work::GpuCall(gpus) => return self.cost_in_gpus(gpus),
            // One that is still starting counts twice, since it is what the next would wait behind.
            Work::Sandbox(_) => (self.report.permits, self.unseen() + f64::from(self.starting)),
        };
        let size = f64::from(room.size.max(1));
        // Memory counts from half used. Below that it would only add noise.
        let taken = f64::from(room.wanted).max((2.0 * self.report.memory_used - 1.0) * size) + own;
        let held = wish.images.iter().filter(|image| self.images.contains(image)).count();
        let warmth = if taken < size { held as f64 / wish.images.len().max(1) as f64 } else { 0.0 };
        (taken + 1.0 - warmth * (WARM_PERMITS + WARM_SHARE * taken)) / size
    }

    /// A node whose GPUs have failed is the last choice. It still is one, since it tells why.
    fn cost_in_gpus(&self, count: u32) -> f64 {
        let gpus::Load { gpus, failed, wanted } = self.report.gpus;
        match gpus.saturating_sub(failed) {
            working if working < count => f64::INFINITY,
            working => (u64::from(wanted) + self.gpus + u64::from(count)) as f64 / f64::from(working),
        }
    }
}
