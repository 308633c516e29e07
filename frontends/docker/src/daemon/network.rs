//! One network, and how containers join and leave it.
//!
//! A network is a switch: an empty sandbox that has a bridge. A container is plugged into it while it runs. Then each is
//! told of the others, by their addresses and by their names.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::rc::Rc;

use dsec_proto::limits::MAX_NEIGHBOURS;
use dsec_proto::message::{Done, Inspect, Neighbour, NetworkRule, Pair, Plug, SandboxInfo, SetNames, Unplug};
use dsec_sdk::{Blame, Client, ErrorKind, Follow};
use futures_util::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::failure::{Failure, Result};
use crate::spec::endpoint::Endpoint;
use crate::spec::network::NetworkSpec;

#[derive(Debug)]
pub struct Network {
    pub record: NetworkRecord,
    pub created_unix_s: f64,
    /// The networks that are always there have none. Containers on `bridge` have a way out, and no way to each other.
    pub switch: Option<String>,
    /// By their containers' ids.
    members: RefCell<BTreeMap<String, Member>>,
    /// How many containers have each, whether they run or not.
    taken: RefCell<HashMap<IpAddr, usize>>,
    changing: Mutex<()>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NetworkRecord {
    pub id: String,
    pub spec: NetworkSpec,
}

#[derive(Clone, Debug)]
struct Member {
    station: Rc<Station>,
    endpoint: Endpoint,
}

/// A container's place on a network. It keeps its addresses from being given out.
#[derive(Debug)]
pub struct Lease {
    pub network: Rc<Network>,
    pub endpoint: Endpoint,
}

/// A container, as its networks know it.
#[derive(Debug)]
pub struct Station {
    client: Client,
    id: String,
    sandbox: String,
    names: RefCell<Vec<String>>,
    leases: RefCell<Vec<Rc<Lease>>>,
    /// So that an older list of names never follows a newer.
    naming: Mutex<()>,
}

impl Network {
    pub fn new(record: NetworkRecord, created_unix_s: f64, switch: Option<String>) -> Rc<Self> {
        let (members, taken, changing) = Default::default();
        Rc::new(Self { record, created_unix_s, switch, members, taken, changing })
    }

    pub fn name(&self) -> &str {
        &self.record.spec.name
    }

    /// Fills in the addresses that `endpoint` leaves open.
    pub fn lease(self: &Rc<Self>, mut endpoint: Endpoint) -> Result<Rc<Lease>> {
        let (spec, mut taken) = (&self.record.spec, self.taken.borrow_mut());
        if self.switch.is_none()
            && (endpoint.addresses().next().is_some()
                || endpoint.mac.is_some()
                || endpoint.links.iter().flatten().next().is_some())
        {
            return Err(Failure::refused(
                format_args!("an address or a link on '{}'", spec.name),
                "make a network for that",
            ));
        }
        if let Some(address) =
            endpoint.addresses().find(|it| spec.pools.iter().all(|pool| !pool.subnet.contains(it)))
        {
            return Err(Failure::invalid(format!(
                "no subnet of the network {} contains {address}",
                spec.name
            )));
        }
        for pool in &spec.pools {
            if endpoint.addresses().all(|own| !pool.subnet.contains(&own)) {
                match pool.candidates().find(|address| !taken.contains_key(address)) {
                    Some(IpAddr::V4(address)) => endpoint.ipv4 = Some(address),
                    Some(IpAddr::V6(address)) => endpoint.ipv6 = Some(address),
                    None => {
                        return Err(Failure::conflict(format!(
                            "the network {} has no free address",
                            spec.name
                        )));
                    }
                }
            }
        }
        endpoint.mac = endpoint
            .mac
            .or(endpoint.ipv4.map(|address| address.octets()).map(|[a, b, c, d]| [2, 0x42, a, b, c, d]));
        endpoint.addresses().for_each(|address| *taken.entry(address).or_default() += 1);
        Ok(Rc::new(Lease { network: self.clone(), endpoint }))
    }

    pub fn has_members(&self) -> bool {
        !self.members.borrow().is_empty()
    }

