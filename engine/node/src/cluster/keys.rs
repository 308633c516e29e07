//! A node as the home of creates' keys, and as the one that may have their sandboxes.

use dsec_proto::limits::{MAX_KEY_BYTES, within};
use dsec_proto::message::{Done, Locate, Located, Placed};
use dsec_proto::{Body, Call, Result};
use dsec_sched::keys;
use dsec_sched::sandbox::{Event, Request};

use crate::mesh::Mesh;
use crate::state::{State, now_unix_s};

/// Holds a key for one gateway at a time, and journals where that one says its sandbox goes.
pub async fn claim(state: &State, call: &Call, key: String) -> Result<Done> {
    within("the length of a key with its project", key.len(), 1..=2 * MAX_KEY_BYTES)?;
    let _lock = call.unless_failed(state.hold(Request::Lock(lock_name(&key)))).await?;
    if state.index().sandbox_of_key(&key).is_none() && state.index().placements.node_of(&key).is_none() {
        state.index().check_no_key_was_lost()?;
    }
    loop {
        state.read().journal().check_writable()?;
        call.send(Done {}).await?;
        let Some(Placed { node, .. }) = call.next_item().await? else { return Ok(Done {}) };
        record(state, &key, node);
        state.commit().await?;
    }
}

/// The create itself may come here too, and locks the key under its own name.
pub(super) fn lock_name(key: &str) -> String {
    format!("\0\0{key}")
}

pub(super) fn record(state: &State, key: &str, node: Option<u32>) {
    let placed = Placed { key: key.into(), node, unix_s: now_unix_s(), home: keys::home(key) };
    state.send(Event::Record(placed.into()));
}

/// A key has one shard, and an attempt may be on any. Ids are asked for seldom, and go to all too.
pub async fn locate(
    relay: &Mesh<Body>,
    call: &Call,
    Locate { keys, attempts, sandboxes }: Locate,
) -> Result<Done> {
    let mut by_shard = vec![Vec::new(); relay.shards().into()];
    keys.into_iter().for_each(|key| by_shard[usize::from(keys::home(&key) % relay.shards())].push(key));
    let mut parts = Vec::new();
    for (peer, keys) in (0..)
        .zip(by_shard)
        .filter(|(_, keys)| !(keys.is_empty() && attempts.is_empty() && sandboxes.is_none()))
    {
        parts.push(
            relay
                .to(peer)
                .call(Locate { keys, attempts: attempts.clone(), sandboxes: sandboxes.clone() })
                .await?,
        );
    }
    for part in parts {
        while let Some(located) = part.next_item::<Located>().await? {
            call.send(located).await?;
        }
    }
    Ok(Done {})
}

pub async fn locate_in_shard(
    state: &State,
    call: &Call,
    Locate { keys, attempts, sandboxes }: Locate,
) -> Result<Done> {
    let found: Vec<_> = {
        let index = state.index();
        let keys =
            keys.into_iter().map(|key| (index.sandbox_of_key(&key), index.placements.node_of(&key), key));
        let attempts =
            attempts.into_iter().map(|attempt| (index.sandbox_of_attempt(&attempt), None, attempt));
        let here = |id: &str| {
            id.parse().ok().filter(|id| index.history(*id).is_some_and(dsec_journal::History::is_here))
        };
        let sandboxes = sandboxes.into_iter().flatten().map(|id| (here(&id), None, id));
        keys.chain(attempts)
            .chain(sandboxes)
            .filter(|(sandbox, node, _)| sandbox.is_some() || node.is_some())
            .collect()
    };
    for (sandbox, node, name) in found {
        call.send(Located { name, sandbox: sandbox.map(|id| id.to_string()), node }).await?;
    }
    Ok(Done {})
}
