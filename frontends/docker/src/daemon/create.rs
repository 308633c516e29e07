//! Making a container. It has its sandbox from then on, so that files can be copied into it before it starts.

use std::collections::BTreeMap;
use std::rc::Rc;

use dsec_proto::message::{Create, Pair};
use dsec_sdk::ErrorKind;
use serde_json::{Map, Value};

use super::container::Container;
use super::holders::NEAR_LABEL;
use super::mounts::Mounts;
use super::network::{self, Lease, Station};
use super::record::{self, Mount, Record};
use super::{Daemon, volumes};
use crate::failure::{Failure, Result};
use crate::spec::Fields;
use crate::spec::config::{Config, variables};
use crate::spec::endpoint::{self, Endpoint};
use crate::spec::host::Host;

/// So many of its labels, of those that are short enough, are its sandbox's too.
const MAX_COPIED_LABELS: usize = 56;
const MAX_LABEL_BYTES: usize = 1024;

impl Daemon {
    /// Gives the warnings too.
    pub async fn create(
        self: &Rc<Self>,
        name: Option<&str>,
        body: Map<String, Value>,
    ) -> Result<(Rc<Container>, Vec<String>)> {
        let id = record::new_id()?;
        let name = name.map_or_else(
            || format!("dsec_{}", record::short(&id)),
            |name| name.trim_start_matches('/').into(),
        );
        self.take_name(&name, &id)?;
        let mut anonymous = Vec::new();
        let made = self.make(id, name.clone(), Fields::new("", body), &mut anonymous).await;
        match &made {
            Ok((container, _)) => self.tell(container, "create", &[]),
            Err(_) => {
                self.names.borrow_mut().remove(&name);
                for volume in anonymous {
                    let _ = self.volumes.remove(&volume).await;
                }
            }
        }
        made
    }

    async fn make(
        &self,
        id: String,
        name: String,
        mut fields: Fields,
        anonymous: &mut Vec<String>,
    ) -> Result<(Rc<Container>, Vec<String>)> {
        let host_config: Map<_, _> = fields.take("HostConfig")?;
        let (mut host, config) =
            (Host::read(Fields::new("HostConfig.", host_config.clone()))?, Config::read(&mut fields)?);
        let leases =
            self.leases_for(&mut fields, if config.network_disabled { "none" } else { &host.network_mode })?;
        fields.finish()?;
        let image = self.images.find(&config.image).await?;
        let mut config = config.over(image.config());
        if config.argv().is_empty() {
            return Err(Failure::invalid("no command specified"));
        }
        if let Some(name) = config
            .env
            .iter()
            .find(|it| image.config().env.iter().any(|usual| usual.starts_with(&format!("{it}="))))
        {
            return Err(Failure::refused(
                format_args!("Env={name:.64}"),
                "a variable of the image can be emptied, but not unset",
            ));
        }
        if config.hostname.is_empty() {
            config.hostname = record::short(&id).into();
        }
        let mounts =
            self.mounts_for(&mut host, (&config, &image.info.name), switch_of(&leases), anonymous).await?;
        let Host { request, behaviour, mut warnings, .. } = host;
        let request =
            sandbox_for(Create { image: image.info.name.clone(), ..request }, &config, &leases, &mounts);
        let Mounts { shared: mounts, folders, .. } = mounts;

        let endpoints = network::endpoints(&leases);
        let (image_id, published, is_stopped, restart_count) = (image.id, Vec::new(), false, 0);
        let record = Record {
            id,
            name,
            image_id,
            config,
            host_config,
            behaviour,
            mounts,
            endpoints,
            published,
            is_stopped,
            restart_count,
        };
        let annotate = |sandbox: &str| vec![record::annotation(record::CONTAINER, sandbox, &record).into()];
        let mut info = match self.client.create_then(record::lasting(&self.name, request), annotate).await {
            Err(error) if error.kind() == ErrorKind::SandboxNotFound => {
                return Err(Failure::conflict(
                    "its volumes and networks are not all on one node, or one has gone",
                ));
            }
            made => made?,
        };
        warnings.append(&mut info.warnings);
        let station = Station::new(&self.client, &record.id, &info.id, record.host_names(), leases);
        let container = Container::new(&self.client, info, record, station);
        if let Err(failure) = self.furnish(&container, folders).await {
            return container.sandbox.stop().await.map_err(Failure::from).and(Err(failure));
        }
        self.containers.borrow_mut().insert(container.id.clone(), container.clone());
        Ok((container, warnings))
    }

