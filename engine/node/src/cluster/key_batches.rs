//! A gateway's batches of new keys. The shard that has the connection gives each of the others its part.

use std::collections::{BTreeMap, HashMap};

use dsec_proto::limits::{MAX_CALLS, MAX_KEY_BYTES};
use dsec_proto::message::{Done, KeyBatch, KeyChoice, KeyLock, KeyReply};
use dsec_proto::{Body, Call, Result};
use dsec_sched::keys;
use dsec_sched::sandbox::Request;

use super::keys::{lock_name, record};
use crate::mesh::Mesh;
use crate::state::{Pending, State};

pub async fn spread(relay: &Mesh<Body>, call: &Call, first: KeyBatch) -> Result<Done> {
    let (mut peers, mut next) = (HashMap::<u16, Call>::new(), Some(first));
    while let Some(batch) = next {
        let parts = by_shard(batch, relay.shards());
        let asked: Vec<_> = parts.keys().copied().collect();
        for (shard, part) in parts {
            match peers.get(&shard) {
                Some(peer) => peer.send(part).await?,
                None => _ = peers.insert(shard, relay.to(shard).call(part).await?),
            }
        }
        let mut reply = KeyReply::default();
        for shard in asked {
            let KeyReply { known, refused } = call.unless_failed(peers[&shard].expect()).await?;
            reply.known.extend(known);
            reply.refused.extend(refused);
        }
        call.send(reply).await?;
        next = call.next_item().await?;
    }
    Ok(Done {})
}

fn by_shard(KeyBatch { hashes, locks, choices, unlocks }: KeyBatch, shards: u16) -> BTreeMap<u16, KeyBatch> {
    let mut parts = BTreeMap::<_, KeyBatch>::new();
    let shard = |number| keys::home_of_hash(number) % shards;
    hashes.into_iter().for_each(|hash| parts.entry(shard(hash)).or_default().hashes.push(hash));
    locks.into_iter().for_each(|lock| parts.entry(shard(lock.ticket)).or_default().locks.push(lock));
    choices.into_iter().for_each(|it| parts.entry(shard(it.ticket)).or_default().choices.push(it));
    unlocks.into_iter().for_each(|ticket| parts.entry(shard(ticket)).or_default().unlocks.push(ticket));
    parts
}

pub async fn answer_in_shard(state: &State, call: &Call, first: KeyBatch) -> Result<Done> {
    let (mut held, mut next) = (HashMap::<u64, (String, Pending)>::new(), Some(first));
    while let Some(KeyBatch { hashes: mut known, locks, choices, unlocks }) = next {
        known.retain(|hash| state.index().knows_key_hash(*hash));
        let (mut refused, mut recorded) = (Vec::new(), Vec::new());
        for KeyLock { ticket, key } in locks {
            let name = lock_name(&key);
            let is_free =
                held.len() < MAX_CALLS && !held.contains_key(&ticket) && !state.read().is_locked(&name);
            if is_free && is_new(state, &key, ticket) {
                held.insert(ticket, (key, state.open(Request::Lock(name))));
            } else {
                refused.push(ticket);
            }
        }
        for KeyChoice { ticket, node } in choices {
            match held.get(&ticket) {
                Some((key, _)) => {
                    record(state, key, node);
                    recorded.push(ticket);
                }
                None => refused.push(ticket),
            }
        }
        if !recorded.is_empty() && state.commit().await.is_err() {
            refused.extend(recorded);
        }
        unlocks.iter().for_each(|ticket| drop(held.remove(ticket)));
        call.send(KeyReply { known, refused }).await?;
        next = call.next_item().await?;
    }
    Ok(Done {})
}

/// Any doubt is a no. The gateway then makes a `Claim`, which says why.
fn is_new(state: &State, key: &str, ticket: u64) -> bool {
    let index = state.index();
    (1..=2 * MAX_KEY_BYTES).contains(&key.len())
        && keys::home(key) == keys::home_of_hash(ticket)
        && index.sandbox_of_key(key).is_none()
        && index.placements.node_of(key).is_none()
        && index.check_no_key_was_lost().is_ok()
        && state.read().journal().check_writable().is_ok()
}
