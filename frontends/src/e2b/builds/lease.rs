//! Sandboxes that last only as long as this server wants them, even if it is killed.

use std::ops::Deref;
use std::time::Duration;

use dsec_proto::message::{Create, Pair, SetDeadline};
use dsec_sdk::{Client, Sandbox};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::e2b::error::Result;

const TERM: Duration = Duration::from_secs(30);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);

/// Its sandbox is stopped when it is dropped.
pub struct Lease {
    sandbox: Sandbox,
    _held: oneshot::Sender<()>,
}

impl Lease {
    pub async fn create(client: &Client, request: Create) -> Result<Self> {
        Ok(Self::of(create_for(client, request, TERM).await?))
    }

    pub fn of(sandbox: Sandbox) -> Self {
        let ((_held, mut dropped), own) = (oneshot::channel(), sandbox.clone());
        tokio::spawn(async move {
            loop {
                // A sandbox that has gone fails its holder's next call.
                let _ = own.stop_after(Some(TERM)).await;
                if timeout(RENEWAL_INTERVAL, &mut dropped).await.is_ok() {
                    return own.stop().await;
                }
            }
        });
        Self { sandbox, _held }
    }
}

impl Deref for Lease {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

/// That of every sandbox that a build has.
pub fn label() -> Pair {
    Pair::new("e2b", "build")
}

pub async fn create_for(client: &Client, request: Create, time: Duration) -> Result<Sandbox> {
    let in_s = Some(time.as_secs_f64());
    let deadline = |id: &str| vec![SetDeadline { sandbox: id.into(), in_s, ..SetDeadline::default() }.into()];
    Ok(client.sandbox(client.create_then(Create { labels: vec![label()], ..request }, deadline).await?.id))
}
