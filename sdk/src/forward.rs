//! A port of the caller's machine that leads into a sandbox, for programs such as `adb` and `ssh`.

use std::convert::Infallible;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::Sandbox;

/// Further ones wait to be accepted.
const MAX_CONNECTIONS: usize = 256;
/// The wait after a failure to accept, as for a lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

impl Sandbox {
    /// Passes each connection to `listener` on to the sandbox's `port`, until the future is dropped.
    /// One that cannot be made, or that breaks, is reset.
    pub async fn forward(&self, listener: TcpListener, port: u16) -> Infallible {
        let mut connections = JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            if connections.len() == MAX_CONNECTIONS {
                connections.join_next().await;
            }
            let Ok((mut local, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let sandbox = self.clone();
            connections.spawn(async move {
                let relay = async {
                    let mut service = sandbox.connect(port).await.ok()?;
                    local.set_nodelay(true).ok()?;
                    tokio::io::copy_bidirectional(&mut local, &mut service).await.ok()?;
                    // To drop the stream sooner could lose the last bytes that were sent.
                    service.closed().await;
                    Some(())
                };
                if relay.await.is_none() {
                    let _ = local.set_zero_linger();
                }
            });
        }
    }
}
