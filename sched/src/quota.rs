//! Nested projects, what each may use, and what each does use.
//!
//! A project's name is its path, as `lab/rl`. What it uses counts against each project above it too. What a project
//! hands down may not add up to more than it has. Without a limit of its own, it shares its parent's.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Index, IndexMut};
use std::time::Duration;

use dsec_proto::message::{self, ProjectUse};
use dsec_proto::{Code, Fault};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Sandboxes,
    CpuMillis,
    MemoryMb,
    CreatesPer1000S,
    /// Nodes count it, in the store.
    CheckpointsMb,
    Gpus,
}

impl Resource {
    pub const ALL: [Self; 6] = [
        Self::Sandboxes,
        Self::CpuMillis,
        Self::MemoryMb,
        Self::CreatesPer1000S,
        Self::CheckpointsMb,
        Self::Gpus,
    ];
    /// Those that a sandbox holds.
    pub const HELD: [Self; 4] = [Self::Sandboxes, Self::CpuMillis, Self::MemoryMb, Self::Gpus];

    pub fn in_units(self, value: u64) -> String {
        match self {
            Self::Sandboxes => format!("{value} sandboxes"),
            Self::CpuMillis => format!("{} cores", value as f64 / 1000.0),
            Self::MemoryMb => format!("{value} MiB"),
            Self::CheckpointsMb => format!("{value} MiB of checkpoints"),
            Self::Gpus => format!("{value} GPUs"),
            Self::CreatesPer1000S => format!("{} creates a second", value as f64 / 1000.0),
        }
    }
}

/// A value for each resource, in the order of [`Resource::ALL`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Each<T>(pub [T; 6]);

pub type Quota = Each<Option<u64>>;
pub type Amount = Each<u64>;

impl<T> Index<Resource> for Each<T> {
    type Output = T;

    fn index(&self, resource: Resource) -> &T {
        &self.0[resource as usize]
    }
}

impl<T> IndexMut<Resource> for Each<T> {
    fn index_mut(&mut self, resource: Resource) -> &mut T {
        &mut self.0[resource as usize]
    }
}

impl Amount {
    /// Of one sandbox or function call.
    pub fn of(cpu_millis: u32, memory_mb: u64, gpus: u32) -> Self {
        Self([1, cpu_millis.into(), memory_mb, 0, 0, gpus.into()])
    }

    pub fn used_by(self, project: &str) -> ProjectUse {
        let Self([sandboxes, cpu_millis, memory_mb, .., gpus]) = self;
        ProjectUse { project: project.into(), sandboxes, cpu_millis, memory_mb, gpus }
    }
}

impl From<&ProjectUse> for Amount {
    fn from(used: &ProjectUse) -> Self {
        Self([used.sandboxes, used.cpu_millis, used.memory_mb, 0, 0, used.gpus])
    }
}

impl From<&message::Quota> for Quota {
    fn from(it: &message::Quota) -> Self {
        Self([it.sandboxes, it.cpu_millis, it.memory_mb, it.creates_per_1000_s, it.checkpoints_mb, it.gpus])
    }
}

impl From<Quota> for message::Quota {
    fn from(
        Each([sandboxes, cpu_millis, memory_mb, creates_per_1000_s, checkpoints_mb, gpus]): Quota,
    ) -> Self {
        Self { sandboxes, cpu_millis, memory_mb, creates_per_1000_s, checkpoints_mb, gpus }
    }
}

impl std::iter::Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts
            .fold(Self::default(), |sum, part| Self(Resource::ALL.map(|it| sum[it].saturating_add(part[it]))))
    }
}

/// `project` would have `taken` and `wanted` together, which is over its limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Excess {
    pub project: String,
    pub resource: Resource,
    pub limit: u64,
    pub taken: u64,
    pub wanted: u64,
}

impl From<Excess> for Fault {
    fn from(Excess { project, resource, limit, taken, wanted }: Excess) -> Self {
        let [limit, taken, wanted] = [limit, taken, wanted].map(|value| resource.in_units(value));
        let message = match resource {
            Resource::CreatesPer1000S => {
                format!("the project '{project}' has a quota of {limit}, and too many are waiting")
            }
            _ => format!(
                "the project '{project}' has a quota of {limit} and uses {taken}, which leaves no room for {wanted}"
            ),
        };
        Self::new(Code::QuotaExceeded, message)
    }
}

/// The project itself, and then each one above it.
pub fn lineage(project: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(project), |project| project.rsplit_once('/').map(|(parent, _)| parent))
}

#[derive(Clone, Debug, Default)]
pub struct Tree(pub BTreeMap<String, Quota>);

impl Tree {
    pub fn beneath(&self, project: &str) -> impl Iterator<Item = (&String, &Quota)> {
        // '0' follows '/'.
        self.0.range(format!("{project}/")..format!("{project}0"))
    }

