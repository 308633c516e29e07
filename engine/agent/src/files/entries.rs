//! The file calls that move no contents.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;

use dsec_proto::guest::Call;
use dsec_proto::limits::MAX_LISTED_FILES;
use dsec_proto::message::{FileInfo, MakeFolder, MoveFile, Pair, StatFile};
use dsec_proto::{Code, Fault, Result};
use rustix::fs::XattrFlags;
use rustix::io::Errno;
use walkdir::WalkDir;

use super::place::{self, Place, ids_of};
use crate::agent::Agent;
use crate::helper;
use crate::workdir::workdir;

const USER_XATTRS: &str = "user.";

/// Linux's limit, on a value and on a list of names.
const MAX_XATTR_BYTES: usize = 64 * 1024;

pub async fn stat(agent: &Rc<Agent>, call: &Call, request: &StatFile) -> Result<()> {
    let describe_all = |path: &Path, output: &File| {
        if request.depth == 0 {
            return helper::tell(output, describe(path)?);
        }
        fs::read_dir(path)?;
        let walk = WalkDir::new(path).min_depth(1).max_depth(request.depth as usize).sort_by_file_name();
        for (count, entry) in walk.into_iter().enumerate() {
            if count == MAX_LISTED_FILES {
                return Err(io::Error::other(format!("it has over {MAX_LISTED_FILES} entries")));
            }
            match entry.map_err(io::Error::from).and_then(|entry| describe(entry.path())) {
                // It has gone since its folder was read.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                found => helper::tell(output, found?)?,
            }
        }
        Ok(())
    };
    let place = Place { path: &request.path, user: request.user.as_deref() };
    place::ask_about(agent, place, describe_all, async |info| call.send(info).await).await
}

pub async fn make_folder(agent: &Rc<Agent>, request: &MakeFolder) -> Result<()> {
    let make = |path: &Path, _: &File| match path.symlink_metadata() {
        Ok(_) => Err(Errno::EXIST.into()),
        Err(_) => place::make_folder(path, ids_of(request.owner.as_deref())?),
    };
    let place = Place { path: &request.path, user: request.user.as_deref() };
    place::ask_about(agent, place, make, async |_| Ok(())).await
}

pub async fn rename(agent: &Rc<Agent>, request: &MoveFile) -> Result<()> {
    if agent.protected.get().is_some() {
        return Err(Fault::new(
            Code::Unsupported,
            "in a sandbox that has protected paths, only commands move files",
        ));
    }
    agent.runner.image_shell()?;
    let destination = workdir(&agent.runner.defaults()).join(&request.path);
    let rename = |source: &Path, _: &File| {
        source.symlink_metadata()?;
        let owner = ids_of(request.owner.as_deref())?;
        destination.parent().map_or(Ok(()), |parent| place::make_folder(parent, owner))?;
        fs::rename(source, &destination)
    };
    let place = Place { path: &request.source, user: request.user.as_deref() };
    place::ask_about(agent, place, rename, async |_| Ok(())).await
}

pub fn replace_xattrs(path: &Path, xattrs: &[Pair]) -> io::Result<()> {
    for name in xattr_names(path) {
        rustix::fs::removexattr(path, &name)?;
    }
    for Pair { name, value } in xattrs {
        if !name.starts_with(USER_XATTRS) {
            return Err(io::Error::other(Fault::invalid(format!(
                "'{name:.64}' must begin with {USER_XATTRS}"
            ))));
        }
        rustix::fs::setxattr(path, name, value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}

fn describe(path: &Path) -> io::Result<FileInfo> {
    let found = path.symlink_metadata()?;
    let target = found.is_symlink().then(|| path.canonicalize().or_else(|_| path.read_link())).transpose()?;
    let read_xattr = |name: String| {
        let mut value = Vec::with_capacity(MAX_XATTR_BYTES);
        rustix::fs::getxattr(path, &name, rustix::buffer::spare_capacity(&mut value)).ok()?;
        Some(Pair::new(name, String::from_utf8_lossy(&value)))
    };
    Ok(FileInfo {
        path: path.to_string_lossy().into(),
        mode: found.mode(),
        size_bytes: found.len(),
        uid: found.uid(),
        gid: found.gid(),
        modified_unix_ns: found.mtime().saturating_mul(1_000_000_000).saturating_add(found.mtime_nsec()),
        target_mode: target.as_ref().and_then(|_| path.metadata().ok()).map(|target| target.mode()),
        link_target: target.map(|target| target.to_string_lossy().into()),
        xattrs: xattr_names(path).into_iter().filter_map(read_xattr).collect(),
    })
}

/// Those below `user.`. A file system that has none gives an error.
fn xattr_names(path: &Path) -> Vec<String> {
    let mut list = Vec::with_capacity(MAX_XATTR_BYTES);
    let _ = rustix::fs::listxattr(path, rustix::buffer::spare_capacity(&mut list));
    let names = String::from_utf8_lossy(&list);
    names.split('\0').filter(|name| name.starts_with(USER_XATTRS)).map(str::to_owned).collect()
}
