//! Gateways, their nodes, and clients that behave as the SDKs do.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{Create, Done, Exec, Exit, Fork, Inspect, SandboxInfo, Stop, Stopped};
use dsec_proto::mux::Mux;
use dsec_proto::{Body, Link, Result, SandboxId, socket};
use dsec_sched::quota::Quota;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

use super::network::{Host, Network, Pipe};
use crate::iam::Caller;
use crate::iam::records::TokenRecord;
use crate::stand_in::StandIn;
use crate::state::Gateway;
use crate::{Members, Options, Policy, server};

pub const NODE_TIMEOUT: Duration = Duration::from_secs(4);
pub const START_TIME: Duration = Duration::from_millis(100);
const GATEWAYS: usize = 2;

/// Runs `test` once for each seed, which picks the gateways' samples and whatever the test draws.
pub fn for_seeds(count: u64, test: impl AsyncFn()) {
    for seed in 0..count {
        // Shown only if the test fails, and then the last line has the seed.
        println!("seed {seed}");
        fastrand::seed(seed);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let test = async { timeout(Duration::from_secs(3600), test()).await.expect("the test hangs") };
        LocalSet::new().block_on(&runtime.unwrap(), test);
    }
}

/// Long enough for each gateway to have fresh reports.
pub async fn until_reported() {
    sleep(Duration::from_secs(2)).await;
}

pub struct Cluster {
    pub hosts: Rc<[Host]>,
    pub gateways: Vec<Rc<Gateway>>,
}

impl Cluster {
    /// Has a node for each capacity, whose id is its index.
    pub async fn start(capacities: &[u32]) -> Self {
        let host = |(id, capacity): (u32, &u32)| Host::new(StandIn::new(id, *capacity, START_TIME));
        let mut cluster = Self { hosts: (0..).zip(capacities).map(host).collect(), gateways: Vec::new() };
        for _ in 0..GATEWAYS {
            let options = Options {
                members: Members::Listed(cluster.hosts.iter().map(|host| host.endpoint.clone()).collect()),
                token: None,
                node_token: None,
                tls: None,
                policy: Policy::default(),
                node_timeout: NODE_TIMEOUT,
                max_buffered_bytes: usize::MAX,
            };
            cluster.gateways.push(crate::start(options, Network(cluster.hosts.clone())).await);
        }
        cluster
    }

    pub fn operator(&self, gateway: usize) -> Client {
        self.connect(gateway, Caller::Operator)
    }

    /// A client of one node, with no gateway.
    pub fn direct(&self, node: usize) -> Client {
        let (near, far) = Pipe::pair();
        spawn_local(self.hosts[node].node.clone().serve(far, None));
        Client::on(near)
    }

    pub fn member(&self, gateway: usize, project: &str) -> Client {
        self.connect(gateway, Caller::Member { project: project.into(), token: project.into() })
    }

    /// With a token that has the project's name, as if etcd had told each gateway.
    pub fn add_project(&self, name: &str, quota: Quota) {
        let token = TokenRecord {
            project: name.into(),
            incarnation: 1,
            blake3: String::new(),
            issuer: None,
            note: None,
            created_unix_s: 0,
        };
        for gateway in &self.gateways {
            let mut state = gateway.iam.state.borrow_mut();
            state.tree.0.insert(name.into(), quota);
            state.incarnations.insert(name.into(), token.incarnation);
            state.tokens.insert(name.into(), token.clone());
        }
    }

    pub fn loads(&self) -> Vec<usize> {
        self.hosts.iter().map(|host| host.node.sandboxes().len()).collect()
    }

    pub fn sandboxes(&self) -> BTreeSet<String> {
        self.hosts.iter().flat_map(|host| host.node.sandboxes()).map(|id| id.to_string()).collect()
    }

    pub fn host_of(&self, sandbox: &str) -> &Host {
        &self.hosts[sandbox.parse::<SandboxId>().unwrap().node() as usize]
    }

    /// Waits until a sandbox exists whose create has not been answered yet, and gives it.
    pub async fn half_made(&self) -> String {
        let before = self.sandboxes();
        loop {
            sleep(START_TIME / 4).await;
            if let Some(new) = self.sandboxes().difference(&before).next() {
                return new.clone();
            }
        }
    }

    fn connect(&self, gateway: usize, caller: Caller) -> Client {
        let (gateway, (near, far)) = (self.gateways[gateway].clone(), Pipe::pair());
        spawn_local(async move {
            server::answer_calls(&gateway, &Link::new(Mux::callee(None)), &far, caller).await
        });
        Client::on(near)
    }
}

/// A create as the SDKs send it, with an attempt of its own.
pub fn request() -> Create {
    let attempt = Some(format!("{:032x}", fastrand::u128(..)));
    Create { image: "debian".into(), timeout_s: Some(60.0), attempt, ..Create::default() }
}

pub fn keyed(key: &str) -> Create {
    Create { key: Some(key.into()), attempt: None, ..request() }
}

pub struct Client(pub Link);

impl Client {
    fn on(pipe: Pipe) -> Self {
        let link = Link::new(Mux::caller_with_window(None, None).unwrap());
        let carried = link.clone();
        spawn_local(async move { carried.close(socket::drive(&carried, &pipe, |_, _| ()).await) });
        Self(link)
    }

    /// Makes one try.
    pub async fn create(&self, request: Create) -> Result<String> {
        Ok(self.make(request.into(), 1).await?.remove(0))
    }

    /// Tries again after each loss.
    pub async fn create_with_repeats(&self, mut request: Create) -> Result<String> {
        loop {
            match self.create(request.clone()).await {
                Err(fault) if fault.is_loss() => request.is_repeat = true,
                outcome => return outcome,
            }
            sleep(Duration::from_millis(10)).await;
        }
    }

    pub async fn fork(&self, sandbox: &str, count: u32, attempt: &str) -> Result<Vec<String>> {
        let request = Fork {
            sandbox: sandbox.into(),
            count,
            timeout_s: Some(5.0),
            attempt: Some(attempt.into()),
            processes: false,
        };
        self.make(request.into(), count).await
    }

    pub async fn run(&self, sandbox: &str) -> Result<Exit> {
        self.0.ask(Exec { sandbox: sandbox.into(), ..Exec::default() }).await
    }

    pub async fn stop(&self, sandbox: &str) {
        self.0.ask::<Stopped>(Stop { sandbox: sandbox.into() }).await.unwrap();
    }

    /// Confirms the new sandboxes, and takes the answer to an `Inspect` as proof that the node has heard.
    async fn make(&self, request: Body, count: u32) -> Result<Vec<String>> {
        let (call, mut ids) = (self.0.call(request).await?, Vec::new());
        for _ in 0..count {
            ids.push(call.expect::<SandboxInfo>().await?.id);
        }
        call.finish(Ok(Done {}));
        self.0.ask::<SandboxInfo>(Inspect { sandbox: ids[0].clone() }).await?;
        Ok(ids)
    }
}
