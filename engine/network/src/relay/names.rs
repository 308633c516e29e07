//! The name server. It looks up an allowed name as any program on the node would, and admits what it answers.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use dns_lookup::{AddrInfoHints, LookupErrorKind, SockType};
use dsec_proto::message::RefusalKind;
use tokio::sync::OnceCell;

use crate::link::{Link, State};
use crate::lock;
use crate::router::Router;
use crate::rules::is_name;
use crate::wire::{Answer, Ends, Question, TTL};

/// For one sandbox.
const MAX_UNANSWERED: usize = 256;

const MAX_CACHED: usize = 4096;
const MAX_ADDRESSES: usize = 64;

/// An error is the node's own fault.
type Outcome = Result<Answer, String>;

type Shared = Arc<OnceCell<Outcome>>;

/// A thousand sandboxes that ask for a name at once make one look-up.
#[derive(Debug, Default)]
pub struct Resolver(Mutex<HashMap<String, (Instant, Shared)>>);

pub fn ask(router: &Arc<Router>, link: &Arc<Link>, ends: Ends, query: &[u8]) {
    let Some(question) = Question::parse(query) else { return };
    let (name, mut state) = (question.name(), link.state());
    if question.is_reverse() {
        return reply(router, ends, &question, Answer::NoSuchName);
    }
    if !(is_name(&name) && state.table.allows_name(&name)) {
        state.refuse(RefusalKind::Lookup, &name);
        return reply(router, ends, &question, Answer::NoSuchName);
    }
    if state.unanswered_questions == MAX_UNANSWERED {
        state.refuse(RefusalKind::Limit, "lookups");
        return reply(router, ends, &question, Answer::Failure);
    }
    state.unanswered_questions += 1;
    let (router, link) = (router.clone(), link.clone());
    tokio::spawn(async move {
        let outcome = {
            let _turn = link.lookups.acquire().await;
            router.resolver.look_up(&name).await
        };
        let mut state = link.state();
        state.unanswered_questions -= 1;
        let outcome = match outcome {
            _ if !state.table.allows_name(&name) => Ok(Answer::NoSuchName),
            Ok(Answer::Addresses(found)) => {
                admit(&router, &link, &mut state, &question, found).map_err(|error| error.to_string())
            }
            other => other,
        };
        let answer = outcome.unwrap_or_else(|why| {
            state.fail(format_args!("the router could not look up {name}: {why}"));
            Answer::Failure
        });
        reply(&router, ends, &question, answer);
    });
}

fn admit(
    router: &Router,
    link: &Link,
    state: &mut State,
    question: &Question,
    found: Vec<IpAddr>,
) -> io::Result<Answer> {
    let (name, mut usable) = (question.name(), Vec::new());
    for address in found {
        if state.table.may_admit(address, router.is_nodes_own(address)?) {
            usable.push(address);
        }
    }
    if usable.is_empty() {
        state.refuse(RefusalKind::Lookup, &name);
        return Ok(Answer::NoSuchName);
    }
    let addresses = question.select(usable);
    for &address in &addresses {
        let flows = || state.connections.keys().chain(state.exchanges.keys());
        let evicted = state.table.admit(&name, address, |other| flows().any(|ends| ends.to.ip() == other));
        for changed in evicted.into_iter().chain([address]) {
            lock(&router.filter).refresh(link.slot, &state.table, changed).map_err(io::Error::other)?;
        }
    }
    Ok(Answer::Addresses(addresses))
}

fn reply(router: &Router, ends: Ends, question: &Question, answer: Answer) {
    if let Some(frame) = question.reply(answer).and_then(|message| ends.answer(&message)) {
        router.hub.allowed.send(&frame);
    }
}

impl Resolver {
    async fn look_up(&self, name: &str) -> Outcome {
        let entry = self.entry(name);
        let look_up = || async {
            let name = name.to_owned();
            tokio::task::spawn_blocking(move || ask_the_node(&name))
                .await
                .map_err(|error| error.to_string())?
        };
        let outcome = entry.get_or_init(look_up).await.clone();
        if !matches!(outcome, Ok(Answer::Addresses(_))) {
            lock(&self.0).remove(name);
        }
        outcome
    }

    fn entry(&self, name: &str) -> Arc<OnceCell<Outcome>> {
        let mut cache = lock(&self.0);
        if let Some((_, entry)) = cache.get(name).filter(|(asked, _)| asked.elapsed() < TTL) {
            return entry.clone();
        }
        if cache.len() >= MAX_CACHED {
            cache.clear();
        }
        let entry = Arc::<OnceCell<_>>::default();
        cache.insert(name.into(), (Instant::now(), entry.clone()));
        entry
    }
}

fn ask_the_node(name: &str) -> Outcome {
    let hints = AddrInfoHints { socktype: SockType::Stream.into(), ..AddrInfoHints::default() };
    match dns_lookup::getaddrinfo(Some(name), None, Some(hints)) {
        Ok(found) => Ok(Answer::Addresses(
            found.flatten().map(|each| each.sockaddr.ip()).take(MAX_ADDRESSES).collect(),
        )),
        Err(error) => match error.kind() {
            LookupErrorKind::NoName | LookupErrorKind::NoData => Ok(Answer::NoSuchName),
            LookupErrorKind::Memory | LookupErrorKind::System => Err(io::Error::from(error).to_string()),
            _ => Ok(Answer::Failure),
        },
    }
}
