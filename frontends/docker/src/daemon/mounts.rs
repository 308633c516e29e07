//! Where the files of a container's mounts are.

use std::path::Path;

use dsec_proto::message::{self, Done, FileInfo, MountPoint, RemoveFile, StatFile};
use tokio::sync::oneshot;

use super::Daemon;
use super::container::Container;
use super::record::{Mount, Place, ROOT};
use super::volumes;
use crate::failure::{Failure, Result};
use crate::share::Share;
use crate::spec::config::Config;
use crate::spec::host::Host;
use crate::spec::mounts::{Shared, Source, Wanted};

const SHM: &str = "/dev/shm";

#[derive(Debug)]
pub struct Mounts {
    /// The outer ones come first.
    pub shared: Vec<Mount>,
    pub in_memory: Vec<MountPoint>,
    /// Of the container's own, which stand for volumes.
    pub folders: Vec<String>,
}

impl Mounts {
    pub fn points(&self) -> Vec<MountPoint> {
        let point = |Mount { shared, place }: &Mount| {
            let point = MountPoint {
                target: shared.target.clone(),
                read_only: shared.read_only,
                ..MountPoint::default()
            };
            match place {
                Place::Local { is_file: true, .. } => MountPoint { share: message::Share::File, ..point },
                Place::Local { .. } => MountPoint { share: message::Share::Folder, ..point },
                Place::Held { holder, path } => MountPoint {
                    holder: Some(holder.clone()),
                    source: Some(path.display().to_string()),
                    ..point
                },
            }
        };
        self.shared.iter().map(point).chain(self.in_memory.clone()).collect()
    }
}

impl Daemon {
    /// A new volume goes to the node of `near`, and its name into `anonymous` if it had none.
    pub(super) async fn mounts_for(
        &self,
        host: &mut Host,
        (config, image): (&Config, &str),
        mut near: Option<String>,
        anonymous: &mut Vec<String>,
    ) -> Result<Mounts> {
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
                // Only this container has it, so a folder of its own does as well, and needs no holder.
                Wanted::Shared(Shared {
                    source: Source::Volume { name: None, copies: true, .. },
                    read_only: false,
                    target,
                    ..
                }) if !is_covered => {
                    folders.push(target);
                }
                Wanted::Shared(shared) => {
                    let mount = self.locate(shared, image, near.clone(), anonymous).await?;
                    near = near.or(mount.holder().cloned());
                    mounts.push(mount);
                }
            }
        }
        Ok(Mounts { shared: mounts, in_memory, folders })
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

    async fn locate(
        &self,
        mut shared: Shared,
        image: &str,
        near: Option<String>,
        anonymous: &mut Vec<String>,
    ) -> Result<Mount> {
        let place = match &mut shared.source {
            Source::Bind { path, is_made_if_missing } => locate_bind(path, *is_made_if_missing)?,
            Source::Volume { name, subpath, labels, copies } => {
                let volume = self.volumes.ensure(name.clone(), std::mem::take(labels), near).await?;
                let own = &volume.record.name;
                anonymous.extend(name.replace(own.clone()).is_none().then(|| own.clone()));
                let copies = *copies && subpath.as_os_str().is_empty();
                volume.prepare(&self.client, copies.then_some((image, &shared.target))).await?;
                let path = Path::new(volumes::FOLDER).join(subpath).components().collect();
                Place::Held { holder: volume.holder.clone(), path }
            }
        };
        Ok(Mount { shared, place })
    }

    /// Under Docker they are new at each start, so no lock of an earlier run is there.
    pub(super) async fn empty_memory_mounts(&self, container: &Container) -> Result<()> {
        let points = container.info.system.iter().flat_map(|system| system.mounts.iter().flatten());
        let targets: Vec<_> = points.clone().map(|point| Path::new(&point.target)).collect();
        let in_memory = points.filter(|point| point.source.is_none() && point.share == message::Share::None);
        let shm = Some(SHM).filter(|shm| !targets.contains(&Path::new(shm)));
        let (sandbox, user) = (container.sandbox.id(), || Some(ROOT.to_owned()));
        for folder in in_memory.map(|point| point.target.as_str()).chain(shm) {
            let list = StatFile { sandbox: sandbox.into(), path: folder.into(), user: user(), depth: 1 };
            for FileInfo { path, .. } in self.client.stat(list).await? {
                if !targets.iter().any(|target| target.starts_with(&path)) {
                    self.client
                        .ask::<Done>(RemoveFile { sandbox: sandbox.into(), path, user: user() })
                        .await?;
                }
            }
        }
        Ok(())
    }

    /// Returns once all its binds are mounted.
    pub(super) async fn serve_binds(&self, container: &Container) -> Result<()> {
        let mounts = container.record().mounts.clone();
        for Mount { shared: Shared { target, read_only, .. }, place } in mounts {
            let Place::Local { path: source, .. } = place else { continue };
            let share =
                Share { sandbox: container.sandbox.id().into(), target, source, is_read_only: read_only };
            let (mounted, outcome) = oneshot::channel();
            container.shares.borrow_mut().spawn_local(share.serve(self.client.clone(), mounted));
            outcome.await.map_err(Failure::internal)??;
        }
        Ok(())
    }
}

fn locate_bind(path: &Path, is_made_if_missing: bool) -> Result<Place> {
    let unusable = |error| Failure::invalid(format!("invalid mount config: {}: {error}", path.display()));
    if is_made_if_missing && !path.exists() {
        std::fs::create_dir_all(path).map_err(unusable)?;
    }
    let real = path.canonicalize().map_err(unusable)?;
    let found = real.symlink_metadata().map_err(unusable)?;
    if !(found.is_file() || found.is_dir()) || real.to_str().is_none() {
        let why = "only folders and regular files are shared";
        return Err(Failure::refused(format_args!("the bind of {}", path.display()), why));
    }
    Ok(Place::Local { path: real, is_file: found.is_file() })
}
