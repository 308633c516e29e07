//! A node as the home of creates' keys, and as the one that may have their sandboxes.

use dsec_proto::limits::MAX_KEY_BYTES;
use dsec_proto::message::{Done, Locate, Located, Placed};
use dsec_proto::{Call, Result};

use crate::ledger::now_unix_s;
use crate::sandbox::create::Turn;
use crate::sandbox::keys;
use crate::sandbox::plan::within;
use crate::shard::Shard;

/// Holds a key for one gateway at a time, and journals where that one says its sandbox goes.
pub async fn claim(shard: &Shard, call: &Call, key: String) -> Result<Done> {
    within("the length of a key with its project", key.len(), 1..=2 * MAX_KEY_BYTES)?;
    // The create itself may come here too, and takes a turn of its own.
    let name = format!("\0\0{key}");
    let _turn = call.unless_failed(async { Ok(Turn::take(&shard.sandboxes, Some(&name)).await) }).await?;
    loop {
        shard.ledger.check_writable()?;
        call.send(Done {}).await?;
        let Some(Placed { node, .. }) = call.next_item().await? else { return Ok(Done {}) };
        shard.ledger.append(Placed {
            key: key.clone(),
            node,
            unix_s: now_unix_s(),
            home: keys::home(&key),
        })?;
        shard.ledger.commit().await?;
    }
}

/// A key has one shard, and an attempt may be on any.
pub async fn locate(shard: &Shard, call: &Call, Locate { keys, attempts }: Locate) -> Result<Done> {
    let shards = shard.settings.shards;
    let mut hands = vec![Vec::new(); shards.into()];
    keys.into_iter().for_each(|key| hands[usize::from(keys::home(&key) % shards)].push(key));
    let mut parts = Vec::new();
    for (peer, keys) in (0..).zip(hands).filter(|(_, keys)| !(keys.is_empty() && attempts.is_empty())) {
        parts.push(shard.mesh.to(peer).call(Locate { keys, attempts: attempts.clone() }).await?);
    }
    for part in parts {
        while let Some(located) = part.next_item::<Located>().await? {
            call.send(located).await?;
        }
    }
    Ok(Done {})
}

pub async fn locate_in_shard(shard: &Shard, call: &Call, Locate { keys, attempts }: Locate) -> Result<Done> {
    let found: Vec<_> = {
        let book = shard.ledger.book();
        let keys =
            keys.into_iter().map(|key| (book.sandbox_of_key(&key), book.placements.node_of(&key), key));
        let attempts = attempts.into_iter().map(|attempt| (book.sandbox_of_attempt(&attempt), None, attempt));
        keys.chain(attempts).filter(|(sandbox, node, _)| sandbox.is_some() || node.is_some()).collect()
    };
    for (sandbox, node, name) in found {
        call.send(Located { name, sandbox: sandbox.map(|id| id.to_string()), node }).await?;
    }
    Ok(Done {})
}
