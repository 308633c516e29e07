//! The name server. It looks up an allowed name, and admits what it answers.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use dsec_proto::message::RefusalKind;
use tokio::task::JoinHandle;

use crate::link::{Link, State};
use crate::lock;
use crate::resolver::Outcome;
use crate::router::Router;
use crate::rules::is_name;
use crate::wire::{Answer, Ends, Question};

/// For one sandbox.
const MAX_UNANSWERED: usize = 256;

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
    let Some(lookup) = look_up(router, link, &mut state, name.clone()) else {
        return reply(router, ends, &question, Answer::Failure);
    };
    let (router, link) = (router.clone(), link.clone());
    tokio::spawn(async move {
        let Ok(outcome) = lookup.await else { return };
        let mut state = link.state();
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

/// Within the link's limits, or not at all. It is a task of its own, since it takes a thread until it ends, whether or
/// not anyone still waits.
pub fn look_up(
    router: &Arc<Router>,
    link: &Arc<Link>,
    state: &mut State,
    name: String,
) -> Option<JoinHandle<Outcome>> {
    if state.unanswered_questions == MAX_UNANSWERED {
        state.refuse(RefusalKind::Limit, "lookups");
        return None;
    }
    state.unanswered_questions += 1;
    let (router, link) = (router.clone(), link.clone());
    Some(tokio::spawn(async move {
        let _turn = link.lookups.acquire().await;
        let outcome = router.resolver.look_up(&name).await;
        link.state().unanswered_questions -= 1;
        outcome
    }))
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
