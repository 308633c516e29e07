//! The front of a cluster. It speaks a node's protocol, and holds nothing that a restart would lose.
//!
//! ```text
//! clients ─▶ route ─┬─ by the id ───────────────────────────────▶ nodes ◀── watcher
//!    │              ├─ create ─▶ keys ─▶ quotas ─▶ placement ───▶   ▲
//!    │              ├─ spread ──────────────────────────────────▶   │ who is a member
//!    └─ tokens ─────┴─ iam ◀──────────────── mirror ◀────── etcd ───┘
//! ```
//!
//! A gateway has one thread, whose tasks run in the order that they were woken. So a client's messages reach a node
//! in the order that they came, which the confirmation of a create relies on. More cores take more gateways.

mod clients;
mod create;
pub mod etcd;
mod iam;
mod keys;
mod metrics;
mod nodes;
mod quotas;
mod route;
mod spread;
mod survey;

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::Endpoint;
use dsec_proto::tls::Identity;
use tokio::task::{LocalSet, spawn_local};

use self::clients::Clients;
use self::etcd::Etcd;
use self::iam::Iam;
use self::metrics::Counters;
use self::nodes::Nodes;
use self::quotas::Quotas;
use self::survey::Survey;

pub use dsec_sched::placement::Policy;

#[derive(Debug)]
pub struct Options {
    pub members: Members,
    /// The operator's.
    pub token: Option<String>,
    pub node_token: Option<String>,
    pub tls: Option<Identity>,
    pub policy: Policy,
    /// How long a node's host may be silent, and how long a call waits for a node that has just gone.
    pub node_timeout: Duration,
    /// For all clients together.
    pub max_buffered_bytes: usize,
}

#[derive(Debug)]
pub enum Members {
    Listed(Vec<Endpoint>),
    InEtcd(Box<Etcd>),
}

/// What all tasks share.
#[derive(Debug)]
struct Gateway {
    options: Options,
    clients: Clients,
    nodes: Nodes,
    survey: Survey,
    iam: Iam,
    quotas: Quotas,
    counters: Counters,
}

/// Answers on `listeners`, which do not block, until it is dropped. It calls `ready` once it has heard from etcd and
/// has tried each node.
pub async fn serve(
    listeners: Vec<(Endpoint, OwnedFd)>,
    options: Options,
    ready: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let gateway = Rc::new(Gateway {
        nodes: Nodes::new(options.policy),
        options,
        clients: Clients::default(),
        survey: Survey::default(),
        iam: Iam::default(),
        quotas: Quotas::default(),
        counters: Counters::default(),
    });
    let work = async {
        match &gateway.options.members {
            Members::Listed(endpoints) => {
                endpoints.iter().for_each(|endpoint| nodes::add(&gateway, endpoint.clone(), None))
            }
            Members::InEtcd(_) => {
                spawn_local(etcd::mirror::run(gateway.clone()));
                gateway.iam.until_revision(1).await;
            }
        }
        let _ = tokio::time::timeout(gateway.options.node_timeout, gateway.nodes.until_all_are_tried()).await;
        spawn_local(survey::run(gateway.clone()));
        for (endpoint, socket) in listeners {
            spawn_local(clients::accept(gateway.clone(), clients::Listener::new(&endpoint, socket)?));
        }
        ready()?;
        clients::bound_memory(&gateway).await
    };
    LocalSet::new().run_until(work).await
}
