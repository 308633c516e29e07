//! New work: creates, forks and function calls.
//!
//! ```text
//!                 found ─────────────────────────────────────────────────────┐
//! a key or a repeat? ─▶ quota ─▶ a few nodes, for a seat at once ─▶ a queue ─┴▶ the node's answer
//!                                 └────────── after a while ◀──────────┘
//! ```
//!
//! The queues are the nodes' own, where projects take turns whichever gateway they came by. A create leaves one now
//! and then, in case another node has room by then.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use dsec_proto::limits::{DEFAULT_CREATE_TIMEOUT_S, MAX_CALLS};
use dsec_proto::link::Received;
use dsec_proto::message::{
    Backend, Create, FnCall, Fork, Inspect, SandboxInfo, cpu_millis, duration, fingerprint,
};
use dsec_proto::{Body, Call, Code, Fault, Result, SandboxId, project};
use dsec_sched::placement::{Search, Wish, Work};
use dsec_sched::quota::Amount;
use tokio::time::{Instant, timeout_at};

use crate::Gateway;
use crate::clients::Client;
use crate::keys::{self, Claim, Whereabouts};
use crate::nodes::Line;
use crate::quotas::Charge;

/// Its sandbox may run on burst nodes.
const BURST_LABEL: &str = "dsec.burst";
/// These name a sandbox whose node it must share.
const PINNING_LABELS: [&str; 2] = ["dsec.worker", "dsec.near"];

/// The line by which each new sandbox was handed to a client.
///
/// A client confirms a create and then inspects the sandbox, taking an answer as proof that the confirmation arrived.
/// That holds only if both went by one line.
#[derive(Debug, Default)]
pub struct Births(RefCell<HashMap<SandboxId, u64>>);

impl Births {
    pub fn check(&self, id: SandboxId, line: &Line) -> Result<()> {
        match self.0.borrow_mut().remove(&id) {
            Some(number) if number != line.number => {
                Err(Fault::new(Code::Unavailable, format!("the gateway had lost {}", line.node)).into_loss())
            }
            _ => Ok(()),
        }
    }

    fn note(&self, info: &SandboxInfo, line: &Line) {
        let mut births = self.0.borrow_mut();
        if births.len() >= MAX_CALLS {
            births.clear();
        }
        births.extend(info.id.parse().map(|id| (id, line.number)));
    }
}

/// The time that a caller allows.
#[derive(Clone, Copy, Debug)]
pub struct Patience<'a> {
    call: &'a Call,
    timeout: Duration,
    deadline: Instant,
}

impl<'a> Patience<'a> {
    fn new(call: &'a Call, timeout: Duration) -> Self {
        Self { call, timeout, deadline: Instant::now() + timeout }
    }

    pub fn project(&self) -> &str {
        self.call.project.as_deref().unwrap_or(project::DEFAULT)
    }

    pub fn left(&self) -> Duration {
        self.deadline - Instant::now()
    }

    pub async fn wait<T>(&self, step: impl Future<Output = Result<T>>, why_late: &str) -> Result<T> {
        timeout_at(self.deadline, self.call.unless_failed(step))
            .await
            .unwrap_or_else(|_| Err(self.late(why_late)))
    }

    fn late(&self, why: &str) -> Fault {
        Fault::new(Code::Overloaded, format!("no sandbox within the timeout of {:?}: {why}", self.timeout))
    }

    /// What is left, for the node. It is the caller's own figure unless that has worn, so that faults name it.
    fn for_node_s(&self) -> f64 {
        let has_worn = self.timeout - self.left() > (self.timeout / 100).max(Duration::from_millis(10));
        if has_worn { self.left().as_secs_f64().max(0.001) } else { self.timeout.as_secs_f64() }
    }
}

/// A node's first answer that is no fault, and the call on which the rest will come.
struct Answer {
    line: Line,
    onward: Call,
    first: Body,
}

