//! Docker's Engine API, as a client of a node or of a gateway. It runs on the user's machine, as the user.
//!
//! ```text
//! http ─▶ api ─▶ daemon ─▶ the node: a sandbox for each container, and a holder for each network and volume
//!          │       └─▶ share: binds, served from this machine
//!          └─▶ spec: Docker's requests as dsec's, or the name of what cannot be honoured
//! ```
//!
//! The node keeps each record with its sandbox, and each process as a job. So all that a daemon holds is read back when
//! the next one starts, but for its events and its execs.

mod api;
mod daemon;
mod failure;
mod http;
pub mod share;
mod spec;
mod time;

use std::io;
use std::os::unix::net::UnixListener;

use dsec_sdk::Client;
use tokio::task::LocalSet;

use self::daemon::Daemon;

/// Takes up what an earlier daemon of that `name` left, and then answers on `listener`, which does not block.
pub async fn serve(listener: UnixListener, client: Client, name: String) -> io::Result<()> {
    let run = async {
        let daemon = Daemon::recover(client, name).await.map_err(io::Error::other)?;
        let answer = move |request| api::answer(daemon.clone(), request);
        http::accept(tokio::net::UnixListener::from_std(listener)?, answer).await;
        Ok(())
    };
    LocalSet::new().run_until(run).await
}