    async fn furnish(&self, container: &Container, folders: Vec<String>) -> Result<()> {
        self.serve_binds(container).await?;
        for path in folders {
            volumes::make_folder(&self.client, container.sandbox.id(), &path).await?;
        }
        Ok(())
    }

    /// The network of `mode` comes first.
    fn leases_for(&self, fields: &mut Fields, mode: &str) -> Result<Vec<Rc<Lease>>> {
        let mut networking = fields.inner("NetworkingConfig")?;
        let mut given: BTreeMap<String, Option<Map<_, _>>> = networking.take("EndpointsConfig")?;
        // docker-py has them one level up.
        given.extend(
            networking
                .take(mode)
                .transpose()
                .map(|endpoint| Ok::<_, Failure>((mode.into(), Some(endpoint?))))
                .transpose()?,
        );
        networking.finish()?;
        let mut wanted = Vec::new();
        for (name, endpoint) in given {
            let endpoint = Endpoint::read(Fields::new("EndpointsConfig.", endpoint.unwrap_or_default()))?;
            wanted.push((self.networks.find(&name)?, endpoint));
        }
        let first = self.networks.find(mode)?;
        let own = wanted
            .iter()
            .position(|(network, _)| Rc::ptr_eq(network, &first))
            .map(|index| wanted.remove(index).1);
        if own.is_some() || wanted.is_empty() || mode != "bridge" {
            let own = own.unwrap_or_default();
            wanted.insert(
                0,
                (first, Endpoint { mac: own.mac.or(endpoint::mac(fields.text("MacAddress")?)?), ..own }),
            );
        }
        if wanted.len() > 1 && wanted.iter().any(|(network, _)| network.name() == "none") {
            return Err(Failure::invalid("a container that has the network none can have no other"));
        }
        dsec_proto::limits::within(
            "the number of networks",
            wanted.len(),
            0..=dsec_proto::limits::MAX_NETWORKS,
        )?;
        wanted.into_iter().map(|(network, endpoint)| network.lease(endpoint)).collect()
    }
}

fn switch_of(leases: &[Rc<Lease>]) -> Option<String> {
    leases.iter().find_map(|lease| lease.network.switch.clone())
}

fn sandbox_for(mut request: Create, config: &Config, leases: &[Rc<Lease>], mounts: &Mounts) -> Create {
    let system = request.system.get_or_insert_default();
    system.mounts = Some(mounts.points());
    system.hostname = Some(config.hostname.clone());
    let address = leases.iter().find_map(|lease| lease.endpoint.ipv4);
    system
        .extra_hosts
        .get_or_insert_default()
        .extend(address.map(|address| Pair::new(&config.hostname, address.to_string())));
    let near = switch_of(leases).or_else(|| mounts.shared.iter().find_map(Mount::holder).cloned());
    let near = near.map(|holder| Pair::new(NEAR_LABEL, holder));
    let fits = |(name, value): &(&String, &String)| {
        name.len() + value.len() <= MAX_LABEL_BYTES && *name != record::DAEMON_LABEL
    };
    let labels =
        config.labels.iter().filter(fits).take(MAX_COPIED_LABELS).map(|(name, value)| Pair::new(name, value));
    Create {
        env: variables(&config.env),
        user: Some(config.user.clone()).filter(|user| !user.is_empty()),
        workdir: Some(config.working_dir.clone()).filter(|path| !path.is_empty()),
        labels: near.into_iter().chain(labels).collect(),
        network_rules: network::rules_for(leases),
        ..request
    }
}
