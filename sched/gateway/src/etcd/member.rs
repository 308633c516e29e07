//! A node's side of membership: two keys, each on a lease that it keeps alive.
//!
//! The short lease says that it runs. The long one lets gateways tell the sandboxes of a node that is down from those
//! that never were, and clears away a node that has gone for good.

use std::convert::Infallible;
use std::thread::JoinHandle;
use std::time::Duration;

use dsec_proto::{Code, Endpoint, Fault, Result};
use etcd_client::PutOptions;
use futures_lite::future;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::{Empty, Etcd, Key, RETRY_PAUSE, encode, failure};

const ALIVE_S: i64 = 10;
const KNOWN_S: i64 = 7 * 86_400;
const RENEWAL: Duration = Duration::from_secs(2);
/// How long a node that is stopping tries to say so.
const FAREWELL: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct NodeRecord {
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
                    let _ = timeout(FAREWELL, member.leave()).await;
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
        let mut client = self.etcd.client().await?;
        let record = encode(&NodeRecord { endpoint: self.endpoint.to_string() });
        let mut renewals = Vec::new();
        for (key, value, seconds) in
            [(Key::Node(self.node), record, KNOWN_S), (Key::Alive(self.node), encode(&Empty {}), ALIVE_S)]
        {
            let enter = async {
                let lease = client.lease_grant(seconds, None).await?.id();
                let options = PutOptions::new().with_lease(lease).with_prev_key();
                let earlier = client.put(self.etcd.name(&key), value, Some(options)).await?;
                // It holds nothing now, and would otherwise stay for its week.
                if let Some(earlier) = earlier.prev_key() {
                    let _ = client.lease_revoke(earlier.lease()).await;
                }
                client.lease_keep_alive(lease).await
            };
            renewals.push(self.etcd.in_time(async { enter.await.map_err(failure) }).await?);
        }
        info!(id = format!("{:08x}", self.node), endpoint = %self.endpoint, "joined the cluster");
        *last_fault = None;
        loop {
            sleep(RENEWAL).await;
            for (requests, answers) in &mut renewals {
                let renew = async {
                    requests.keep_alive().await.map_err(failure)?;
                    let answer = answers.message().await.map_err(failure)?.filter(|answer| answer.ttl() > 0);
                    answer.ok_or_else(|| Fault::new(Code::Unavailable, "its lease has ended"))
                };
                self.etcd.in_time(renew).await?;
            }
        }
    }

    async fn leave(&self) -> Result<()> {
        self.etcd
            .client()
            .await?
            .delete(self.etcd.name(&Key::Alive(self.node)), None)
            .await
            .map(drop)
            .map_err(failure)
    }
}
