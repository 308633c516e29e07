//! What each project uses, as far as this gateway knows: the nodes' last reports, and its own creates since.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use dsec_proto::message::{NodeStatus, ProjectUse, SandboxInfo, cpu_millis};
use dsec_proto::{Code, Fault, Result};
use dsec_sched::quota::{Accounts, Amount, Each, Excess, Resource};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

use super::deadline::Deadline;
use crate::iam::Iam;
use crate::nodes::{Node, POLL_PERIOD};

/// A create that does not fit is tried again this often, until each node has reported twice. By then what was stopped
/// is gone from the accounts, and nothing is in them twice.
const RECHECK_PERIOD: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Quotas {
    pub accounts: RefCell<Accounts>,
    /// The limits on CPU and memory that nodes give a create that has none.
    pub defaults: Cell<(f64, u64)>,
    epoch: Instant,
}

/// Room in a project's quota, which is given back unless a sandbox comes of it.
#[derive(Debug)]
pub struct Charge<'a> {
    quotas: &'a Quotas,
    project: String,
    amount: Amount,
}

impl Default for Quotas {
    fn default() -> Self {
        Self { accounts: RefCell::default(), defaults: Cell::default(), epoch: Instant::now() }
    }
}

impl Quotas {
    pub async fn charge(
        &self,
        iam: &Iam,
        count: u32,
        each: Amount,
        deadline: Deadline<'_>,
    ) -> Result<Charge<'_>> {
        let (project, start) = (deadline.project(), Instant::now());
        let amount = Each(each.0.map(|part| part.saturating_mul(count.into())));
        let check = |accounts: &Accounts| accounts.check(&iam.state.borrow().tree, project, amount);
        check(&Accounts::default()).map_err(|excess| Fault { retryable: false, ..refusal(&excess) })?;
        let pause = async |time| deadline.wait(sleep(time).map(Ok), "its project's quota was used up").await;
        let check_now = || check(&self.accounts.borrow());
        while let Err(excess) = check_now() {
            if start.elapsed() > 2 * POLL_PERIOD || deadline.left() <= 2 * RECHECK_PERIOD {
                return Err(refusal(&excess));
            }
            pause(RECHECK_PERIOD).await?;
        }
        self.accounts.borrow_mut().add(project, amount);
        let charge = Charge { quotas: self, project: project.into(), amount };
        let now = self.epoch.elapsed();
        let paced = self.accounts.borrow_mut().pace(
            &iam.state.borrow().tree,
            project,
            count,
            now,
            deadline.left() / 2,
        );
        let wait = paced.map_err(|excess| refusal(&excess))?;
        if !wait.is_zero() {
            pause(wait).await?;
        }
        Ok(charge)
    }

    /// Takes in a node's report, which covers the first `reported` of the sandboxes that were unreported.
    pub fn observe(&self, node: &Node, status: NodeStatus, reported: usize) {
        let mut accounts = self.accounts.borrow_mut();
        status.projects.iter().for_each(|part| accounts.add(&part.project, amount(part)));
        self.defaults.set((status.default_cpu_cores_limit, status.default_memory_limit_mb));
        node.status
            .replace(status)
            .projects
            .iter()
            .for_each(|part| accounts.remove(&part.project, amount(part)));
        node.unreported
            .borrow_mut()
            .drain(..reported)
            .for_each(|(project, amount)| accounts.remove(&project, amount));
    }

    /// A node that cannot be reached holds none of a project's quota, or its work could not go elsewhere.
    pub fn forget(&self, node: &Node) {
        let mut accounts = self.accounts.borrow_mut();
        node.status
            .borrow_mut()
            .projects
            .drain(..)
            .for_each(|part| accounts.remove(&part.project, amount(&part)));
        node.unreported.take().into_iter().for_each(|(project, amount)| accounts.remove(&project, amount));
    }

    /// Those on a node that have no room for even the smallest sandbox.
    pub fn exhausted(&self, iam: &Iam, node: &Node) -> Vec<String> {
        let (accounts, tree) = (self.accounts.borrow(), &iam.state.borrow().tree);
        let is_full = |project: &&String| accounts.check(tree, project, Amount::of(1, 1, 1)).is_err();
        node.status.borrow().projects.iter().map(|part| &part.project).filter(is_full).cloned().collect()
    }

    pub fn used(&self, project: &str) -> ProjectUse {
        let Each([sandboxes, cpu_millis, memory_mb, ..]) = self.accounts.borrow().used(project);
        ProjectUse { project: project.into(), sandboxes, cpu_millis, memory_mb }
    }
}

impl Charge<'_> {
    /// Leaves it in the accounts until the node reports the sandbox.
    pub fn settle(mut self, node: &Node) {
        node.unreported
            .borrow_mut()
            .push((std::mem::take(&mut self.project), std::mem::take(&mut self.amount)));
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        if self.amount != Amount::default() {
            self.quotas.accounts.borrow_mut().remove(&self.project, self.amount);
        }
    }
}

/// What copies of these take. A group itself takes nothing.
pub fn amount_of(sandboxes: &[SandboxInfo]) -> Amount {
    let each = |it: &SandboxInfo| Amount::of(1, cpu_millis(it.cpu_cores_limit).into(), it.memory_limit_mb);
    sandboxes.iter().filter(|it| it.layout.is_none()).map(each).sum()
}

fn amount(part: &ProjectUse) -> Amount {
    Amount::of(part.sandboxes, part.cpu_millis, part.memory_mb)
}

fn refusal(Excess { project, resource, limit, taken, wanted }: &Excess) -> Fault {
    let [limit, taken, wanted] = [limit, taken, wanted].map(|value| in_units(*resource, *value));
    let message = match resource {
        Resource::CreatesPer1000S => {
            format!("the project '{project}' has a quota of {limit}, and too many are waiting")
        }
        _ => format!(
            "the project '{project}' has a quota of {limit} and uses {taken}, which leaves no room for {wanted}"
        ),
    };
    Fault::new(Code::QuotaExceeded, message)
}

pub fn in_units(resource: Resource, value: u64) -> String {
    match resource {
        Resource::Sandboxes => format!("{value} sandboxes"),
        Resource::CpuMillis => format!("{} cores", value as f64 / 1000.0),
        Resource::MemoryMb => format!("{value} MiB"),
        Resource::CheckpointsMb => format!("{value} MiB of checkpoints"),
        Resource::CreatesPer1000S => format!("{} creates a second", value as f64 / 1000.0),
    }
}
