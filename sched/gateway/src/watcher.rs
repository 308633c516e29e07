//! Keeps a link to a node, and its load up to date. All that it learns comes from the node, so a restart loses nothing.
//!
//! A host that has gone is noticed by the kernel, since polls keep data on the way. That does not depend on how busy
//! the node's engine is. An engine that is slow to answer only gets no new work, unless it is silent for much longer.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{NodeStatus, Poll};
use dsec_proto::mux::Mux;
use dsec_proto::{Code, Endpoint, Fault, Link, Result, socket};
use dsec_sched::gpus;
use dsec_sched::placement::{Report, Room};
use futures_lite::future;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use crate::calls::{charge, keys};
use crate::dial::Dial;
use crate::mover;
use crate::nodes::{KeyLine, Node, POLL_PERIOD, Reachability};
use crate::state::Gateway;
use crate::state::quotas::Quotas;

const SLOW: Duration = Duration::from_secs(2);
/// In node timeouts: how long an engine may be silent, and how long a supervisor may take to start another.
const SILENT: u32 = 3;
const RESTARTING: u32 = 8;

/// What a node may send ahead on each call, and so about what a slow client's call holds here.
const WINDOW_BYTES: u32 = 128 << 10;

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// For a node whose lease has ended.
const LAPSED_PAUSE: Duration = Duration::from_secs(5);

/// Adds a node, and watches it until it is removed.
pub fn start(gateway: &Rc<Gateway>, dial: &impl Dial, endpoint: Endpoint, id: Option<u32>) {
    if let Some(node) = gateway.nodes.add(endpoint, id) {
        tokio::task::spawn_local(watch(gateway.clone(), dial.clone(), node));
    }
}

async fn watch(gateway: Rc<Gateway>, dial: impl Dial, node: Rc<Node>) {
    let watcher =
        Watcher { gateway: &gateway, dial, node: &node, node_timeout: gateway.options.node_timeout };
    let work = future::or(watcher.run(), async { match mover::run(&gateway, &node).await {} });
    future::or(work, async { *node.removed.wait().await }).await;
    watcher.disconnect(Duration::ZERO, "it has left the cluster");
    gateway.quotas.forget(&node);
    gateway.nodes.fleet.borrow_mut().close(node.key);
}

struct Watcher<'a, D> {
    gateway: &'a Rc<Gateway>,
    dial: D,
    node: &'a Rc<Node>,
    node_timeout: Duration,
}

