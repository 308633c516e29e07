//! A folder or a file of this machine, served to a sandbox as a FUSE file system.
//!
//! ```text
//! a program ─▶ the node's kernel ─▶ agent ══ServeMount══▶ serve ─▶ server ─▶ tree ─▶ the files
//! ```
//!
//! The kernel caches no names and no attributes, so each side sees the other's writes at once. It follows links itself,
//! inside the sandbox. Here no link is ever followed, and no request is trusted.

mod locks;
mod owner;
mod server;
mod tree;
mod wire;

use std::path::PathBuf;
use std::time::Duration;

use dsec_proto::message::{Chunk, ServeMount, Stream};
use dsec_proto::{Body, Call, Fault};
use dsec_sdk::{Blame, Client, ErrorKind, Result};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

pub use self::server::Server;

/// How often a lock that is waited for is tried.
const LOCK_PERIOD: Duration = Duration::from_millis(10);

const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Share {
    pub sandbox: String,
    pub target: String,
    /// With no link in it.
    pub source: PathBuf,
    pub is_read_only: bool,
}

impl Share {
    /// Serves it until its sandbox ends. `mounted` hears when it is there, or why it never will be.
    pub async fn serve(self, client: Client, mounted: oneshot::Sender<Result<()>>) {
        let (mut server, mut mounted) = (Some(Server::new(self.source, self.is_read_only)), Some(mounted));
        let serve = async {
            let request = ServeMount {
                sandbox: self.sandbox,
                target: self.target,
                server: dsec_sdk::wire::random_key()?,
            };
            loop {
                let attempt =
                    async { answer(&client.call(request.clone()).await?, &mut server, &mut mounted).await };
                match attempt.await {
                    Err(error)
                        if error.blame() != Blame::Platform || error.kind() == ErrorKind::SandboxLost =>
                    {
                        return Err(error);
                    }
                    _ => sleep(RECONNECT_PAUSE).await,
                }
            }
        };
        let outcome: Result<()> = serve.await;
        mounted.into_iter().for_each(|mounted| _ = mounted.send(outcome.clone()));
    }
}

async fn answer(
    call: &Call,
    slot: &mut Option<Server>,
    mounted: &mut Option<oneshot::Sender<Result<()>>>,
) -> Result<()> {
    loop {
        let has_waiters = slot.as_ref().is_some_and(Server::has_waiters);
        let request = tokio::select! {
            received = call.receive() => match received?.into_body() {
                Body::Chunk(chunk) => Some(chunk.data),
                Body::Connected(_) => {
                    mounted.take().into_iter().for_each(|mounted| _ = mounted.send(Ok(())));
                    continue;
                }
                other => return Err(other.unexpected().into()),
            },
            () = sleep(LOCK_PERIOD), if has_waiters => None,
        };
        let mut server = slot.take().expect("it is put back after each request");
        let work = spawn_blocking(move || (server.answer(request.as_deref()), server));
        let (replies, server) = work.await.map_err(Fault::internal)?;
        // Ahead of the reply, so that no program sees the error in a sandbox that is not tainted.
        let failure = slot.insert(server).failure().map(|why| (Stream::Stderr, why.into()));
        for (stream, data) in
            failure.into_iter().chain(replies.into_iter().map(|reply| (Stream::Data, reply)))
        {
            call.send(Chunk { stream, data }).await?;
        }
    }
}
