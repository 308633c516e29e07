//! The three ways to ask for a mount: `Binds`, `Mounts` and `Tmpfs`.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use dsec_proto::message::MountPoint;
use serde::{Deserialize, Serialize};

use super::Fields;
use crate::failure::{Failure, Result};

const PROPAGATIONS: [&str; 6] = ["private", "rprivate", "shared", "rshared", "slave", "rslave"];

/// They are about SELinux's labels, and about the caches of Docker Desktop.
const IDLE_OPTIONS: [&str; 5] = ["z", "Z", "cached", "delegated", "consistent"];

#[derive(Clone, Debug)]
pub enum Wanted {
    Shared(Shared),
    Memory(MountPoint),
}

/// A bind or a volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shared {
    pub source: Source,
    pub target: String,
    pub read_only: bool,
    /// As it was asked for. A container mounts nothing, and sees all that this machine does.
    pub propagation: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Source {
    Bind {
        path: PathBuf,
        is_made_if_missing: bool,
    },
    /// An anonymous one has no name until it is made.
    Volume {
        name: Option<String>,
        subpath: PathBuf,
        copies: bool,
        labels: BTreeMap<String, String>,
    },
}

impl Wanted {
    pub fn target(&self) -> &str {
        match self {
            Self::Shared(shared) => &shared.target,
            Self::Memory(point) => &point.target,
        }
    }
}

impl Shared {
    pub fn volume(name: Option<String>, target: &str) -> Result<Self> {
        let source = Source::Volume { name, subpath: PathBuf::new(), copies: true, labels: BTreeMap::new() };
        Ok(Self { source, target: clean(target)?, read_only: false, propagation: String::new() })
    }

    fn bind(path: String, is_made_if_missing: bool, target: &str) -> Result<Self> {
        if !path.starts_with('/') {
            return Err(Failure::invalid(format!(
                "invalid mount config: the bind's source '{path:.256}' is not absolute"
            )));
        }
        let source = Source::Bind { path: path.into(), is_made_if_missing };
        Ok(Self { source, target: clean(target)?, read_only: false, propagation: "rprivate".into() })
    }
}

pub fn read(host: &mut Fields) -> Result<Vec<Wanted>> {
    let binds = host.take::<Vec<String>>("Binds")?.into_iter().map(|text| bind(&text).map(Wanted::Shared));
    let in_memory = host
        .take::<BTreeMap<String, String>>("Tmpfs")?
        .into_iter()
        .map(|(target, options)| tmpfs(&target, &options));
    let all = binds
        .chain(in_memory)
        .chain(host.list("Mounts")?.into_iter().map(mount))
        .collect::<Result<Vec<_>>>()?;
    dsec_proto::limits::within("the number of mounts", all.len(), 0..=dsec_proto::limits::MAX_MOUNTS)?;
    if all.iter().any(|it| matches!(it, Wanted::Shared(Shared { source: Source::Volume { .. }, .. }))) {
        host.only("VolumeDriver", &["local"], "there are no plugins")?;
    }
    host.skip(&["VolumeDriver"]);
    match all
        .iter()
        .enumerate()
        .find(|(index, one)| all[..*index].iter().any(|other| other.target() == one.target()))
    {
        Some((_, twice)) => Err(Failure::invalid(format!("Duplicate mount point: {}", twice.target()))),
        None => Ok(all),
    }
}

/// `[SOURCE:]TARGET[:OPTIONS]`
fn bind(text: &str) -> Result<Shared> {
    let (mut shared, options) = match text.splitn(3, ':').collect::<Vec<_>>()[..] {
        [source, target, ref options @ ..] if source.starts_with('/') => {
            (Shared::bind(source.into(), true, target)?, options.concat())
        }
        [source, target, ref options @ ..] => {
            (Shared::volume(Some(source.into()), target)?, options.concat())
        }
        _ => (Shared::volume(None, text)?, String::new()),
    };
    for option in options.split_terminator(',') {
        match (option, &mut shared.source) {
            ("ro" | "rw", _) => shared.read_only = option == "ro",
            ("nocopy", Source::Volume { copies, .. }) => *copies = false,
            _ if PROPAGATIONS.contains(&option) => shared.propagation = option.into(),
            _ if IDLE_OPTIONS.contains(&option) => {}
            _ => return Err(Failure::invalid(format!("invalid mode: {option:.64}"))),
        }
    }
    Ok(shared)
}

