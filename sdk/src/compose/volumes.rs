//! Decides which of the group's volumes each mount shows, and what they start with.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use dsec_proto::message::{Group, ImageInfo, MountPoint};

use super::mounts::{self, Content, Mount};
use super::project::container_names;
use super::service::{Reason, Service};
use crate::build::volumes::{self, Seed, Volume};

/// Fills in each container's image and mounts. `images` has one for each of `services`.
pub fn assign(layout: &mut Group, services: &[Service], images: &[ImageInfo]) -> Vec<Volume> {
    let contents = services.iter().flat_map(|service| &service.mounts).map(|mount| &mount.content);
    let binds = contents
        .filter_map(|content| if let Content::Bind(path) = content { Some(path.as_path()) } else { None });
    let mut all = Volumes { binds: binds.collect(), volumes: Vec::new(), numbers: HashMap::new() };
    let (mut containers, mut mounted) = (layout.services.iter_mut(), HashMap::<&str, Vec<MountPoint>>::new());
    for (service, image) in services.iter().zip(images) {
        let mut inherited = Vec::new();
        for need in &service.needs {
            let Reason::Volumes { read_only } = need.reason else { continue };
            let points =
                mounted.get(need.service).into_iter().flatten().filter(|point| point.source.is_some());
            inherited.extend(
                points.map(|point| MountPoint { read_only: read_only || point.read_only, ..point.clone() }),
            );
        }
        let mut own = declared_by_image(service, image, services, &inherited);
        service.mounts.iter().for_each(|mount| mounts::add(&mut own, mount.clone()));
        inherited.retain(|point| own.iter().all(|mount| mount.point.target != point.target));

        for (_, container) in container_names(service).zip(&mut containers) {
            let place =
                |mount: &Mount| MountPoint { source: all.source(mount, image), ..mount.point.clone() };
            let points: Vec<_> = inherited.iter().cloned().chain(own.iter().map(place)).collect();
            mounted.entry(&service.name).or_insert_with(|| points.clone());
            let options = container.options.get_or_insert_default();
            options.image.clone_from(&image.name);
            options.system.get_or_insert_default().mounts = Some(points).filter(|points| !points.is_empty());
        }
    }
    all.volumes
}

/// An image's `VOLUME` is a folder like any other, unless something would make it read-only, hide it or share it.
fn declared_by_image(
    service: &Service,
    image: &ImageInfo,
    all: &[Service],
    inherited: &[MountPoint],
) -> Vec<Mount> {
    let mut needs = all.iter().flat_map(|other| &other.needs);
    let is_shared =
        needs.any(|need| need.service == service.name && matches!(need.reason, Reason::Volumes { .. }));
    let is_read_only = service.options.system.as_ref().is_some_and(|system| system.read_only);
    let targets =
        || service.mounts.iter().map(|mount| &mount.point).chain(inherited).map(|it| Path::new(&it.target));
    let matters = |mount: &Mount| {
        let own = Path::new(&mount.point.target);
        targets().all(|other| other != own)
            && (is_shared || is_read_only || targets().any(|other| own.starts_with(other)))
    };
    let paths = image.config.iter().flat_map(|config| config.volumes.iter().flatten());
    paths.map(|path| Mount::anonymous(path)).filter(matters).collect()
}

struct Volumes<'a> {
    binds: Vec<&'a Path>,
    volumes: Vec<Volume>,
    /// Of those that can be shared. A bind's path is absolute, and so is no volume's name.
    numbers: HashMap<PathBuf, usize>,
}

impl Volumes<'_> {
    /// Its path in the group's image.
    fn source(&mut self, mount: &Mount, image: &ImageInfo) -> Option<String> {
        let (number, below) = match &mount.content {
            Content::Memory => return None,
            Content::File { bytes, mode, owner } => {
                (self.add(None, Volume::File { bytes: bytes.clone(), mode: *mode, owner: *owner }), None)
            }
            // A bind inside another is a part of that one's copy, so that a write shows in both.
            Content::Bind(path) => {
                let outer =
                    self.binds.iter().copied().filter(|other| path.starts_with(other)).min().unwrap_or(path);
                let number =
                    self.add(Some(outer), Volume::Copy { top: outer.into(), mounted: BTreeSet::new() });
                if let Volume::Copy { mounted, .. } = &mut self.volumes[number] {
                    mounted.insert(path.clone());
                }
                (number, path.strip_prefix(outer).ok())
            }
            Content::Volume { name, subpath, copies } => {
                let number = self.add(name.as_ref().map(Path::new), Volume::Folder(Vec::new()));
                if let (Volume::Folder(seeds), true, None) = (&mut self.volumes[number], copies, subpath) {
                    seeds.push(Seed {
                        image: image.name.clone(),
                        layers: image.layers.clone(),
                        path: mount.point.target.clone(),
                    });
                }
                (number, subpath.as_deref())
            }
        };
        let path: PathBuf = volumes::path_of(number).iter().chain(below.into_iter().flatten()).collect();
        Some(path.to_string_lossy().into())
    }

    fn add(&mut self, name: Option<&Path>, volume: Volume) -> usize {
        let next = self.volumes.len();
        let number = name.map_or(next, |name| *self.numbers.entry(name.into()).or_insert(next));
        self.volumes.extend((number == next).then_some(volume));
        number
    }
}
