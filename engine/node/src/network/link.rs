//! What the router is told and asked of one sandbox. All but [`take_report`] need the sandbox's turn.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use dsec_network::addresses::Slot;
use dsec_network::control::{self, Reply, Report, Request};
use dsec_network::rules::Rules;
use dsec_proto::{Code, Fault, Result};
use rustix::process::PidfdFlags;

use super::Policy;
use super::address::Lease;
use super::router::{DIED, Session, unexpected};
use crate::sandbox::machine::{FullGuest, MicroGuest};
use crate::sandbox::{Sandbox, refusals};
use crate::shard::Shard;

/// Puts `policy` in force, with a link if it is the first to have a rule. If this fails, the last one stands.
pub async fn enforce(shard: &Rc<Shard>, sandbox: &Sandbox, mut policy: Policy) -> Result<()> {
    let network = &sandbox.network;
    if network.has_address() {
        // The router may have taken the new rules before it failed.
        tell(shard, sandbox, &policy.rules).await.inspect_err(|_| network.linked_in.set(None))?;
    } else if !policy.keys.is_empty() {
        match link(shard, sandbox, &policy.rules).await {
            Err(fault) if policy.rules.allows_nothing() => {
                policy.warnings.push(format!("what network_rules refuse is not recorded: {fault}"));
            }
            linked => linked?,
        }
    }
    network.policy.replace(policy);
    Ok(())
}

/// Tells the router of a link that it may not know.
pub async fn restore(shard: &Rc<Shard>, sandbox: &Sandbox) -> Result<()> {
    if sandbox.network.is_linked(shard) {
        return Ok(());
    }
    let rules = sandbox.network.policy.borrow().rules.clone();
    tell(shard, sandbox, &rules).await
}

pub async fn take_report(shard: &Rc<Shard>, sandbox: &Sandbox) -> Result<()> {
    let session = shard.router.current().ok_or_else(|| Fault::new(Code::Unavailable, DIED))?;
    take_report_in(shard, &session, sandbox).await
}

pub async fn detach(shard: &Rc<Shard>, sandbox: &Sandbox) -> Result<()> {
    let session = shard.router.session(shard).await?;
    match session.ask(shard, &Request::Detach { sandbox: sandbox.id.to_string() }, None).await? {
        Reply::Report(report) => enter(shard, sandbox, report),
        Reply::NotAttached => sandbox.network.note_mishap(DIED.into()),
        other => return Err(unexpected(other)),
    }
    Ok(())
}

async fn link(shard: &Rc<Shard>, sandbox: &Sandbox, rules: &Rules) -> Result<()> {
    let (address, session) = (Lease::take(sandbox.project())?, shard.router.session(shard).await?);
    attach(shard, &session, sandbox, address.slot(), rules).await?;
    sandbox.network.address.replace(Some(address));
    sandbox.network.linked_in.set(Some(session.number));
    Ok(())
}

/// A router that has the link keeps its connections, and one that has not is a new one.
async fn tell(shard: &Rc<Shard>, sandbox: &Sandbox, rules: &Rules) -> Result<()> {
    let network = &sandbox.network;
    let slot = network.slot().expect("rules that matter have an address");
    let session = shard.router.session(shard).await?;
    let request = Request::SetRules { sandbox: sandbox.id.to_string(), rules: rules.clone() };
    match session.ask(shard, &request, None).await? {
        Reply::Done if network.is_linked(shard) => {}
        // What went wrong before this is not held against commands that are yet to start.
        Reply::Done => {
            // A dead engine, or a failed restore, may have left a VM without its tap.
            if let Some(guest) = MicroGuest::of(shard, sandbox) {
                Box::pin(guest.join(slot)).await?;
            }
            take_report_in(shard, &session, sandbox).await?;
        }
        Reply::NotAttached => {
            network.note_mishap(DIED.into());
            attach(shard, &session, sandbox, slot, rules).await?;
        }
        other => return Err(unexpected(other)),
    }
    network.linked_in.set(Some(session.number));
    Ok(())
}

async fn attach(
    shard: &Shard,
    session: &Session,
    sandbox: &Sandbox,
    slot: Slot,
    rules: &Rules,
) -> Result<()> {
    let (id, rules, guest) = (sandbox.id.to_string(), rules.clone(), MicroGuest::of(shard, sandbox));
    let (request, entrance) = match guest {
        Some(_) => (Request::AttachVm { sandbox: id, slot, rules }, None),
        None => (Request::Attach { sandbox: id, slot, rules }, Some(entrance(shard, sandbox).await?)),
    };
    match session.ask(shard, &request, entrance.as_ref().map(AsFd::as_fd)).await? {
        Reply::Done => sandbox.network.router_faults.set(0),
        other => return Err(unexpected(other)),
    }
    let Some(guest) = guest else { return Ok(()) };
    let joined = Box::pin(guest.join(slot)).await;
    if joined.is_err() {
        // Or the next try would take the link for a whole one.
        let _ = session.ask(shard, &Request::Detach { sandbox: sandbox.id.to_string() }, None).await;
    }
    joined
}

/// Gives the far end of a new tap for a VM's link.
pub async fn make_tap(shard: &Shard, sandbox: &Sandbox) -> Result<OwnedFd> {
    let died = || Fault::new(Code::Unavailable, DIED);
    let session = shard.router.current().ok_or_else(died)?;
    let tap = control::tap_maker(session.hub.as_fd());
    let tap = tap.map_err(|error| Fault::new(Code::Unavailable, error.to_string()))?;
    match session.ask(shard, &Request::MakeTap { sandbox: sandbox.id.to_string() }, Some(tap.as_fd())).await?
    {
        Reply::Done => Ok(tap),
        Reply::NotAttached => Err(died()),
        other => Err(unexpected(other)),
    }
}

/// The number of an adopted agent may have come to mean another process. One that we launched is reaped only
/// after [`detach`].
async fn entrance(shard: &Shard, sandbox: &Sandbox) -> Result<OwnedFd> {
    let agent = sandbox.agent_pid().and_then(|pid| match sandbox.network.adopted_seat {
        Some(seat) => shard.settings.site.open_adopted(pid, seat),
        None => rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok(),
    });
    let inhabitant = match FullGuest::of(shard, sandbox) {
        Some(guest) => guest.network().await?,
        None => agent.ok_or_else(|| Fault::new(Code::Unavailable, "cannot find the sandbox's network"))?,
    };
    control::netlink_socket(inhabitant.as_fd())
        .map_err(|error| Fault::new(Code::Unavailable, error.to_string()))
}

async fn take_report_in(shard: &Shard, session: &Session, sandbox: &Sandbox) -> Result<()> {
    match session.ask(shard, &Request::TakeReport { sandbox: sandbox.id.to_string() }, None).await? {
        Reply::Report(report) => enter(shard, sandbox, report),
        // It has just been detached, which brought its last report.
        Reply::NotAttached if sandbox.has_ended() => {}
        Reply::NotAttached => {
            sandbox.network.linked_in.set(None);
            return Err(Fault::new(Code::Unavailable, DIED));
        }
        other => return Err(unexpected(other)),
    }
    Ok(())
}

fn enter(shard: &Shard, sandbox: &Sandbox, mut report: Report) {
    if sandbox.network.router_faults.replace(report.faults) < report.faults {
        sandbox.network.note_mishap(report.last_fault.take().unwrap_or_default());
    }
    refusals::record(shard, sandbox.id, report.into_refusals());
}
