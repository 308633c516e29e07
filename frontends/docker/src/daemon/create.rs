//! Making a container. It has its sandbox from then on, so that files can be copied into it before it starts.

use std::collections::BTreeMap;
use std::io::Seek;
use std::path::Path;
use std::rc::Rc;

use dsec_proto::message::{self, Create, Done, Download, MakeFolder, MountPoint, Pair, Upload};
use dsec_sdk::wire::{receive, send};
use hyper::StatusCode;
use serde_json::{Map, Value};
use tokio::sync::oneshot;

use super::Daemon;
use super::container::Container;
use super::network::{self, Lease, Station};
use super::networks::NEAR_LABEL;
use super::record::{self, Mount, Record};
use crate::failure::{Failure, Result};
use crate::share::{self, Share};
use crate::spec::Fields;
use crate::spec::config::{Config, variables};
use crate::spec::endpoint::{self, Endpoint};
use crate::spec::host::Host;
use crate::spec::mounts::{Shared, Source, Wanted};

/// So many of its labels, of those that are short enough, are its sandbox's too.
const MAX_COPIED_LABELS: usize = 56;
const MAX_LABEL_BYTES: usize = 1024;

const ROOT: &str = "0:0";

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
        let (mounts, in_memory, folders) = self.mounts_for(&mut host, &config, anonymous)?;
        let Host { request, behaviour, mut warnings, .. } = host;
        let request = sandbox_for(
            Create { image: image.info.name.clone(), ..request },
            &config,
            &leases,
            &mounts,
            in_memory,
        );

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
        let mut info = self.client.create_then(record::lasting(&self.name, request), annotate).await?;
        warnings.append(&mut info.warnings);
        let station = Station::new(&self.client, &record.id, &info.id, record.host_names(), leases);
        let container = Container::new(&self.client, info, record, station);
        if let Err(failure) = self.furnish(&container, folders).await {
            return container.sandbox.stop().await.map_err(Failure::from).and(Err(failure));
        }
        self.containers.borrow_mut().insert(container.id.clone(), container.clone());
        Ok((container, warnings))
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

    /// Gives the shared mounts with the outer ones first, those in memory, and the folders that stand for volumes.
    fn mounts_for(
        &self,
        host: &mut Host,
        config: &Config,
        anonymous: &mut Vec<String>,
    ) -> Result<(Vec<Mount>, Vec<MountPoint>, Vec<String>)> {
        let mut wanted = std::mem::take(&mut host.mounts);
        let declared =
            config.volumes.keys().map(|path| Shared::volume(None, path)).collect::<Result<Vec<_>>>()?;
        for other in self.inherited(&host.volumes_from)?.into_iter().chain(declared) {
            wanted.extend(
                wanted.iter().all(|own| own.target() != other.target).then_some(Wanted::Shared(other)),
            );
        }
        wanted.sort_by_key(|mount| Path::new(mount.target()).components().count());
        let is_read_only = host.request.system.as_ref().is_some_and(|system| system.read_only);
        let (mut mounts, mut in_memory, mut folders) =
            (Vec::<Mount>::new(), Vec::<MountPoint>::new(), Vec::new());
        for mount in wanted {
            let mut outer =
                mounts.iter().map(|it| &it.shared.target).chain(in_memory.iter().map(|it| &it.target));
            let is_covered = is_read_only || outer.any(|outer| Path::new(mount.target()).starts_with(outer));
            match mount {
                Wanted::Memory(point) => in_memory.push(point),
                // Only this container has it, so a folder of its own does as well, and is far faster.
                Wanted::Shared(Shared {
                    source: Source::Volume { name: None, copies: true, .. },
                    read_only: false,
                    target,
                    ..
                }) if !is_covered => {
                    folders.push(target);
                }
                Wanted::Shared(shared) => mounts.push(self.locate(shared, anonymous)?),
            }
        }
        Ok((mounts, in_memory, folders))
    }

    /// Each of `sources` is `CONTAINER[:ro]`.
    fn inherited(&self, sources: &[String]) -> Result<Vec<Shared>> {
        let mut all = Vec::new();
        for (name, mode) in sources.iter().map(|source| source.split_once(':').unwrap_or((source, "rw"))) {
            let container = self.container(name)?;
            let record = container.record();
            let is_shared = |path: &String| {
                record.mounts.iter().any(|mount| Path::new(path) == Path::new(&mount.shared.target))
            };
            if let Some(path) = record.config.volumes.keys().find(|path| !is_shared(path)) {
                return Err(Failure::refused(
                    format_args!("VolumesFrom={name}"),
                    format_args!("give its volume {path} a name"),
                ));
            }
            let inherit = |Mount { shared, .. }: &Mount| Shared {
                read_only: shared.read_only || mode == "ro",
                ..shared.clone()
            };
            all.extend(record.mounts.iter().map(inherit));
        }
        Ok(all)
    }

    fn locate(&self, mut shared: Shared, anonymous: &mut Vec<String>) -> Result<Mount> {
        let unusable = |path: &Path, error| {
            Failure::invalid(format!("invalid mount config: {}: {error}", path.display()))
        };
        let path = match &mut shared.source {
            Source::Bind { path, is_made_if_missing } => {
                if *is_made_if_missing && !path.exists() {
                    std::fs::create_dir_all(&path).map_err(|error| unusable(path, error))?;
                }
                path.canonicalize().map_err(|error| unusable(path, error))?
            }
            Source::Volume { name, subpath, labels, .. } => {
                let volume = self.volumes.ensure(name.clone(), std::mem::take(labels))?;
                anonymous.extend(name.replace(volume.name.clone()).is_none().then(|| volume.name.clone()));
                // A container may have put a link there, which is not to be followed.
                self.volumes.data(&volume.name).canonicalize()?.join(subpath).components().collect()
            }
        };
        let found = path.symlink_metadata().map_err(|error| unusable(&path, error))?;
        if !(found.is_file() || found.is_dir()) || path.to_str().is_none() {
            return Err(Failure::refused(
                format_args!("the bind of {}", path.display()),
                "only folders and regular files are shared",
            ));
        }
        Ok(Mount { shared, path, is_file: found.is_file() })
    }

    async fn furnish(&self, container: &Container, folders: Vec<String>) -> Result<()> {
        let (sandbox, mounts, user) =
            (container.sandbox.id(), container.record().mounts.clone(), Some(ROOT.to_owned()));
        // An empty volume starts with what the image has in its place, which a mount would hide.
        let mut seeds = Vec::new();
        for Mount { shared, path, .. } in mounts.iter().filter(|it| !it.shared.read_only) {
            if matches!(shared.source, Source::Volume { copies: true, .. })
                && path.read_dir().is_ok_and(|mut it| it.next().is_none())
            {
                let (mut spool, top) = (tempfile::tempfile()?, path);
                let path = format!("{}/.", shared.target);
                seeds.push((shared.target.clone(), top, spool.try_clone()?));
                let request = Download {
                    sandbox: sandbox.into(),
                    path,
                    user: user.clone(),
                    keep_all: true,
                    name: Some("data".into()),
                };
                let keep = move |mut tar| std::io::copy(&mut tar, &mut spool).and_then(|_| spool.rewind());
                match receive(&self.client.call(request).await?, "a temporary file", keep)
                    .await
                    .map_err(Failure::from)
                {
                    Err(failure) if failure.status == StatusCode::NOT_FOUND => drop(seeds.pop()),
                    outcome => outcome?,
                }
            }
        }
        for mount in &mounts {
            self.share(container, mount).await?;
        }
        for (path, top, mut spool) in seeds {
            // An upload leaves the folder itself as it is.
            if let Some(first) =
                tar::Archive::new(&spool).entries()?.next().transpose()?.as_ref().map(tar::Entry::header)
            {
                let id = |id: u64| id.try_into().unwrap_or_default();
                share::give_folder(top, id(first.uid()?), id(first.gid()?), first.mode()?)?;
            }
            spool.rewind()?;
            let request = Upload {
                sandbox: sandbox.into(),
                path,
                user: user.clone(),
                keep_owners: true,
                ..Upload::default()
            };
            send::<Done>(&self.client.call(request).await?, "a temporary file", move |out| {
                std::io::copy(&mut spool, out).map(drop)
            })
            .await?;
        }
        for path in folders {
            match self
                .client
                .ask::<Done>(MakeFolder { sandbox: sandbox.into(), path, user: user.clone(), owner: None })
                .await
            {
                Err(error) if error.errno() != Some(libc::EEXIST) => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns once it is mounted.
    pub(super) async fn share(
        &self,
        container: &Container,
        Mount { shared, path, .. }: &Mount,
    ) -> Result<()> {
        let (sandbox, target) = (container.sandbox.id().into(), shared.target.clone());
        let (share, (mounted, outcome)) = (
            Share { sandbox, target, source: path.clone(), is_read_only: shared.read_only },
            oneshot::channel(),
        );
        container.shares.borrow_mut().spawn_local(share.serve(self.client.clone(), mounted));
        Ok(outcome.await.map_err(Failure::internal)??)
    }
}

fn sandbox_for(
    mut request: Create,
    config: &Config,
    leases: &[Rc<Lease>],
    mounts: &[Mount],
    in_memory: Vec<MountPoint>,
) -> Create {
    let point = |Mount { shared, is_file, .. }: &Mount| MountPoint {
        target: shared.target.clone(),
        read_only: shared.read_only,
        share: if *is_file { message::Share::File } else { message::Share::Folder },
        ..MountPoint::default()
    };
    let system = request.system.get_or_insert_default();
    system.mounts = Some(mounts.iter().map(point).chain(in_memory).collect());
    system.hostname = Some(config.hostname.clone());
    let address = leases.iter().find_map(|lease| lease.endpoint.ipv4);
    system
        .extra_hosts
        .get_or_insert_default()
        .extend(address.map(|address| Pair::new(&config.hostname, address.to_string())));
    let near = leases
        .iter()
        .find_map(|lease| lease.network.switch.clone())
        .map(|switch| Pair::new(NEAR_LABEL, switch));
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
