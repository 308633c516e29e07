//! What each project uses, as far as this gateway knows: the nodes' last reports, and its own grants since.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use dsec_proto::message::{Book, Booked, NodeStatus, ProjectUse, SandboxInfo, cpu_millis};
use dsec_proto::{Call, Result, project};
use dsec_sched::ledger::Ledger;
use dsec_sched::quota::{Accounts, Amount};
use tokio::sync::{Notify, Semaphore};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use crate::iam::Iam;
use crate::nodes::{Node, POLL_PERIOD};

/// How many of a project's function calls look for room at once. The others wait behind them.
const HEAD_OF_LINE: usize = 16;

#[derive(Debug)]
pub struct Quotas {
    pub accounts: RefCell<Accounts>,
    /// The limits on CPU and memory that nodes give a create that has none.
    pub defaults: Cell<(f64, u64)>,
    /// Tells this gateway's bookings from those of others.
    pub gateway: u64,
    /// A charge has been given back.
    pub released: Notify,
    lines: RefCell<HashMap<String, Weak<Semaphore>>>,
    /// The projects of creates that wait for room.
    waiting_creates: RefCell<HashMap<String, Weak<()>>>,
    own_ledger: RefCell<Ledger>,
    epoch: Instant,
}

/// Room in a project's quota, which is given back unless a sandbox comes of it.
#[derive(Debug)]
pub struct Charge<'a> {
    quotas: &'a Quotas,
    project: String,
    amount: Amount,
    /// Keeps the room from other gateways.
    pub booking: Option<Call>,
}

impl Default for Quotas {
    fn default() -> Self {
        Self {
            accounts: RefCell::default(),
            defaults: Cell::default(),
            gateway: fastrand::u64(..),
            released: Notify::new(),
            lines: RefCell::default(),
            waiting_creates: RefCell::default(),
            own_ledger: RefCell::default(),
            epoch: Instant::now(),
        }
    }
}

impl Quotas {
    /// The caller has checked that it fits.
    pub fn charge(&self, project: &str, amount: Amount) -> Charge<'_> {
        self.accounts.borrow_mut().add(project, amount);
        Charge { quotas: self, project: project.into(), amount, booking: None }
    }

    /// Books as if there were no other gateway.
    pub fn book_alone(&self, request: &Book) -> Result<Booked> {
        let mut ledger = self.own_ledger.borrow_mut();
        ledger.book(request, self.epoch.elapsed()).inspect(|_| ledger.release(request))
    }

    /// Where a project's function calls wait.
    pub fn line_of(&self, project: &str) -> Arc<Semaphore> {
        shared(&self.lines, project, || Semaphore::new(HEAD_OF_LINE))
    }

    /// Until the result is dropped, the project's function calls leave room to its creates.
    pub fn wait_ahead_of_calls(&self, project: &str) -> Arc<()> {
        shared(&self.waiting_creates, project, || ())
    }

    pub fn is_create_waiting(&self, project: &str) -> bool {
        self.waiting_creates.borrow().get(project).is_some_and(|creates| creates.strong_count() > 0)
    }

    /// Takes in a node's report, which covers the first `reported` of the sandboxes that were unreported.
    pub fn observe(&self, node: &Node, status: NodeStatus, reported: usize) {
        let mut accounts = self.accounts.borrow_mut();
        status.projects.iter().for_each(|part| accounts.add(&part.project, part.into()));
        self.defaults.set((status.default_cpu_cores_limit, status.default_memory_limit_mb));
        node.status
            .replace(status)
            .projects
            .iter()
            .for_each(|part| accounts.remove(&part.project, part.into()));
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
            .for_each(|part| accounts.remove(&part.project, (&part).into()));
        node.unreported.take().into_iter().for_each(|(project, amount)| accounts.remove(&project, amount));
    }

    /// Those on a node that have no quota, or `None` if there are no projects.
    pub fn unlimited(iam: &Iam, node: &Node) -> Option<Vec<String>> {
        let (status, tree) = (node.status.borrow(), &iam.state.borrow().tree);
        let projects = status.projects.iter().map(|part| &*part.project).chain([project::DEFAULT]);
        (!tree.0.is_empty()).then(|| projects.filter(|name| !tree.binds(name)).map(Into::into).collect())
    }

    pub fn used(&self, project: &str) -> ProjectUse {
        self.accounts.borrow().used(project).used_by(project)
    }
}

impl Charge<'_> {
    /// Leaves it in the accounts until the node reports the sandbox, and booked until every gateway has that report.
    pub fn settle(mut self, node: &Node) {
        node.unreported
            .borrow_mut()
            .push((std::mem::take(&mut self.project), std::mem::take(&mut self.amount)));
        if let Some(booking) = self.booking.take() {
            spawn_local(async move {
                sleep(POLL_PERIOD.mul_f32(1.5)).await;
                drop(booking);
            });
        }
    }

    /// For one that was never granted. It wakes nobody, or two that both lack room would wake each other for ever.
    pub fn withdraw(mut self) {
        self.quotas.accounts.borrow_mut().remove(&self.project, std::mem::take(&mut self.amount));
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        if self.amount != Amount::default() {
            self.quotas.accounts.borrow_mut().remove(&self.project, self.amount);
            self.quotas.released.notify_waiters();
        }
    }
}

/// The project's value, which lasts for as long as anyone holds it.
fn shared<T>(all: &RefCell<HashMap<String, Weak<T>>>, project: &str, make: impl FnOnce() -> T) -> Arc<T> {
    let mut all = all.borrow_mut();
    all.get(project).and_then(Weak::upgrade).unwrap_or_else(|| {
        let value = Arc::new(make());
        all.retain(|_, other| other.strong_count() > 0);
        all.insert(project.into(), Arc::downgrade(&value));
        value
    })
}

/// What copies of these take. A group itself takes nothing.
pub fn amount_of(sandboxes: &[SandboxInfo]) -> Amount {
    let each = |it: &SandboxInfo| Amount::of(cpu_millis(it.cpu_cores_limit), it.memory_limit_mb, it.gpus);
    sandboxes.iter().filter(|it| it.layout.is_none()).map(each).sum()
}