pub async fn create(gateway: &Gateway, client: &Client, call: &Call, request: Create) -> Result<Body> {
    let patience = Patience::new(call, request.timeout()?);
    let Whereabouts { holder, mut claim, doubt } = keys::look_for(gateway, &request, patience).await?;
    let outcome = async {
        let answer = match holder {
            Some(line) => {
                ask(line, Create { timeout_s: Some(patience.for_node_s()), ..request }, call).await?
            }
            None => {
                let charge =
                    gateway.quotas.charge(&gateway.iam, 1, amount(gateway, &request), patience).await?;
                let placed = place(gateway, &request, claim.as_mut(), patience).await;
                if let (Some(claim), Err(fault)) = (&mut claim, &placed) {
                    claim.give_up(fault, patience).await;
                }
                placed.inspect(|answer| settle(charge, answer))?
            }
        };
        hand_over(client, call, answer, claim.take().is_none()).await
    };
    let outcome = outcome.await;
    doubt.into_iter().for_each(|doubt| doubt.conclude(&outcome));
    outcome
}

pub async fn fork(
    gateway: &Gateway,
    client: &Client,
    call: &Call,
    line: &Line,
    request: Fork,
) -> Result<Body> {
    let patience =
        Patience::new(call, duration("timeout", request.timeout_s.unwrap_or(DEFAULT_CREATE_TIMEOUT_S))?);
    let inspect = line.open(call, Inspect { sandbox: request.sandbox.clone() }).await?;
    let original: SandboxInfo = call.unless_failed(inspect.expect()).await?;
    let each = Amount::of(1, cpu_millis(original.cpu_cores_limit).into(), original.memory_limit_mb);
    let charge = gateway.quotas.charge(&gateway.iam, request.count, each, patience).await?;
    let answer = ask(line.clone(), request, call).await?;
    settle(charge, &answer);
    hand_over(client, call, answer, true).await
}

/// Its input is not kept, so it has one try. A client repeats it after the loss of a node.
pub async fn fncall(gateway: &Gateway, call: &Call, request: FnCall) -> Result<Body> {
    let wish =
        Wish { work: Work::FnCall, images: &[fingerprint(&request.image)], may_burst: false, avoid: &[] };
    let line = match gateway.nodes.choose(&wish) {
        Some(line) => line,
        None => call.unless_failed(gateway.nodes.last_resort(&wish)).await?,
    };
    gateway.nodes.fleet.borrow_mut().start(line.node.key, &wish);
    let outcome = line.relay(call, request).await;
    gateway.nodes.fleet.borrow_mut().finish(line.node.key, wish.work, false);
    outcome
}

async fn place(
    gateway: &Gateway,
    request: &Create,
    mut claim: Option<&mut Claim>,
    patience: Patience<'_>,
) -> Result<Answer> {
    let (nodes, images) =
        (&gateway.nodes, request.images().map(|name| fingerprint(name)).collect::<Vec<_>>());
    let may_burst = label(request, BURST_LABEL) == Some("true");
    let wish = Wish { work: work(request.backend), images: &images, may_burst, avoid: &[] };
    let earlier_choice = claim.as_mut().and_then(|claim| claim.earlier_choice.take());
    let mut try_on = async |line: Line, queue_for: Option<Duration>| {
        if let Some(claim) = &mut claim {
            patience.wait(claim.record(line.node.id.get()), "its key's home was slow").await?;
        }
        let queue_for_s = queue_for.map(|time| time.as_secs_f64());
        let request = Create { timeout_s: Some(patience.for_node_s()), queue_for_s, ..request.clone() };
        let key = line.node.key;
        nodes.fleet.borrow_mut().start(key, &wish);
        let answer = ask(line, request, patience.call).await;
        nodes.fleet.borrow_mut().finish(key, wish.work, answer.is_ok());
        gateway.counters.note_try(&answer);
        answer
    };
    // Another gateway's try may still be under way there, and that node alone can tell.
    if let Some(line) = earlier_choice {
        match try_on(line, Some(Duration::ZERO)).await {
            Err(fault) if is_refusal(&fault) => {}
            outcome => return outcome,
        }
    }
    if let Some(neighbour) = neighbour(gateway, request)? {
        return try_on(patience.wait(nodes.line_to(neighbour), "its neighbour's node was away").await?, None)
            .await;
    }

    let (mut search, mut refusal) = (Search::default(), None);
    loop {
        let (line, queue_for) = match (nodes.next_try(&mut search, wish, patience.left()), &refusal) {
            (Some(next), _) => next,
            (None, Some(fault)) => return Err(Fault::clone(fault)),
            (None, None) => (patience.wait(nodes.last_resort(&wish), "no node was ready").await?, None),
        };
        let key = line.node.key;
        // The node's own timeout ends a last wait. A draining node refuses only a create that names a time.
        match try_on(line, queue_for.or(Some(2 * patience.timeout))).await {
            Err(fault) if fault.code == Code::Overloaded && fault.had_no_effect => {
                if patience.left().is_zero() {
                    return Err(patience.late(&fault.message));
                }
                search.had_no_seat(key);
            }
            Err(fault)
                if is_refusal(&fault)
                    && patience.left() > patience.timeout / 50
                    && search.was_refused(key) =>
            {
                refusal = Some(fault);
            }
            outcome => return outcome,
        }
    }
}

