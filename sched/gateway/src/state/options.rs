//! How a gateway is set up.

use std::time::Duration;

use dsec_proto::Endpoint;
use dsec_proto::tls::Identity;
use dsec_sched::placement::Policy;

use crate::etcd::Etcd;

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
