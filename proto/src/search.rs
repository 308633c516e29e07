//! The order in which a search answers, and how the answers of several shards or nodes become one.

use std::collections::BTreeMap;

use crate::limits::{MAX_SEARCH_RESULTS, within};
use crate::message::{Cursor, Done, SandboxInfo, Search, Summary};
use crate::{Call, Result, SandboxId};

/// A sandbox's place in the order. A search begins with the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// Of the time of its create. For a positive number they rise as it does, and lose nothing.
    time_bits: u64,
    pub id: SandboxId,
}

impl Place {
    pub fn new(created_unix_s: f64, id: SandboxId) -> Self {
        Self { time_bits: created_unix_s.to_bits(), id }
    }

    pub fn of(info: &SandboxInfo) -> Result<Self> {
        Ok(Self::new(info.created_unix_s, info.id.parse()?))
    }

    pub fn created_unix_s(self) -> f64 {
        f64::from_bits(self.time_bits)
    }
}

impl Search {
    pub fn limit(&self) -> Result<u32> {
        within("the limit of a search", self.limit, 1..=MAX_SEARCH_RESULTS)
    }

    pub fn after(&self) -> Result<Option<Place>> {
        self.after.as_ref().map(|it| Ok(Place::new(it.created_unix_s, it.sandbox.parse()?))).transpose()
    }

    /// Makes it the search for the page that follows `last`.
    pub fn continue_after(&mut self, last: &SandboxInfo) {
        self.after = Some(Cursor { created_unix_s: last.created_unix_s, sandbox: last.id.clone() }.into());
    }
}

/// Sends the first `limit` answers of all `parts`, in order. It holds one of each at a time.
pub async fn merge(call: &Call, parts: &[Call], limit: u32) -> Result<Done> {
    let (mut heads, mut unread): (_, Vec<_>) = (BTreeMap::new(), parts.iter().collect());
    for _ in 0..limit {
        while let Some(part) = unread.pop() {
            let Some(head) = call.unless_failed(part.next_item::<Summary>()).await? else { continue };
            // While a sandbox moves, two nodes have it.
            unread.extend(heads.insert(Place::of(&head.info)?, (head, part)).map(|(_, other)| other));
        }
        let Some((_, (newest, part))) = heads.pop_last() else { break };
        call.send(newest).await?;
        unread.push(part);
    }
    Ok(Done {})
}