/// Whether the node has made nothing, and another might.
fn is_refusal(fault: &Fault) -> bool {
    !fault.is_loss()
        && matches!(fault.code, Code::Overloaded | Code::Unavailable | Code::DiskFull | Code::Unsupported)
}

async fn ask(line: Line, request: impl Into<Body>, call: &Call) -> Result<Answer> {
    let onward = line.open(call, request).await?;
    match futures_lite::future::or(async { Ok(onward.receive().await) }, async { Err(call.failed().await) })
        .await
    {
        Ok(Ok(Received::More(first))) => Ok(Answer { line, onward, first }),
        Ok(Ok(Received::Last(body))) => Err(body.unexpected()),
        Ok(Err(fault)) => Err(fault),
        // The node must be able to tell a lost client from one that cancelled.
        Err(fault) => {
            onward.finish(Err::<Body, _>(fault.clone()));
            Err(Fault { had_no_effect: false, ..fault }.into_loss())
        }
    }
}

fn settle(charge: Charge, answer: &Answer) {
    if matches!(answer.first, Body::SandboxInfo(_)) {
        charge.settle(&answer.line.node);
    }
}

async fn hand_over(
    client: &Client,
    call: &Call,
    Answer { line, onward, first }: Answer,
    will_inspect: bool,
) -> Result<Body> {
    if let (Body::SandboxInfo(info), true) = (&first, will_inspect) {
        client.births.note(info, &line);
    }
    // If this fails, so does the relay, which tells the node why.
    let _ = call.send(first).await;
    call.relay(&onward).await
}

/// A limit that is absent takes the nodes' default.
fn amount(gateway: &Gateway, request: &Create) -> Amount {
    let (cores, memory_mb) = gateway.quotas.defaults.get();
    let memory_mb = request.memory_limit_mb.map_or(memory_mb, |limit| limit.try_into().unwrap_or(0));
    Amount::of(1, cpu_millis(request.cpu_cores_limit.unwrap_or(cores)).into(), memory_mb)
}

fn neighbour(gateway: &Gateway, request: &Create) -> Result<Option<SandboxId>> {
    // A node takes any value of a worker's label, so one that names no node of ours is only a label.
    let [worker, near] = PINNING_LABELS.map(|name| label(request, name).map(str::parse::<SandboxId>));
    let worker = worker.and_then(Result::ok).filter(|id| gateway.nodes.get(id.node()).is_some());
    Ok(worker
        .or(near.transpose().map_err(|fault| Fault::invalid(format!("the label dsec.near: {fault}")))?))
}

fn label<'a>(request: &'a Create, name: &str) -> Option<&'a str> {
    request.labels.iter().find(|label| label.name == name).map(|label| &*label.value)
}

fn work(backend: Backend) -> Work {
    match backend {
        Backend::MicroVm => Work::MicroVm,
        Backend::FullVm => Work::FullVm,
        _ => Work::Container,
    }
}
