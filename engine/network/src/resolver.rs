//! Looks names up as any program on the node would.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use dns_lookup::{AddrInfoHints, LookupErrorKind, SockType};
use tokio::sync::OnceCell;

use crate::lock;
use crate::wire::{Answer, TTL};

const MAX_CACHED: usize = 4096;
const MAX_ADDRESSES: usize = 64;

/// An error is the node's own fault.
pub type Outcome = Result<Answer, String>;

type Shared = Arc<OnceCell<Outcome>>;

/// A thousand sandboxes that ask for a name at once make one look-up.
#[derive(Debug, Default)]
pub struct Resolver(Mutex<HashMap<String, (Instant, Shared)>>);

impl Resolver {
    pub async fn look_up(&self, name: &str) -> Outcome {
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
