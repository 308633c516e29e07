//! Holds a connection to the sites that the rules name, by what the sandbox sends on it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use dsec_proto::message::RefusalKind;
use rustix::net::{RecvFlags, SendFlags};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::{BUFFER, names};
use crate::link::{Link, State};
use crate::router::Router;
use crate::rules::{Claim, Protocol, Verdict};
use crate::wire::{Answer, Ends, Inspected, Inspector};

/// For the rest of a head or a ClientHello that has begun. Web servers wait no longer.
const MAX_HOLD: Duration = Duration::from_secs(60);

/// What is read at once. It waits in the router until the host takes it.
const READ_BYTES: usize = 32 << 10;

pub struct SiteCheck<'a> {
    pub router: &'a Arc<Router>,
    pub link: &'a Arc<Link>,
    pub ends: Ends,
    pub is_to_node: bool,
}

impl SiteCheck<'_> {
    /// Passes on what the sandbox sends, until it ends or can name no more sites. Fails at one that is refused.
    pub async fn relay(&self, sandbox: &TcpStream, host: &TcpStream) -> io::Result<()> {
        let (mut inspector, mut deadline) = (Inspector::default(), None);
        while !inspector.is_finished() {
            let next = receive(sandbox, &mut inspector);
            let next = match deadline {
                Some(deadline) => timeout_at(deadline, next).await.map_err(|_| self.give_up())?,
                None => next.await,
            };
            // What is still held at the end was never checked, and is dropped.
            let Some(Inspected { claims, mut bytes }) = next? else { break };
            for claim in claims {
                self.check(claim).await?;
                tokio::task::consume_budget().await;
            }
            // Where an address rule allows every site, claims are only noted, for a later change of rules.
            if inspector.is_holding() && self.is_open_by_address() {
                bytes.extend(inspector.release());
            }
            send(host, &bytes).await?;
            // Odd requests can be slow to read, and every sandbox's traffic shares this thread.
            tokio::task::yield_now().await;
            let earlier = deadline.filter(|_| bytes.is_empty());
            deadline = inspector.is_holding().then(|| earlier.unwrap_or_else(|| Instant::now() + MAX_HOLD));
        }
        Ok(())
    }

    async fn check(&self, claim: Claim) -> io::Result<()> {
        let judge = |state: &State| state.table.judge(&claim, Protocol::Tcp, self.ends.to, self.is_to_node);
        let verdict = {
            let state = self.link.state();
            if state.connections.get(&self.ends).is_some_and(|flow| flow.has_claimed(&claim)) {
                return Ok(());
            }
            judge(&state)
        };
        let is_allowed = match verdict {
            Verdict::AllowIfAddressOf(name) => self.is_address_of(name).await?,
            verdict => verdict == Verdict::Allow,
        };
        let mut state = self.link.state();
        // The rules may have changed meanwhile.
        if !is_allowed || judge(&state) == Verdict::Deny {
            state.refuse(RefusalKind::Connection, &claim.attempt(Protocol::Tcp, self.ends.to));
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        if let Some(flow) = state.connections.get_mut(&self.ends) {
            flow.note(claim);
        }
        Ok(())
    }

    async fn is_address_of(&self, name: &str) -> io::Result<bool> {
        let lookup = names::look_up(self.router, self.link, &mut self.link.state(), name.into());
        match lookup.ok_or(io::ErrorKind::QuotaExceeded)?.await? {
            Ok(Answer::Addresses(found)) => Ok(found.contains(&self.ends.to.ip())),
            Ok(Answer::NoSuchName | Answer::Failure) => Ok(false),
            Err(why) => {
                self.link.state().fail(format_args!("the router could not look up {name}: {why}"));
                Err(io::Error::other(why))
            }
        }
    }

    fn is_open_by_address(&self) -> bool {
        self.link.state().table.allows_every_site(Protocol::Tcp, self.ends.to, self.is_to_node)
    }

    fn give_up(&self) -> io::Error {
        self.link.state().refuse(RefusalKind::Limit, "name_wait");
        io::ErrorKind::TimedOut.into()
    }
}

/// Gives nothing at the stream's end.
async fn receive(from: &TcpStream, inspector: &mut Inspector) -> io::Result<Option<Inspected>> {
    let read = || {
        BUFFER.with_borrow_mut(|buffer| {
            let (length, _) = rustix::net::recv(from, &mut buffer[..READ_BYTES], RecvFlags::empty())?;
            Ok((length > 0).then(|| inspector.feed(&buffer[..length])))
        })
    };
    from.async_io(Interest::READABLE, read).await
}

async fn send(to: &TcpStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let write = || Ok(rustix::net::send(to, bytes, SendFlags::NOSIGNAL)?);
        bytes = &bytes[to.async_io(Interest::WRITABLE, write).await?..];
    }
    Ok(())
}