impl<D: Dial> Watcher<'_, D> {
    async fn run(&self) {
        let (node, mut pause, mut hung_up) = (self.node, FIRST_PAUSE, None);
        for number in 0.. {
            let mut heard = Instant::now();
            let Err(fault) = self.run_connection(number, hung_up, &mut heard).await;
            if node.current_connection().is_some() {
                warn!(endpoint = %node.endpoint, reason = %fault, "lost a node");
                // After a silence, calls have waited long enough.
                hung_up = (heard.elapsed() < self.node_timeout).then(Instant::now);
                self.disconnect(hung_up.map_or(Duration::ZERO, |_| self.node_timeout), &fault.message);
                pause = FIRST_PAUSE;
            } else {
                self.note_failure(&fault, hung_up);
            }
            if !node.is_awaited() {
                self.gateway.quotas.forget(node);
                self.gateway.nodes.fleet.borrow_mut().close(node.key);
            }
            let has_lapsed = node.has_lease.get() == Some(false) && !node.is_awaited();
            let _ = timeout(if has_lapsed { LAPSED_PAUSE } else { pause }, node.poll_now.notified()).await;
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }

    /// One connection, from its dial to its loss.
    async fn run_connection(
        &self,
        number: u64,
        hung_up: Option<Instant>,
        heard: &mut Instant,
    ) -> Result<Infallible> {
        let node = self.node;
        let connected = timeout(self.node_timeout, self.dial.connect(&node.endpoint, self.node_timeout))
            .await
            .map_err(|_| silence(self.node_timeout))?
            .map_err(|error| Fault::new(Code::Unavailable, error.to_string()))?;
        // Its supervisor holds the socket, so another engine is on the way.
        if let Some(time) = hung_up {
            node.reach.send_modify(|reach| {
                if let Reachability::Away { awaited_until, .. } = reach {
                    *awaited_until = time + RESTARTING * self.node_timeout;
                }
            });
        }
        let limit = RESTARTING * self.node_timeout;
        let stream = timeout(limit, self.dial.secure(connected, &node.endpoint))
            .await
            .map_err(|_| silence(limit))??;
        let link =
            Link::new(Mux::caller_with_window(self.gateway.options.node_token.clone(), Some(WINDOW_BYTES))?);
        let carry = async { Err(socket::drive(&link, &stream, |_, _| ()).await) };
        let charges = charge::serve(self.gateway, node, &link);
        let key_line = Rc::<KeyLine>::default();
        node.key_line.replace(key_line.clone());
        let upkeep = future::or(self.poll(&link, number, heard), charges);
        future::or(future::or(key_line.run(&link), carry), upkeep).await
    }

    async fn poll(&self, link: &Link, number: u64, heard: &mut Instant) -> Result<Infallible> {
        let (Gateway { nodes, quotas, iam, .. }, node) = (&**self.gateway, self.node);
        loop {
            let (mark, reported) = (nodes.fleet.borrow().mark(node.key), node.unreported.borrow().len());
            let poll = Poll { unlimited: Quotas::unlimited(iam, node), ..Poll::default() };
            let mut status = self.ask(link, poll).await?;
            *heard = Instant::now();
            if node.current_connection().is_none() {
                nodes.identify(node, status.id.ok_or_else(|| Fault::protocol("it gave no id"))?)?;
                node.reach.send_replace(Reachability::Linked { link: link.clone(), number });
                node.was_tried.set(true);
                info!(endpoint = %node.endpoint, id = format!("{:08x}", status.id.unwrap_or(0)), "reached a node");
            }
            node.is_slow.set(false);
            match status.is_draining || node.has_lease.get() == Some(false) {
                true => nodes.fleet.borrow_mut().close(node.key),
                false => nodes.fleet.borrow_mut().observe(node.key, report(&status), mark),
            }
            nodes.fleet.borrow_mut().observe_images(node.key, &std::mem::take(&mut status.images));
            quotas.observe(node, status, reported);
            node.polls.send_modify(|count| *count += 1);
            keys::stop_duplicates(node);
            // Not all at once, or each gateway would stall twice a second.
            let _ = timeout(POLL_PERIOD.mul_f32(0.8 + 0.2 * fastrand::f32()), node.poll_now.notified()).await;
        }
    }

    async fn ask(&self, link: &Link, poll: Poll) -> Result<NodeStatus> {
        let limit = SILENT * self.node_timeout;
        let lateness = async {
            sleep(SLOW.min(limit)).await;
            self.node.is_slow.set(true);
            self.gateway.nodes.fleet.borrow_mut().set_aside(self.node.key);
            sleep(limit.saturating_sub(SLOW)).await;
            Err(silence(limit))
        };
        future::or(link.ask(poll), lateness).await
    }

    /// Fails the calls under way. Later ones wait for the node until `awaited` has passed.
    fn disconnect(&self, awaited: Duration, why: &str) {
        let away = Reachability::Away { awaited_until: Instant::now() + awaited, why: why.into() };
        if let Reachability::Linked { link, .. } = self.node.reach.send_replace(away) {
            link.close(
                Fault::new(Code::Unavailable, format!("the gateway has lost {}: {why}", self.node))
                    .into_loss(),
            );
        }
        self.gateway.nodes.fleet.borrow_mut().set_aside(self.node.key);
    }

    fn note_failure(&self, fault: &Fault, hung_up: Option<Instant>) {
        self.node.was_tried.set(true);
        self.node.reach.send_modify(|reach| {
            let Reachability::Away { why, awaited_until } = reach else { return };
            if *why != fault.message {
                warn!(endpoint = %self.node.endpoint, reason = %fault, "cannot reach a node");
                why.clone_from(&fault.message);
            }
            // Whatever took the last connection was no supervisor that is about to have an engine.
            *awaited_until = hung_up.map_or(*awaited_until, |time| time + self.node_timeout);
        });
    }
}

fn silence(time: Duration) -> Fault {
    Fault::new(Code::Unavailable, format!("it did not answer within {time:?}"))
}

fn report(status: &NodeStatus) -> Report {
    let wanted = status.permits_taken.saturating_add(status.queued);
    let alive = status.projects.iter().map(|part| part.sandboxes).fold(0, u64::saturating_add);
    Report {
        permits: Room { size: status.permits, wanted },
        pending: wanted.saturating_sub(alive.try_into().unwrap_or(u32::MAX)),
        call_permits: Room { size: status.call_permits, wanted: status.call_permits_wanted },
        gpus: gpus::Load { gpus: status.gpus, failed: status.gpus_failed, wanted: status.gpus_wanted },
        memory_used: status.memory_bytes.saturating_sub(status.memory_available_bytes) as f64
            / status.memory_bytes.max(1) as f64,
        backends: status.backends.iter().copied().collect(),
        is_burst: status.is_burst,
    }
}
