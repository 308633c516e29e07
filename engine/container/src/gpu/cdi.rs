//! The files of the Container Device Interface, in which a driver's tools say what a container needs for each device.

use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

const MAX_FILE_BYTES: u64 = 4 << 20;

/// As the specification asks, an unknown field is refused. So are the two kinds of edits that no GPU has.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Spec {
    #[serde(rename = "cdiVersion")]
    _version: IgnoredAny,
    #[serde(rename = "annotations")]
    _annotations: Option<IgnoredAny>,
    pub kind: String,
    pub devices: Vec<Device>,
    /// For a container that has any of the devices.
    #[serde(default)]
    pub container_edits: Edits,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Device {
    pub name: String,
    #[serde(rename = "annotations")]
    _annotations: Option<IgnoredAny>,
    pub container_edits: Edits,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Edits {
    pub env: Vec<String>,
    pub device_nodes: Vec<DeviceNode>,
    pub mounts: Vec<Mount>,
    pub hooks: Vec<Hook>,
    /// Every user of a sandbox may open its devices.
    #[serde(rename = "additionalGids")]
    _groups: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceNode {
    pub path: PathBuf,
    pub host_path: Option<PathBuf>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    #[serde(default)]
    pub major: u32,
    #[serde(default)]
    pub minor: u32,
    #[serde(default)]
    pub permissions: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub host_path: PathBuf,
    pub container_path: PathBuf,
}

#[derive(Debug, Deserialize)]
pub struct Hook {
    #[serde(default)]
    pub args: Vec<String>,
}

/// The files that may be specs, those that take precedence first.
pub fn files_in(folders: &[PathBuf]) -> Vec<PathBuf> {
    let is_spec =
        |path: &PathBuf| path.extension().is_some_and(|it| it == "json" || it == "yaml" || it == "yml");
    let files_of = |folder: &PathBuf| {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        let mut files: Vec<_> = entries.map(|entry| entry.path()).filter(is_spec).collect();
        files.sort();
        files
    };
    folders.iter().rev().flat_map(files_of).collect()
}

impl Spec {
    /// Gives nothing for a spec of other devices than GPUs.
    pub fn read(path: &Path) -> Result<Option<Self>, String> {
        #[derive(Deserialize)]
        struct Heading {
            kind: String,
        }

        let text = File::open(path).and_then(|file| std::io::read_to_string(file.take(MAX_FILE_BYTES + 1)));
        let text = text.map_err(|error| error.to_string())?;
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(format!("it is over {MAX_FILE_BYTES} bytes"));
        }
        let Heading { kind } = parse(path, &text)?;
        let (_, class) =
            kind.split_once('/').ok_or_else(|| format!("its kind '{kind}' is not VENDOR/CLASS"))?;
        if class != "gpu" && !class.ends_with("-gpu") {
            return Ok(None);
        }
        let spec: Self = parse(path, &text)?;
        if spec.devices.is_empty() {
            return Err("it has no devices".into());
        }
        spec.all_edits().try_for_each(Edits::check)?;
        Ok(Some(spec))
    }

    pub fn all_edits(&self) -> impl Iterator<Item = &Edits> {
        [&self.container_edits].into_iter().chain(self.devices.iter().map(|device| &device.container_edits))
    }
}

fn parse<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T, String> {
    let text = text.trim_start_matches('\u{feff}');
    match path.extension().is_some_and(|it| it == "json") {
        true => serde_json::from_str(text).map_err(|error| error.to_string()),
        false => serde_norway::from_str(text).map_err(|error| error.to_string()),
    }
}

impl Edits {
    fn check(&self) -> Result<(), String> {
        let is_variable = |text: &&String| text.find('=').is_some_and(|at| at > 0) && !text.contains('\0');
        if let Some(text) = self.env.iter().find(|text| !is_variable(text)) {
            return Err(format!("{text:?} in env is not NAME=VALUE"));
        }
        let is_in_dev =
            |path: &Path| is_plain(path) && path.parent().is_some_and(|it| it.starts_with("/dev"));
        if let Some(node) = self.device_nodes.iter().find(|node| !is_in_dev(&node.path)) {
            return Err(format!("the device {:?} is not below /dev", node.path));
        }
        self.mounts.iter().try_for_each(|Mount { host_path, container_path }| {
            if !is_plain(container_path) || !host_path.is_absolute() {
                return Err(format!("the mount of {host_path:?} on {container_path:?} needs absolute paths"));
            }
            let stale =
                |error| format!("{host_path:?}: {error}; generate the spec again if the driver has changed");
            host_path.metadata().map(drop).map_err(stale)
        })
    }

    /// The values that hooks of this name are given for `option`.
    pub fn hook_values<'a>(&'a self, name: &'a str, option: &'a str) -> impl Iterator<Item = &'a str> {
        let hooks = self.hooks.iter().filter(move |hook| hook.args.iter().any(|word| word == name));
        hooks
            .flat_map(|hook| hook.args.windows(2))
            .filter(move |pair| pair[0] == option)
            .map(|pair| &*pair[1])
    }
}

/// Absolute, below the root, and with no `..`.
pub fn is_plain(path: &Path) -> bool {
    path.is_absolute()
        && path.file_name().is_some()
        && path.components().all(|part| part != Component::ParentDir)
}
