//! Keeps the node's memory within bounds.

use std::rc::Rc;

use super::Shard;

/// A task of each shard.
pub async fn watch(_shard: Rc<Shard>) {}
