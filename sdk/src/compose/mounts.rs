//! A service's `volumes`, `tmpfs`, `configs` and `secrets`.

use std::io;
use std::path::{Path, PathBuf};

use dsec_proto::Result;
use dsec_proto::message::MountPoint;

use super::field::Field;
use super::load::existing;
use crate::build::units;

#[derive(Clone, Debug)]
pub struct Mount {
    /// With no source yet.
    pub point: MountPoint,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Memory,
    /// A copy of what is at this path of the client's, which has no link in it.
    Bind(PathBuf),
    /// Without a name, it is one container's own. If it `copies`, it starts with what the image has there.
    Volume {
        name: Option<String>,
        subpath: Option<PathBuf>,
        copies: bool,
    },
    File {
        bytes: Vec<u8>,
        mode: u32,
        owner: (u32, u32),
    },
}

impl Mount {
    pub fn new(target: &str, read_only: bool, content: Content) -> Self {
        let target = Path::new("/").join(crate::build::clean(target)).to_string_lossy().into();
        Self { point: MountPoint { target, read_only, ..MountPoint::default() }, content }
    }

    pub fn anonymous(target: &str) -> Self {
        Self::new(target, false, Content::Volume { name: None, subpath: None, copies: true })
    }
}

/// A later one at the same target replaces the earlier.
pub fn add(mounts: &mut Vec<Mount>, mount: Mount) {
    mounts.retain(|other| other.point.target != mount.point.target);
    mounts.push(mount);
}

/// One item of the list that is called `key`.
pub fn read(key: &str, item: &Field, root: &Field) -> Result<Mount> {
    match (key, item.node.text()) {
        ("volumes", Some(text)) => short_volume(text, item, root),
        ("volumes", None) => long_volume(item, root),
        ("tmpfs", _) => tmpfs(item),
        _ => file(key, item, root),
    }
}

/// The content of a top-level config or secret: a file's path, or else text.
pub fn declared_content<'a>(declaration: &Field<'a>) -> Result<std::result::Result<PathBuf, &'a str>> {
    let mut content = None;
    for (key, field) in declaration.settings()? {
        match key {
            "file" => content = Some(Ok(existing(&field)?)),
            "content" => content = Some(Err(field.text()?)),
            "environment" => {
                let value = field.variables().get(field.text()?);
                content = Some(Err(value.ok_or_else(|| field.error("that variable is not set"))?.as_str()));
            }
            "name" | "labels" => {}
            _ if field.is_empty() => {}
            _ => return Err(field.unread(key, "driver driver_opts external template_driver")),
        }
    }
    content.ok_or_else(|| declaration.error("it needs one of file, environment and content"))
}

fn short_volume(text: &str, item: &Field, root: &Field) -> Result<Mount> {
    let (source, target, options) = match text.split(':').collect::<Vec<_>>()[..] {
        [target] if !target.is_empty() => return Ok(Mount::anonymous(target)),
        [target, "ro" | "rw"] if target.starts_with('/') => {
            return Ok(Mount::new(target, text.ends_with("ro"), Mount::anonymous(target).content));
        }
        [source, target] if !source.is_empty() && !target.is_empty() => (source, target, "rw"),
        [source, target, options] if !source.is_empty() && !target.is_empty() => (source, target, options),
        _ => {
            return Err(
                item.error(format_args!("'{text:.128}' is not SOURCE:TARGET or SOURCE:TARGET:OPTIONS"))
            );
        }
    };
    let (mut read_only, mut copies) = (false, true);
    for option in options.split(',') {
        match option {
            "ro" | "rw" => read_only = option == "ro",
            "nocopy" => copies = false,
            "z" | "Z" | "cached" | "delegated" | "consistent" | "private" | "rprivate" => {}
            _ => return Err(item.refusal(format_args!("dsec cannot honour the option '{option:.64}'"))),
        }
    }
    let content = match source.starts_with(['.', '/', '~']) {
        true => bind(item, source, true)?,
        false => named(item, source, None, copies, root)?,
    };
    Ok(Mount::new(target, read_only, content))
}

fn long_volume(item: &Field, root: &Field) -> Result<Mount> {
    let mut mount = Mount::new(item.require("target")?.text()?, false, Content::Memory);
    let (mut source, mut subpath, mut copies, mut creates) = ("", None, true, true);
    for (key, field) in item.settings()? {
        match key {
            "source" => source = field.text()?,
            "read_only" => mount.point.read_only = field.flag()?,
            "type" | "target" | "consistency" => {}
            "bind" | "volume" | "tmpfs" => {
                for (name, option) in field.settings()? {
                    match (key, name) {
                        ("bind", "create_host_path") => creates = option.flag()?,
                        ("bind", "propagation") => option.only(&["private", "rprivate"])?,
                        ("bind", "selinux") | ("volume", "labels") => {}
                        ("volume", "nocopy") => copies = !option.flag()?,
                        ("volume", "subpath") => subpath = Some(crate::build::clean(option.text()?)),
                        ("tmpfs", "size") => {
                            mount.point.size_bytes = Some(option.bytes()?).filter(|bytes| *bytes > 0)
                        }
                        ("tmpfs", "mode") => mount.point.mode = Some(option.mode()?),
                        _ => return Err(option.unread(name, "recursive")),
                    }
                }
            }
            _ => return Err(field.unread(key, "image")),
        }
    }
    let kind = item.require("type")?;
    match kind.only(&["bind", "volume", "tmpfs"]).and(kind.text())? {
        "bind" => mount.content = bind(item, item.require("source")?.text()?, creates)?,
        "volume" if source.is_empty() => mount.content = Content::Volume { name: None, subpath, copies },
        "volume" => mount.content = named(item, source, subpath, copies, root)?,
        _ => mount.point.no_exec = true,
    }
    Ok(mount)
}

