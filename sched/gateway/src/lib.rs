//! The gateway of a cluster. It speaks a node's protocol, and holds nothing that a restart would lose.
//!
//! ```text
//! server ─▶ calls ─┬─ by the id ───────────────────────────────▶ nodes ◀── watcher, mover
//!    │             ├─ create ─▶ keys ─▶ quotas ─▶ placement ───▶   ▲
//!    │             ├─ broadcast ───────────────────────────────▶   │ who is a member
//!    └─ tokens ────┴─ iam ◀──────────────── mirror ◀────── etcd ───┘
//! ```
//!
//! The files here are the long-running tasks. They import `calls`, which imports `state`, which imports `nodes`,
//! `iam` and `etcd`.
//!
//! A gateway has one thread, whose tasks run in the order that they were woken. So a client's messages reach a node
//! in the order that they came, which the confirmation of a create relies on. More cores take more gateways.

mod calls;
mod dial;
pub mod etcd;
mod iam;
mod mirror;
mod mover;
mod nodes;
mod server;
mod shedding;
pub mod stand_in;
mod state;
#[cfg(test)]
mod tests;
mod watcher;

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use dsec_proto::Endpoint;
use tokio::task::{LocalSet, spawn_local};

use self::dial::{Dial, Sockets};
use self::state::{Gateway, locator};

pub use self::state::options::{Members, Options};
pub use dsec_sched::placement::Policy;

/// Answers on `listeners`, which do not block, until it is dropped. It calls `ready` once it has heard from etcd and
/// has tried each node.
pub async fn serve(
    listeners: Vec<(Endpoint, OwnedFd)>,
    options: Options,
    ready: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let work = async {
        let gateway = start(options, Sockets).await;
        for (endpoint, socket) in listeners {
            spawn_local(server::accept(gateway.clone(), server::Listener::new(&endpoint, socket)?));
        }
        ready()?;
        shedding::run(&gateway).await
    };
    LocalSet::new().run_until(work).await
}

/// Starts all but the tasks that face clients.
async fn start(options: Options, dial: impl Dial) -> Rc<Gateway> {
    let gateway = Rc::new(Gateway::new(options));
    match &gateway.options.members {
        Members::Listed(endpoints) => {
            endpoints.iter().for_each(|endpoint| watcher::start(&gateway, &dial, endpoint.clone(), None));
        }
        Members::InEtcd(_) => {
            spawn_local(mirror::run(gateway.clone(), dial));
            gateway.iam.until_revision(1).await;
        }
    }
    let _ = tokio::time::timeout(gateway.options.node_timeout, gateway.nodes.until_all_are_tried()).await;
    let shared = gateway.clone();
    spawn_local(async move { locator::run(&shared.locator, &shared.nodes).await });
    let shared = gateway.clone();
    spawn_local(async move { shared.screen.run(&shared.nodes).await });
    gateway
}