    /// Checks that with this quota no project would have handed down more than it has.
    pub fn check_change(&self, project: &str, quota: &Quota) -> Result<(), Excess> {
        for resource in Resource::ALL {
            let excess = |project: &str, limit, taken: u64, wanted| match taken.saturating_add(wanted) > limit
            {
                true => Err(Excess { project: project.into(), resource, limit, taken, wanted }),
                false => Ok(()),
            };
            let handed_down = self.handed_down(project, resource, None);
            quota[resource].map_or(Ok(()), |limit| excess(project, limit, handed_down, 0))?;
            if let Some((above, limit)) = self.limits(project, resource).find(|(name, _)| *name != project) {
                let others = self.handed_down(above, resource, Some(project));
                excess(above, limit, others, quota[resource].unwrap_or(handed_down))?;
            }
        }
        Ok(())
    }

    /// Those that bind a project, nearest first.
    pub fn limits<'a>(&self, project: &'a str, resource: Resource) -> impl Iterator<Item = (&'a str, u64)> {
        lineage(project).filter_map(move |name| Some((name, self.0.get(name)?[resource]?)))
    }

    /// Checks that there is room for `amount`, in the project and in each above it.
    pub fn check(&self, project: &str, amount: Amount, used: impl Fn(&str) -> Amount) -> Result<(), Excess> {
        for resource in Resource::HELD {
            for (name, limit) in self.limits(project, resource) {
                let (taken, wanted) = (used(name)[resource], amount[resource]);
                if taken.saturating_add(wanted) > limit {
                    return Err(Excess { project: name.into(), resource, limit, taken, wanted });
                }
            }
        }
        Ok(())
    }

    pub fn binds(&self, project: &str) -> bool {
        lineage(project).any(|name| self.0.get(name).is_some_and(|quota| *quota != Quota::default()))
    }

    /// The sum of the nearest limits beneath a project, leaving out the branch `except`.
    fn handed_down(&self, project: &str, resource: Resource, except: Option<&str>) -> u64 {
        let counts = |name: &str| {
            let next_limit = self.limits(name, resource).nth(1);
            next_limit.is_none_or(|(above, _)| above.len() <= project.len())
                && lineage(name).all(|name| Some(name) != except)
        };
        let limits =
            self.beneath(project).filter_map(|(name, quota)| quota[resource].filter(|_| counts(name)));
        limits.fold(0, u64::saturating_add)
    }
}

#[derive(Debug, Default)]
pub struct Accounts {
    /// With all that is beneath each.
    used: HashMap<String, Amount>,
    /// When each project's creates so far would have been made, had they come at its rate.
    paid_until: HashMap<String, Duration>,
}

/// A project may be ahead of its rate by this much.
const BURST: Duration = Duration::from_secs(1);

impl Accounts {
    pub fn used(&self, project: &str) -> Amount {
        self.used.get(project).copied().unwrap_or_default()
    }

    pub fn all_used(&self) -> impl Iterator<Item = (&String, &Amount)> {
        self.used.iter()
    }

    pub fn check(&self, tree: &Tree, project: &str, amount: Amount) -> Result<(), Excess> {
        tree.check(project, amount, |name| self.used(name))
    }

    pub fn add(&mut self, project: &str, amount: Amount) {
        self.change(project, amount, u64::wrapping_add);
    }

    /// Undoes an [`Self::add`].
    pub fn remove(&mut self, project: &str, amount: Amount) {
        self.change(project, amount, u64::wrapping_sub);
    }

    /// Books `count` creates, and says how long they must wait. If that is over `timeout`, it books nothing.
    pub fn pace(
        &mut self,
        tree: &Tree,
        project: &str,
        count: u32,
        now: Duration,
        timeout: Duration,
    ) -> Result<Duration, Excess> {
        let (resource, mut wait, mut bookings) = (Resource::CreatesPer1000S, Duration::ZERO, Vec::new());
        for (name, limit) in tree.limits(project, resource) {
            let paid_until = self.paid_until.get(name).map_or(now, |until| now.max(*until));
            let cost = Duration::from_nanos(1_000_000_000_000 / limit.max(1)).saturating_mul(count);
            wait = wait.max(paid_until.saturating_sub(now + BURST.saturating_sub(cost)));
            if wait > timeout || limit == 0 {
                return Err(Excess {
                    project: name.into(),
                    resource,
                    limit,
                    taken: limit,
                    wanted: count.into(),
                });
            }
            bookings.push((name.to_owned(), paid_until + cost));
        }
        self.paid_until.extend(bookings);
        Ok(wait)
    }

    fn change(&mut self, project: &str, amount: Amount, apply: fn(u64, u64) -> u64) {
        for name in lineage(project) {
            let used = self.used(name);
            match Each(Resource::ALL.map(|resource| apply(used[resource], amount[resource]))) {
                used if used == Amount::default() => self.used.remove(name),
                used => self.used.insert(name.into(), used),
            };
        }
    }
}