/// One that is missing, and that Docker `creates`, is an empty folder.
fn bind(item: &Field, source: &str, creates: bool) -> Result<Content> {
    let path = item.locate(source);
    let real = match path.canonicalize() {
        Err(error) if error.kind() == io::ErrorKind::NotFound && creates => as_if_made(&path),
        found => found.map_err(|error| item.error(format_args!("{}: {error}", path.display())))?,
    };
    let is_special = real.metadata().is_ok_and(|found| !found.is_dir() && !found.is_file());
    let is_kernels =
        real.parent().is_none() || ["/dev", "/proc", "/sys"].iter().any(|top| real.starts_with(top));
    if is_special
        || (is_kernels && !real.starts_with("/dev/shm/"))
        || real == Path::new("/dev/shm")
        || real.ends_with("docker.sock")
    {
        let why = "a bind is a copy, and the host's sockets, devices and kernel are unsafe in a container";
        return Err(item.refusal(format_args!("{source:.128}: {why}")));
    }
    Ok(Content::Bind(real))
}

fn as_if_made(path: &Path) -> PathBuf {
    let real = |above: &Path| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?));
    Path::new("/").join(crate::build::clean(path.ancestors().find_map(real).unwrap_or_default()))
}

fn named(item: &Field, name: &str, subpath: Option<PathBuf>, copies: bool, root: &Field) -> Result<Content> {
    let mut shared_as = format!("key {name}");
    for (key, field) in item.declaration(root, "volumes", name)?.settings()? {
        match key {
            "driver" => field.only(&["local"])?,
            "name" => shared_as = format!("name {}", field.text()?),
            "labels" => {}
            _ if field.is_empty() => {}
            "external" => return Err(field.refusal("a group has only volumes of its own")),
            _ => return Err(field.unread(key, "driver_opts")),
        }
    }
    Ok(Content::Volume { name: Some(shared_as), subpath, copies })
}

fn tmpfs(item: &Field) -> Result<Mount> {
    let text = item.text()?;
    let (target, options) = text.split_once(':').unwrap_or((text, ""));
    let mut mount = Mount::new(target, false, Content::Memory);
    let point = &mut mount.point;
    point.no_exec = true;
    for option in options.split(',').filter(|option| !option.is_empty()) {
        let malformed = || item.error(format_args!("the value of '{option:.64}' is malformed"));
        match option.split_once('=').unwrap_or((option, "")) {
            ("ro" | "rw", _) => point.read_only = option == "ro",
            ("exec" | "noexec", _) => point.no_exec = option == "noexec",
            ("size", size) => point.size_bytes = Some(units::bytes(size).map_err(|_| malformed())?),
            ("mode", mode) => point.mode = Some(units::octal(mode).ok_or_else(malformed)?),
            ("uid", id) => point.uid = id.parse().map_err(|_| malformed())?,
            ("gid", id) => point.gid = id.parse().map_err(|_| malformed())?,
            ("nosuid" | "nodev" | "noatime" | "relatime" | "defaults", _) => {}
            _ => return Err(item.refusal(format_args!("dsec cannot honour the option '{option:.64}'"))),
        }
    }
    Ok(mount)
}

/// One of `configs` or `secrets`. As under Docker, one that is a file keeps that file's owner and mode.
fn file(kind: &str, item: &Field, root: &Field) -> Result<Mount> {
    let name = item.text().or_else(|_| item.require("source")?.text())?;
    let (mut target, mut mode, mut owner) = (name, 0o444, (0, 0));
    for (key, field) in item.settings().unwrap_or_default() {
        match key {
            "source" => {}
            "target" => target = field.text()?,
            "mode" => mode = field.mode()?,
            "uid" => owner.0 = field.number()?,
            "gid" => owner.1 = field.number()?,
            _ => return Err(field.unread(key, "")),
        }
    }
    let target = Path::new(if kind == "secrets" { "/run/secrets" } else { "/" }).join(target);
    let (read_only, content) = match declared_content(&item.declaration(root, kind, name)?)? {
        Ok(path) => (true, Content::Bind(path)),
        Err(text) => (false, Content::File { bytes: text.into(), mode, owner }),
    };
    Ok(Mount::new(&target.to_string_lossy(), read_only, content))
}
