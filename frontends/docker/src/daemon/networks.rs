//! A daemon's networks.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use dsec_proto::message::SandboxInfo;
use hyper::StatusCode;
use ipnet::IpNet;
use sha2::{Digest, Sha256};

use super::holders::Holders;
use super::network::{Network, NetworkRecord};
use super::record;
use crate::failure::{Failure, Result};
use crate::spec::network::{NetworkSpec, Pool, overlap};

/// Where subnets come from, and the length of their prefixes. They are those that Docker starts with.
const IPV4_SUBNETS: (&[&str], u8) = (&["172.18.0.0/15", "172.20.0.0/14", "172.24.0.0/13"], 24);
const IPV6_SUBNETS: (&[&str], u8) = (&["fd5e:c000::/48"], 64);

#[derive(Debug)]
pub struct Networks {
    holders: Rc<Holders>,
    by_name: RefCell<BTreeMap<String, Rc<Network>>>,
}

impl Networks {
    pub fn new(holders: Rc<Holders>) -> Self {
        let built_in = |name: &str| {
            let spec =
                NetworkSpec { name: name.into(), is_internal: name != "bridge", ..NetworkSpec::default() };
            (
                name.to_owned(),
                Network::new(NetworkRecord { id: hex::encode(Sha256::digest(name)), spec }, 0.0, None),
            )
        };
        let by_name = BTreeMap::from(["bridge", "none"].map(built_in)).into();
        Self { holders, by_name }
    }

    pub fn all(&self) -> Vec<Rc<Network>> {
        self.by_name.borrow().values().cloned().collect()
    }

    /// By its name, or the start of its id.
    pub fn find(&self, reference: &str) -> Result<Rc<Network>> {
        if reference == "host" || reference.starts_with("container:") {
            let why = "a container shares no network with its node or with another container";
            return Err(Failure::refused(format_args!("NetworkMode={reference:.100}"), why));
        }
        let all = self.by_name.borrow();
        let mut by_id =
            all.values().filter(|network| !reference.is_empty() && network.record.id.starts_with(reference));
        let found = all.get(if reference == "default" { "bridge" } else { reference });
        let found = found.or_else(|| by_id.next().filter(|_| by_id.next().is_none()));
        found.cloned().ok_or_else(|| Failure::not_found(format!("network {reference:.256} not found")))
    }

    pub async fn create(&self, mut spec: NetworkSpec) -> Result<Rc<Network>> {
        let _turn = self.holders.turn().await;
        if self.by_name.borrow().contains_key(&spec.name) || ["host", "default"].contains(&spec.name.as_str())
        {
            return Err(Failure::conflict(format!("network with name {:.256} already exists", spec.name)));
        }
        for (is_ipv4, source) in [(true, IPV4_SUBNETS), (false, IPV6_SUBNETS)] {
            if spec.pool(is_ipv4).is_none() && (is_ipv4 || spec.has_ipv6) {
                spec.pools.push(self.free_pool(source)?);
            }
        }
        let network = NetworkRecord { id: record::new_id()?, spec };
        let info =
            self.holders.make((record::NETWORK, &network), &network.spec.labels, None, Some(1)).await?;
        Ok(self.add(network, &info))
    }

    pub fn add(&self, record: NetworkRecord, switch: &SandboxInfo) -> Rc<Network> {
        self.holders.note(&switch.id, &record.spec.labels);
        let network = Network::new(record, switch.created_unix_s, Some(switch.id.clone()));
        self.by_name.borrow_mut().insert(network.name().into(), network.clone());
        network
    }

    pub async fn remove(&self, network: &Network) -> Result<()> {
        let forbidden = |why| {
            Err(Failure::new(
                StatusCode::FORBIDDEN,
                format!("error while removing network: {} {why}", network.name()),
            ))
        };
        let Some(switch) = &network.switch else { return forbidden("is a pre-defined network") };
        let _turn = self.holders.turn().await;
        if network.has_members() {
            return forbidden("has active endpoints");
        }
        self.holders.remove(switch, &network.record.spec.labels).await?;
        self.by_name.borrow_mut().retain(|_, other| other.record.id != network.record.id);
        Ok(())
    }

    fn free_pool(&self, (ranges, prefix): (&[&str], u8)) -> Result<Pool> {
        let all = self.all();
        let subnets = all.iter().flat_map(|network| &network.record.spec.pools).map(|pool| pool.subnet);
        let (usual, others): (Vec<_>, Vec<_>) = subnets.partition(|subnet| subnet.prefix_len() == prefix);
        let usual: std::collections::HashSet<_> = usual.into_iter().collect();
        let mut candidates =
            ranges.iter().filter_map(|range| range.parse::<IpNet>().ok()?.subnets(prefix).ok()).flatten();
        let free = candidates
            .find(|subnet| !usual.contains(subnet) && !others.iter().any(|other| overlap(*other, *subnet)));
        let subnet =
            free.ok_or_else(|| Failure::conflict("all predefined address pools have been fully subnetted"))?;
        Ok(Pool {
            subnet,
            gateway: subnet.hosts().find(|address| *address != subnet.network()),
            ..Pool::default()
        })
    }
}