fn tmpfs(target: &str, options: &str) -> Result<Wanted> {
    let mut point = MountPoint { target: clean(target)?, no_exec: true, ..MountPoint::default() };
    for option in options.split_terminator(',') {
        let invalid =
            || Failure::refused(format_args!("the tmpfs option '{option:.64}'"), "it is not supported");
        match option.split_once('=').unwrap_or((option, "")) {
            ("size", size) => {
                point.size_bytes = Some(dsec_sdk::wire::parse_bytes(size).map_err(|_| invalid())?)
            }
            ("mode", mode) => point.mode = Some(u32::from_str_radix(mode, 8).map_err(|_| invalid())?),
            ("uid", id) => point.uid = id.parse().map_err(|_| invalid())?,
            ("gid", id) => point.gid = id.parse().map_err(|_| invalid())?,
            ("ro" | "rw", _) => point.read_only = option == "ro",
            ("exec" | "noexec", _) => point.no_exec = option == "noexec",
            ("nosuid" | "nodev" | "noatime" | "relatime" | "defaults", _) => {}
            _ => return Err(invalid()),
        }
    }
    Ok(Wanted::Memory(point))
}

fn mount(mut fields: Fields) -> Result<Wanted> {
    let (source, target, read_only) =
        (fields.text("Source")?, fields.take::<String>("Target")?, fields.take("ReadOnly")?);
    fields.skip(&["Consistency"]);
    let (wanted, options) = match fields.take::<String>("Type")?.as_str() {
        "bind" => {
            let mut options = fields.inner("BindOptions")?;
            options.skip(&["ReadOnlyForceRecursive"]);
            let shared =
                Shared::bind(source.unwrap_or_default(), options.take("CreateMountpoint")?, &target)?;
            let propagation = options.text("Propagation")?.unwrap_or(shared.propagation);
            (Wanted::Shared(Shared { read_only, propagation, ..shared }), options)
        }
        "volume" | "" => {
            let mut options = fields.inner("VolumeOptions")?;
            let mut driver = options.inner("DriverConfig")?;
            driver.only("Name", &["local"], "there are no plugins").and(driver.finish())?;
            let (subpath, copies): (PathBuf, _) =
                (options.take("Subpath")?, !options.take::<bool>("NoCopy")?);
            if !subpath.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
                return Err(Failure::invalid("a volume's Subpath must stay inside it"));
            }
            let source = Source::Volume { name: source, subpath, copies, labels: options.take("Labels")? };
            (Wanted::Shared(Shared { source, read_only, ..Shared::volume(None, &target)? }), options)
        }
        "tmpfs" => {
            let mut options = fields.inner("TmpfsOptions")?;
            let extra: Vec<Vec<String>> = options.take("Options")?;
            let mut words: Vec<_> = extra.iter().map(|option| option.join("=")).collect();
            words.extend(options.positive("SizeBytes")?.map(|size| format!("size={size}")));
            words.extend(options.positive("Mode")?.map(|mode| format!("mode={:o}", mode & 0o7777)));
            words.extend(read_only.then(|| "ro".into()));
            (tmpfs(&target, &words.join(","))?, options)
        }
        other => {
            return Err(
                fields.refusal(&format!("Type={other:.64}"), "a mount is a bind, a volume or a tmpfs")
            );
        }
    };
    options.finish().and(fields.finish()).map(|()| wanted)
}

fn clean(target: &str) -> Result<String> {
    let path: PathBuf = Path::new(target).components().collect();
    if !path.is_absolute()
        || path.parent().is_none()
        || path.components().any(|part| part == Component::ParentDir)
    {
        return Err(Failure::invalid(format!(
            "invalid mount path: '{target:.256}' must be absolute, and not /"
        )));
    }
    Ok(path.to_string_lossy().into())
}
