//! A node's side of membership: two keys, each on a lease that it keeps alive.
//!
//! The short lease says that it runs. The long one lets gateways tell the sandboxes of a node that is down from those
//! that never were, and clears away a node that has gone for good.

use std::convert::Infallible;
use std::thread::JoinHandle;
use std::time::Duration;

use dsec_proto::{Code, Endpoint, Fault, Result};
use futures_lite::future;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::grpc::Stream;
use super::messages::{Delete, LeaseGrant, LeaseKeepAlive, LeaseRevoke, Put};
use super::{Empty, Etcd, Key, RETRY_PAUSE, encode};

const ALIVE_S: i64 = 10;
const KNOWN_S: i64 = 7 * 86_400;
const RENEWAL: Duration = Duration::from_secs(2);
/// How long a node that is stopping tries to say so.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct NodeRecord {
    pub endpoint: String,
}

/// The node is a member until this is dropped.
#[derive(Debug)]
pub struct Membership(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Membership {
    /// It has a thread of its own. The node runs whether or not etcd does.
    pub fn start(etcd: Etcd, node: u32, endpoint: Endpoint) -> Self {
        let (stop, stopped) = oneshot::channel();
        let member = Member { etcd, node, endpoint };
        let live = move || match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                runtime.block_on(async {
                    future::or(member.stay(), async { stopped.await.unwrap_or_default() }).await;
                    let _ = timeout(LEAVE_TIMEOUT, member.leave()).await;
                });
                runtime.shutdown_background();
            }
            Err(error) => error!(%error, "cannot join the cluster"),
        };
        Self(Some((stop, std::thread::spawn(live))))
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            let _ = (stop.send(()), thread.join());
        }
    }
}

struct Member {
    etcd: Etcd,
    node: u32,
    endpoint: Endpoint,
}

impl Member {
    async fn stay(&self) {
        let mut last_fault = None;
        loop {
            let Err(fault) = self.join(&mut last_fault).await;
            if last_fault.as_ref() != Some(&fault) {
                warn!(%fault, "cannot stay in the cluster; trying again");
            }
            last_fault = Some(fault);
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn join(&self, last_fault: &mut Option<Fault>) -> Result<Infallible> {
        let record = encode(&NodeRecord { endpoint: self.endpoint.to_string() });
        let mut leases = [
            self.etcd.in_time(self.put_on_lease(Key::Node(self.node), record, KNOWN_S)).await?,
            self.etcd.in_time(self.put_on_lease(Key::Alive(self.node), encode(&Empty {}), ALIVE_S)).await?,
        ];
        info!(id = format!("{:08x}", self.node), endpoint = %self.endpoint, "joined the cluster");
        *last_fault = None;
        loop {
            sleep(RENEWAL).await;
            for lease in &mut leases {
                self.etcd.in_time(lease.renew()).await?;
            }
        }
    }

    async fn put_on_lease(&self, key: Key, value: String, ttl_s: i64) -> Result<HeldLease> {
        let client = self.etcd.client().await?;
        let id = client.call(LeaseGrant { ttl_s }).await?.id;
        let put = client.call(Put { key: self.etcd.name(&key), value, lease: id, prev_kv: true }).await?;
        // The earlier lease holds nothing now, and would otherwise stay for its week.
        if let Some(earlier) = put.prev_kv {
            let _ = client.call(LeaseRevoke { id: earlier.lease }).await;
        }
        let mut lease = HeldLease { id, renewals: client.open(LeaseKeepAlive { id }).await? };
        lease.until_renewed().await?;
        Ok(lease)
    }

    async fn leave(&self) -> Result<()> {
        self.etcd.client().await?.call(Delete { key: self.etcd.name(&Key::Alive(self.node)) }).await
    }
}

struct HeldLease {
    id: i64,
    renewals: Stream<LeaseKeepAlive>,
}

impl HeldLease {
    async fn renew(&mut self) -> Result<()> {
        self.renewals.send(LeaseKeepAlive { id: self.id }).await?;
        self.until_renewed().await
    }

    async fn until_renewed(&mut self) -> Result<()> {
        match self.renewals.next().await? {
            Some(lease) if lease.ttl_s > 0 => Ok(()),
            _ => Err(Fault::new(Code::Unavailable, "its lease has ended")),
        }
    }
}
