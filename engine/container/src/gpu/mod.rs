//! The host's GPUs, as its [CDI specs](cdi) describe them.
//!
//! A sandbox that has one gets three things: its [device files](devices), the [driver's files](driver), and a
//! [layer of links](links) that puts those where the spec wants them. A spec's hooks are never run, since they would
//! work as the host's root in an image that nobody has vetted.

mod cdi;
mod devices;
mod driver;
mod health;
mod links;

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use dsec_proto::limits::MAX_GPUS;

use self::cdi::{Device, DeviceNode, Spec};
pub use self::devices::{DeviceFile, make_device_files};
pub use self::driver::{Driver, DriverFiles};
pub use self::links::LinkLayer;
pub(crate) use self::links::sweep;

#[derive(Debug, Default)]
pub struct Inventory {
    pub gpus: Vec<Gpu>,
    pub driver: Driver,
    /// Why each spec that was left out is broken.
    pub problems: Vec<String>,
}

/// A whole one, or a MIG slice.
#[derive(Debug)]
pub struct Gpu {
    /// As in `nvidia.com/gpu=0`.
    pub name: String,
    /// It stays the same when a spec is generated anew with other names.
    pub id: String,
    /// Each is `NAME=VALUE`.
    pub env: Vec<String>,
    nodes: Vec<DeviceNode>,
    /// What tells it from other devices.
    parts: BTreeSet<String>,
}

impl Inventory {
    /// A later folder takes precedence. It blocks.
    pub fn find(folders: &[PathBuf]) -> Self {
        let (mut found, mut names) = (Self::default(), HashSet::new());
        for path in cdi::files_in(folders) {
            let added =
                Spec::read(&path).and_then(|spec| spec.map_or(Ok(()), |it| found.add(&it, &mut names)));
            found.problems.extend(added.err().map(|why| format!("the CDI spec {path:?} is broken: {why}")));
        }
        found
    }

    /// The GPU that had this id. If a new spec has given it other device files, all that have any of the old ones.
    pub fn known_as(&self, id: &str) -> Vec<usize> {
        let is_akin = |gpu: &Gpu| id.split(',').any(|part| gpu.parts.contains(part));
        match self.gpus.iter().position(|gpu| gpu.id == id) {
            Some(same) => vec![same],
            None => (0..self.gpus.len()).filter(|gpu| is_akin(&self.gpus[*gpu])).collect(),
        }
    }

    /// Those of a sandbox that has these GPUs. It blocks.
    pub fn device_files(&self, gpus: &[usize]) -> dsec_linux::Result<Vec<DeviceFile>> {
        let own = gpus.iter().flat_map(|gpu| &self.gpus[*gpu].nodes);
        devices::find(self.driver.nodes.iter().chain(own))
    }

    fn add(&mut self, spec: &Spec, names: &mut HashSet<String>) -> Result<(), String> {
        let mut gpus = distinct(spec);
        gpus.retain(|new| !names.contains(&new.name) && !self.gpus.iter().any(|old| old.overlaps(new)));
        if self.gpus.len() + gpus.len() > MAX_GPUS as usize {
            return Err(format!("with it the node would have over {MAX_GPUS} GPUs"));
        }
        if !gpus.is_empty() {
            self.driver = self.driver.clone().with(spec)?;
        }
        names.extend(spec.devices.iter().map(|device| format!("{}={}", spec.kind, device.name)));
        self.gpus.extend(gpus);
        Ok(())
    }
}

impl Gpu {
    fn new(kind: &str, Device { name, container_edits: edits, .. }: &Device) -> Self {
        let mut parts: BTreeSet<_> =
            edits.device_nodes.iter().map(|it| it.path.display().to_string()).collect();
        let name = format!("{kind}={name}");
        if parts.is_empty() {
            parts.insert(name.clone());
        }
        let id = parts.iter().cloned().collect::<Vec<_>>().join(",");
        Self { name, id, env: edits.env.clone(), nodes: edits.device_nodes.clone(), parts }
    }

    /// Two slices of a GPU have its device file in common, and do not overlap.
    fn overlaps(&self, other: &Self) -> bool {
        self.parts.is_subset(&other.parts) || other.parts.is_subset(&self.parts)
    }

    fn is_inside(&self, other: &Self) -> bool {
        self.parts.len() < other.parts.len() && self.parts.is_subset(&other.parts)
    }
}

/// A spec lists each GPU under several names, and all of them together as well. It may also list one that is cut into
/// slices, each of which has that one's device file and more.
fn distinct(spec: &Spec) -> Vec<Gpu> {
    let (devices, mut ids) = (spec.devices.iter().filter(|device| device.name != "all"), HashSet::new());
    let all: Vec<_> =
        devices.map(|it| Gpu::new(&spec.kind, it)).filter(|it| ids.insert(it.id.clone())).collect();
    let is_set: Vec<_> =
        all.iter().map(|gpu| all.iter().filter(|it| it.is_inside(gpu)).count() > 1).collect();
    let is_cut = |gpu: &Gpu| all.iter().zip(&is_set).any(|(slice, is_set)| !is_set && gpu.is_inside(slice));
    let is_kept: Vec<_> = all.iter().zip(&is_set).map(|(gpu, is_set)| !is_set && !is_cut(gpu)).collect();
    all.into_iter().zip(is_kept).filter_map(|(gpu, is_kept)| is_kept.then_some(gpu)).collect()
}

/// A path that [`cdi::is_plain`], from the root.
fn relative(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

#[cfg(test)]
mod tests;
