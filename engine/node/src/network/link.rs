//! What the router is told and asked of one sandbox. All but the reports and the taps are among its changes.

use std::os::fd::{AsFd, OwnedFd};

use dsec_network::addresses::Slot;
use dsec_network::control::{self, Reply, Report, Request};
use dsec_network::rules::Rules;
use dsec_proto::{Code, Fault, Result};

use super::address::Lease;
use super::router::{DIED, Session, died, unexpected};
use super::{Network, Policy};
use crate::refusals;

impl Network {
    /// Puts `policy` in force, with a link if it is the first to have a rule. If this fails, the last one stands.
    pub(super) async fn enforce(&self, mut policy: Policy) -> Result<()> {
        if self.has_address() {
            // The router may have taken the new rules before it failed.
            self.tell(&policy.rules).await.inspect_err(|_| self.linked_in.set(None))?;
        } else if !policy.keys.is_empty() {
            match self.link(&policy.rules).await {
                Err(fault) if policy.rules.allows_nothing() => {
                    policy.warnings.push(format!("what network_rules refuse is not recorded: {fault}"));
                }
                linked => linked?,
            }
        }
        self.policy.replace(policy);
        Ok(())
    }

    /// Tells the router of a link that it may not know.
    pub(super) async fn restore(&self) -> Result<()> {
        if self.is_linked() {
            return Ok(());
        }
        let rules = self.policy.borrow().rules.clone();
        self.tell(&rules).await
    }

    pub(super) async fn take_report(&self) -> Result<()> {
        self.take_report_in(&*self.router.current().ok_or_else(died)?).await
    }

    pub(super) async fn detach(&self) -> Result<()> {
        let session = self.router.session().await?;
        match self.router.ask(&session, &Request::Detach { sandbox: self.id.to_string() }, None).await? {
            Reply::Report(report) => self.enter(report),
            Reply::NotAttached => self.note_failure(DIED.into()),
            other => return Err(unexpected(other)),
        }
        Ok(())
    }

    /// Gives the far end of a new tap for a VM's link.
    pub async fn make_tap(&self) -> Result<OwnedFd> {
        let session = self.router.current().ok_or_else(died)?;
        let tap = control::tap_maker(session.hub.as_fd()).map_err(failed)?;
        match self
            .router
            .ask(&session, &Request::MakeTap { sandbox: self.id.to_string() }, Some(tap.as_fd()))
            .await?
        {
            Reply::Done => Ok(tap),
            Reply::NotAttached => Err(died()),
            other => Err(unexpected(other)),
        }
    }

    async fn link(&self, rules: &Rules) -> Result<()> {
        let (address, session) = (Lease::take(&self.project)?, self.router.session().await?);
        self.attach(&session, address.slot(), rules).await?;
        self.address.replace(Some(address));
        self.linked_in.set(Some(session.number));
        Ok(())
    }

    /// A router that has the link keeps its connections, and one that has not is a new one.
    async fn tell(&self, rules: &Rules) -> Result<()> {
        let slot = self.slot().expect("rules that matter have an address");
        let session = self.router.session().await?;
        let request = Request::SetRules { sandbox: self.id.to_string(), rules: rules.clone() };
        match self.router.ask(&session, &request, None).await? {
            Reply::Done if self.is_linked() => {}
            // What went wrong before this is not held against commands that are yet to start.
            Reply::Done => {
                // A dead engine, or a failed restore, may have left a VM without its tap.
                self.port()?.plug_in(slot).await?;
                self.take_report_in(&session).await?;
            }
            Reply::NotAttached => {
                self.note_failure(DIED.into());
                self.attach(&session, slot, rules).await?;
            }
            other => return Err(unexpected(other)),
        }
        self.linked_in.set(Some(session.number));
        Ok(())
    }

    async fn attach(&self, session: &Session, slot: Slot, rules: &Rules) -> Result<()> {
        let (sandbox, rules, port) = (self.id.to_string(), rules.clone(), self.port()?);
        let (request, netlink) = match port.namespace().await? {
            Some(process) => {
                let netlink = control::netlink_socket(process.as_fd()).map_err(failed)?;
                (Request::Attach { sandbox, slot, rules }, Some(netlink))
            }
            None => (Request::AttachVm { sandbox, slot, rules }, None),
        };
        match self.router.ask(session, &request, netlink.as_ref().map(AsFd::as_fd)).await? {
            Reply::Done => self.router_faults.set(0),
            other => return Err(unexpected(other)),
        }
        let plugged = port.plug_in(slot).await;
        if plugged.is_err() {
            // Or the next try would take the link for a whole one.
            let _ = self.router.ask(session, &Request::Detach { sandbox: self.id.to_string() }, None).await;
        }
        plugged
    }

    async fn take_report_in(&self, session: &Session) -> Result<()> {
        match self.router.ask(session, &Request::TakeReport { sandbox: self.id.to_string() }, None).await? {
            Reply::Report(report) => self.enter(report),
            // It has just been detached, which brought its last report.
            Reply::NotAttached if self.check_alive().is_err() => {}
            Reply::NotAttached => {
                self.linked_in.set(None);
                return Err(died());
            }
            other => return Err(unexpected(other)),
        }
        Ok(())
    }

    fn enter(&self, mut report: Report) {
        if self.router_faults.replace(report.faults) < report.faults {
            self.note_failure(report.last_fault.take().unwrap_or_default());
        }
        refusals::record(&self.state, self.id, report.into_refusals());
    }
}

fn failed(error: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Unavailable, error.to_string())
}