    fn members(&self) -> Vec<Member> {
        self.members.borrow().values().cloned().collect()
    }
}

impl Lease {
    /// Such as `172.18.0.2/24`.
    pub fn with_prefix(&self, address: IpAddr) -> String {
        let pool = self.network.record.spec.pool(address.is_ipv4());
        format!("{address}/{}", pool.map_or(0, |pool| pool.subnet.prefix_len()))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut taken = self.network.taken.borrow_mut();
        for address in self.endpoint.addresses() {
            if let Some(count @ 2..) = taken.remove(&address) {
                taken.insert(address, count - 1);
            }
        }
    }
}

/// As a container's record has them.
pub fn endpoints(leases: &[Rc<Lease>]) -> BTreeMap<String, Endpoint> {
    leases.iter().map(|lease| (lease.network.name().into(), lease.endpoint.clone())).collect()
}

/// Outbound access, unless none of the networks is a way out.
pub fn rules_for(leases: &[Rc<Lease>]) -> Vec<NetworkRule> {
    let has_way_out = leases.iter().any(|lease| !lease.network.record.spec.is_internal);
    has_way_out.then(|| NetworkRule { target: "*".into(), allow: true }).into_iter().collect()
}

impl Station {
    pub fn new(
        client: &Client,
        id: &str,
        sandbox: &str,
        names: Vec<String>,
        leases: Vec<Rc<Lease>>,
    ) -> Rc<Self> {
        let (client, id, sandbox, naming) = (client.clone(), id.into(), sandbox.into(), Mutex::default());
        Rc::new(Self { client, id, sandbox, names: names.into(), leases: leases.into(), naming })
    }

    pub fn leases(&self) -> Vec<Rc<Lease>> {
        self.leases.borrow().clone()
    }

    pub fn set_leases(&self, leases: Vec<Rc<Lease>>) {
        self.leases.replace(leases);
    }

    pub async fn join_all(self: &Rc<Self>) -> Result<()> {
        for lease in self.leases() {
            self.join(&lease).await?;
        }
        Ok(())
    }

    /// What fails here concerns only sandboxes that are gone.
    pub async fn leave_all(&self) {
        for lease in self.leases() {
            let _ = self.leave(&lease).await;
        }
    }

    pub async fn join(self: &Rc<Self>, lease: &Lease) -> Result<()> {
        let Lease { network, endpoint } = lease;
        let Some(switch) = &network.switch else { return Ok(()) };
        let _changing = network.changing.lock().await;
        let others: Vec<_> = network.members().into_iter().filter(|it| it.station.id != self.id).collect();
        if others.len() >= MAX_NEIGHBOURS {
            return Err(Failure::conflict(format!(
                "over {MAX_NEIGHBOURS} containers would run on the network {}",
                network.name()
            )));
        }
        if others
            .iter()
            .any(|other| other.endpoint.addresses().any(|it| endpoint.addresses().any(|own| own == it)))
        {
            return Err(Failure::conflict(format!(
                "Address already in use on the network {}",
                network.name()
            )));
        }
        let joined = others.iter().map(|other| neighbour(&other.endpoint)).collect();
        self.client.ask::<Done>(Plug { joined, ..self.plug(switch, lease) }).await?;
        network
            .members
            .borrow_mut()
            .insert(self.id.clone(), Member { station: self.clone(), endpoint: endpoint.clone() });
        announce(network, &others, Plug { joined: vec![neighbour(endpoint)], ..Plug::default() }).await?;
        self.refresh_names().await
    }

    pub async fn leave(&self, Lease { network, endpoint }: &Lease) -> Result<()> {
        let Some(switch) = &network.switch else { return Ok(()) };
        let _changing = network.changing.lock().await;
        if network.members.borrow_mut().remove(&self.id).is_none() {
            return Ok(());
        }
        announce(network, &network.members(), Plug { left: vec![neighbour(endpoint)], ..Plug::default() })
            .await?;
        self.client.ask::<Done>(Unplug { sandbox: self.sandbox.clone(), switch: switch.clone() }).await?;
        self.refresh_names().await
    }

    pub async fn rename(&self, names: Vec<String>) -> Result<()> {
        self.names.replace(names);
        join_all(self.peers().iter().map(|peer| peer.refresh_names())).await.into_iter().collect()
    }

