//! What every sandbox with a GPU gets of the host: the driver's libraries and tools, and its common devices.
//!
//! ```text
//! /dev/gpu-driver/<number>-<name>   each of the host's files, mounted read-only
//! /dev/gpu-driver/lib/<name>        a link for each name of each library, since no image's ld.so.cache has them
//! ```

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use dsec_linux::mount::{Attributes, Filesystem, INERT, Mount};
use dsec_linux::{Context, Result};
use dsec_sandbox::rootfs::GPU_DRIVER;
use rustix::fs::{FileType, Mode, mkdirat, mknodat, symlinkat};
use serde::{Deserialize, Serialize};

use super::cdi::{self, DeviceNode, Spec};
use super::relative;

/// NVIDIA's driver has about 80.
const MAX_FILES: usize = 512;
const LIBRARIES: &str = "lib";
const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

#[derive(Clone, Debug, Default)]
pub struct Driver {
    pub(super) nodes: Vec<DeviceNode>,
    env: Vec<String>,
    pub(super) mounts: Vec<cdi::Mount>,
    /// Paths in a sandbox, and what each is to lead to.
    pub(super) links: BTreeMap<PathBuf, PathBuf>,
}

/// What the launcher needs of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DriverFiles {
    /// The host's paths, by their names in the driver's folder.
    files: BTreeMap<PathBuf, PathBuf>,
    /// By their names in its folder of libraries.
    libraries: BTreeMap<PathBuf, PathBuf>,
}

impl Driver {
    /// A device's own mounts count as the driver's, since a call's container is made before it has a GPU.
    pub(super) fn with(mut self, spec: &Spec) -> Result<Self, String> {
        self.nodes.extend(spec.container_edits.device_nodes.iter().cloned());
        self.env.extend(spec.container_edits.env.iter().cloned());
        for mount in spec.all_edits().flat_map(|edits| &edits.mounts) {
            match self.mounts.iter().find(|other| other.container_path == mount.container_path) {
                None if self.mounts.len() == MAX_FILES => {
                    return Err(format!("it has over {MAX_FILES} mounts"));
                }
                None => self.add(mount),
                Some(other) if other == mount => {}
                Some(_) => return Err(format!("two files are mounted on {:?}", mount.container_path)),
            }
        }
        for link in spec.all_edits().flat_map(|edits| edits.hook_values("create-symlinks", "--link")) {
            let parts = link.split_once("::").filter(|(_, path)| cdi::is_plain(Path::new(path)));
            let (target, path) = parts.ok_or_else(|| format!("the link {link:?} is not TARGET::PATH"))?;
            self.links.entry(path.into()).or_insert_with(|| target.into());
        }
        Ok(self)
    }

    fn add(&mut self, mount: &cdi::Mount) {
        let place = Path::new(GPU_DRIVER).join(name_of(self.mounts.len(), mount));
        for alias in aliases(&mount.host_path) {
            self.links.entry(mount.container_path.with_file_name(alias)).or_insert_with(|| place.clone());
        }
        self.links.insert(mount.container_path.clone(), place);
        self.mounts.push(mount.clone());
    }

    /// The variables to put over a sandbox's own, of which `own` gives the values.
    pub fn env<'a>(&self, own: impl Fn(&str) -> Option<&'a str>) -> Vec<String> {
        let given = self.env.iter().rev().find_map(|text| text.strip_prefix(LIBRARY_PATH)?.strip_prefix('='));
        // The image's come first, so that a newer libcuda there is used.
        let earlier = given.map(str::to_owned).or_else(|| own(LIBRARY_PATH).map(str::to_owned));
        let earlier = earlier.filter(|path| !path.is_empty()).map(|path| path + ":").unwrap_or_default();
        self.env
            .iter()
            .cloned()
            .chain([format!("{LIBRARY_PATH}={earlier}{GPU_DRIVER}/{LIBRARIES}")])
            .collect()
    }

    pub fn files(&self) -> DriverFiles {
        let files =
            self.mounts.iter().enumerate().map(|(number, it)| (name_of(number, it), it.host_path.clone()));
        let library =
            |path: &PathBuf| Some((path.file_name().filter(|_| is_library(path))?.into(), path.clone()));
        DriverFiles { files: files.collect(), libraries: self.links.keys().filter_map(library).collect() }
    }
}

fn name_of(number: usize, mount: &cdi::Mount) -> PathBuf {
    format!("{number}-{}", mount.container_path.file_name().unwrap_or_default().display()).into()
}

fn is_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("lib") && name.contains(".so")
}

/// The other names that the host's `ldconfig` has given a library.
fn aliases(file: &Path) -> Vec<PathBuf> {
    let (Some(folder), Ok(real)) = (file.parent().filter(|_| is_library(file)), file.canonicalize()) else {
        return Vec::new();
    };
    let stem = |path: &Path| Some(path.file_name()?.to_str()?.split_once(".so")?.0.to_owned());
    let siblings = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_alias =
        |path: &PathBuf| stem(path) == stem(file) && path.canonicalize().is_ok_and(|it| it == real);
    siblings.filter(is_alias).filter_map(|path| Some(path.file_name()?.into())).collect()
}

impl DriverFiles {
    /// Runs in the launcher, as the host's root. Gives mounts with their places from a container's root, parents first.
    pub(crate) fn mount(&self) -> Result<Vec<(PathBuf, Mount)>> {
        let (place, folder) =
            (relative(Path::new(GPU_DRIVER)), Filesystem::pseudo("tmpfs")?.set("mode", "0755")?);
        let (folder, mut mounts) = (folder.mount(INERT)?, Vec::new());
        let fill = "fill the driver's folder";
        mkdirat(&folder, LIBRARIES, Mode::from_raw_mode(0o755)).step(fill)?;
        for (name, target) in &self.libraries {
            symlinkat(target, &folder, Path::new(LIBRARIES).join(name)).step(fill)?;
        }
        let attributes =
            Attributes::MOUNT_ATTR_RDONLY | Attributes::MOUNT_ATTR_NOSUID | Attributes::MOUNT_ATTR_NODEV;
        for (name, source) in &self.files {
            mounts.push((place.join(name), Mount::bind(source, attributes)?));
            match source.is_dir() {
                true => mkdirat(&folder, name, Mode::empty()),
                false => mknodat(&folder, name, FileType::RegularFile, Mode::empty(), 0),
            }
            .step(fill)?;
        }
        folder.make_read_only()?;
        Ok([(place.to_owned(), folder)].into_iter().chain(mounts).collect())
    }
}
