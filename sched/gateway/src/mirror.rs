//! Follows etcd. Without it, a gateway goes on with the members, projects and tokens that it last knew.

use std::collections::HashSet;
use std::convert::Infallible;
use std::rc::Rc;

use dsec_proto::{Endpoint, Result};
use serde::de::DeserializeOwned;
use tokio::time::sleep;
use tracing::{error, info, warn};

use crate::dial::Dial;
use crate::etcd::member::NodeRecord;
use crate::etcd::{Etcd, Event, Key, KeyValue, RETRY_PAUSE, decode};
use crate::iam::State;
use crate::iam::records::ProjectRecord;
use crate::state::Gateway;
use crate::state::options::Members;
use crate::watcher;

pub async fn run(gateway: Rc<Gateway>, dial: impl Dial) {
    let Members::InEtcd(etcd) = &gateway.options.members else { return };
    let (mirror, mut last_fault) = (Mirror { gateway: &gateway, dial, etcd }, None);
    loop {
        let Err(fault) = mirror.follow().await;
        if gateway.counters.follows_etcd.replace(Some(false)) == Some(true)
            || last_fault.as_ref() != Some(&fault)
        {
            warn!(%fault, "cannot follow etcd; trying again");
        }
        last_fault = Some(fault);
        sleep(RETRY_PAUSE).await;
    }
}

struct Mirror<'a, D> {
    gateway: &'a Rc<Gateway>,
    dial: D,
    etcd: &'a Etcd,
}

impl<D: Dial> Mirror<'_, D> {
    async fn follow(&self) -> Result<Infallible> {
        let (pairs, revision) = self.etcd.in_time(self.etcd.read_all()).await?;
        self.start_over(&pairs);
        self.gateway.iam.revision.send_replace(revision);

        let mut events = self.etcd.in_time(self.etcd.watch(revision)).await?;
        self.gateway.counters.follows_etcd.set(Some(true));
        info!(revision, "following etcd");
        loop {
            let mut revision = None;
            for Event { is_delete, kv } in events.next().await? {
                let Some(pair) = kv else { continue };
                self.apply(&pair, !is_delete);
                revision = Some(pair.mod_revision);
            }
            revision.into_iter().for_each(|revision| _ = self.gateway.iam.revision.send_replace(revision));
        }
    }

    fn start_over(&self, pairs: &[KeyValue]) {
        self.gateway.iam.state.replace(State::default());
        let listed = |pair: &KeyValue| {
            if let Some(Key::Node(id)) = self.etcd.key(&pair.key) { Some(id) } else { None }
        };
        let known: HashSet<_> = pairs.iter().filter_map(listed).collect();
        for node in self.gateway.nodes.all() {
            node.has_lease.set(Some(false));
            // One that still answers is about to put itself back, as after a restore of etcd.
            if !node.id.get().is_some_and(|id| known.contains(&id)) && node.current_connection().is_none() {
                self.gateway.nodes.remove(&node);
            }
        }
        // So that each node comes before its lease.
        pairs.iter().rev().for_each(|pair| self.apply(pair, true));
    }

    fn apply(&self, pair: &KeyValue, exists: bool) {
        let (Gateway { nodes, iam, .. }, Some(key)) = (&**self.gateway, self.etcd.key(&pair.key)) else {
            return;
        };
        let state = &mut *iam.state.borrow_mut();
        match key {
            Key::Node(id) => {
                let endpoint = read::<NodeRecord>(pair, exists)
                    .and_then(|record| record.endpoint.parse::<Endpoint>().ok());
                let known = nodes.get(id);
                if known.as_ref().map(|node| &node.endpoint) != endpoint.as_ref() {
                    known.iter().for_each(|node| nodes.remove(node));
                    endpoint
                        .into_iter()
                        .for_each(|endpoint| watcher::start(self.gateway, &self.dial, endpoint, Some(id)));
                }
            }
            Key::Alive(id) => nodes.get(id).into_iter().for_each(|node| {
                node.has_lease.set(Some(exists));
                node.poll_now.notify_one();
            }),
            Key::Project(name) => match read::<ProjectRecord>(pair, exists) {
                Some(record) => {
                    state.incarnations.insert(name.clone(), record.incarnation);
                    _ = if record.is_offline {
                        state.offline.insert(name.clone())
                    } else {
                        state.offline.remove(&name)
                    };
                    state.tree.0.insert(name, record.quota());
                }
                None => {
                    _ = (
                        state.incarnations.remove(&name),
                        state.tree.0.remove(&name),
                        state.offline.remove(&name),
                    )
                }
            },
            Key::Token(id) => match read(pair, exists) {
                Some(record) => _ = state.tokens.insert(id, record),
                None => _ = state.tokens.remove(&id),
            },
            Key::Serial => state.serial = if exists { pair.mod_revision } else { 0 },
        }
    }
}

/// One that cannot be read counts as absent, which grants nothing.
fn read<T: DeserializeOwned>(pair: &KeyValue, exists: bool) -> Option<T> {
    let key = String::from_utf8_lossy(&pair.key);
    exists.then(|| {
        decode(&pair.value).inspect_err(|why| error!(%key, why, "cannot read a record in etcd")).ok()
    })?
}