    /// Fails if the platform has lost a container that this one can reach, or their switch. A result may then be its doing.
    pub async fn check_peers(&self) -> Result<()> {
        let look = Follow { so_far: true, without_output: true, is_passive: true, offset: None };
        let check = async |peer: Rc<Self>| {
            self.client.sandbox(&peer.sandbox).job(0).follow(look).await?.end().await.map(drop)
        };
        let inspect = async |sandbox| self.client.ask::<SandboxInfo>(Inspect { sandbox }).await.map(drop);
        let switches =
            self.leases().iter().filter_map(|lease| lease.network.switch.clone()).collect::<Vec<_>>();
        let peers = self.peers().into_iter().filter(|peer| peer.id != self.id);
        let (peers, switches) =
            tokio::join!(join_all(peers.map(check)), join_all(switches.into_iter().map(inspect)));
        match peers
            .into_iter()
            .chain(switches)
            .filter_map(|it| it.err())
            .find(|error| error.blame() == Blame::Platform)
        {
            Some(error) => Err(Failure::internal(format!(
                "the platform has failed a part of the container's network: {error}"
            ))),
            None => Ok(()),
        }
    }

    fn plug(&self, switch: &str, lease: &Lease) -> Plug {
        let addresses = lease.endpoint.addresses().map(|address| lease.with_prefix(address)).collect();
        let mac = lease.endpoint.mac.unwrap_or_default().into();
        Plug { sandbox: self.sandbox.clone(), switch: switch.into(), addresses, mac, ..Plug::default() }
    }

    /// With itself.
    fn peers(&self) -> Vec<Rc<Self>> {
        let members = self.leases().into_iter().flat_map(|lease| lease.network.members());
        members
            .map(|member| (member.station.id.clone(), member.station))
            .collect::<BTreeMap<_, _>>()
            .into_values()
            .collect()
    }

    async fn refresh_names(&self) -> Result<()> {
        let _naming = self.naming.lock().await;
        let (mut seen, mut names) = (BTreeSet::new(), Vec::new());
        for lease in
            self.leases().iter().filter(|lease| lease.network.members.borrow().contains_key(&self.id))
        {
            for Member { station, endpoint } in lease.network.members() {
                let own: Vec<_> =
                    station.names.borrow().iter().chain(endpoint.aliases.iter().flatten()).cloned().collect();
                let links = lease.endpoint.links.iter().flatten().filter_map(|link| link.split_once(':'));
                let linked = links
                    .filter(|(name, _)| own.iter().any(|own| own == name))
                    .map(|(_, alias)| alias.to_owned());
                let qualified = own.iter().map(|name| format!("{name}.{}", lease.network.name()));
                let all = own.iter().cloned().chain(linked).chain(qualified);
                let address = endpoint.ipv4.map(|address| address.to_string()).unwrap_or_default();
                names.extend(
                    all.filter(|name| seen.insert((station.id.clone(), name.clone())))
                        .map(|name| Pair::new(name, &address)),
                );
            }
        }
        unless_gone(self.client.ask(SetNames { sandbox: self.sandbox.clone(), names }).await)
    }
}

/// Tells `members` who has joined or left.
async fn announce(network: &Rc<Network>, members: &[Member], change: Plug) -> Result<()> {
    let tell = async |Member { station, .. }: &Member| {
        let leases = station.leases();
        let lease = leases.iter().find(|lease| Rc::ptr_eq(&lease.network, network));
        let Some((switch, lease)) = network.switch.as_ref().zip(lease) else { return Ok(()) };
        let plug =
            Plug { joined: change.joined.clone(), left: change.left.clone(), ..station.plug(switch, lease) };
        unless_gone(station.client.ask(plug).await)?;
        station.refresh_names().await
    };
    try_join_all(members.iter().map(tell)).await.map(drop)
}

fn neighbour(endpoint: &Endpoint) -> Neighbour {
    let addresses = endpoint.addresses().map(|address| address.to_string()).collect();
    Neighbour { addresses, mac: endpoint.mac.unwrap_or_default().into() }
}

fn unless_gone(outcome: dsec_sdk::Result<Done>) -> Result<()> {
    match outcome {
        Err(error) if !matches!(error.kind(), ErrorKind::SandboxNotFound | ErrorKind::SandboxLost) => {
            Err(error.into())
        }
        _ => Ok(()),
    }
}
