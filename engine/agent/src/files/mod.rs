//! File calls. Each runs in a helper process, with the call's data as its standard input or output.

pub mod entries;
mod place;
pub mod watch;

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, chown, fchown};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use dsec_archive::{Detail, Placement};
use dsec_proto::guest::Call;
use dsec_proto::limits::MAX_READ_FILE_BYTES;
use dsec_proto::message::{Destination, Download, ReadFile, RemoveFile, Upload, WriteFile};
use dsec_proto::{Fault, Result};
use rustix::io::Errno;

use self::place::{ids_of, make_folder, on_path};
use crate::agent::Agent;
use crate::caller::Caller;
use crate::helper::{self, relay};
use crate::process::Stdio;
use crate::protection::KERNEL_FOLDERS;
use crate::user::User;
use crate::workdir::workdir;

pub async fn read(agent: &Rc<Agent>, call: &Call, request: &ReadFile) -> Result<()> {
    on_path(
        agent,
        Caller::Call(call),
        &request.path,
        request.user.as_deref(),
        false,
        |path, _, mut output| {
            let file = open_regular(path, File::options().read(true))?;
            // Files in /proc have no size, and others may grow, so the copy has a bound of its own.
            let limit = MAX_READ_FILE_BYTES as u64;
            if file.metadata()?.len() > limit || copy(&mut file.take(limit + 1), &mut output)? > limit {
                return Err(Errno::FBIG.into());
            }
            Ok(())
        },
    )
    .await
}

pub async fn write(agent: &Rc<Agent>, caller: Caller<'_>, request: &WriteFile) -> Result<()> {
    if let Some(mode) = request.mode.filter(|mode| *mode > 0o7777) {
        return Err(Fault::invalid(format!("mode must be at most 0o7777, not {mode:#o}")));
    }
    on_path(agent, caller, &request.path, request.user.as_deref(), true, |path, mut input, _| {
        let (path, owner) = (&staging_path(agent, path), ids_of(request.owner.as_deref())?);
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(request.mode.unwrap_or(0o666));
        let mut file = open_regular(path, &mut options).or_else(|error| match path.parent() {
            Some(parent) if error.kind() == io::ErrorKind::NotFound => {
                make_folder(parent, owner).and_then(|()| open_regular(path, &mut options))
            }
            _ => Err(error),
        })?;
        owner.map_or(Ok(()), |(uid, gid)| fchown(&file, Some(uid), Some(gid)))?;
        copy(&mut input, &mut file)?;
        request.xattrs.as_deref().map_or(Ok(()), |xattrs| entries::replace_xattrs(path, xattrs))?;
        request.mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)))
    })
    .await
}

pub async fn download(agent: &Rc<Agent>, call: &Call, request: &Download) -> Result<()> {
    on_path(agent, Caller::Call(call), &request.path, request.user.as_deref(), false, |path, _, output| {
        let detail = if request.keep_all { Detail::All } else { Detail::Plain };
        match &request.name {
            Some(name) => dsec_archive::pack_as(path, Path::new(name), &KERNEL_FOLDERS, detail, output),
            None => dsec_archive::pack_except(path, &KERNEL_FOLDERS, detail, output),
        }
    })
    .await
}

pub async fn upload(agent: &Rc<Agent>, caller: Caller<'_>, request: &Upload) -> Result<()> {
    let placement = if request.into_folder { Placement::IntoFolder } else { Placement::At };
    let unpack = |path: &Path, input: &File, _: &File| {
        if request.extracts {
            dsec_archive::extract(input, path, ids_of(request.owner.as_deref())?)
        } else if request.keep_owners {
            dsec_archive::install(input, path, placement)
        } else {
            dsec_archive::unpack_with(input, path, placement, |file| staging_path(agent, file))
        }
    };
    on_path(agent, caller, &request.path, request.user.as_deref(), true, unpack).await
}

pub async fn remove(agent: &Rc<Agent>, call: &Call, request: &RemoveFile) -> Result<()> {
    // Only the folder is looked up, since that follows links.
    let path = Path::new(".").join(&request.path);
    let (folder, name) = (path.parent().and_then(Path::to_str).zip(path.file_name()))
        .ok_or_else(|| Fault::invalid("a path that is to be removed must end in a name"))?;
    let remove = |folder: &Path, _: &File, _: &File| match folder.join(name).symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir_all(folder.join(name)),
        _ => fs::remove_file(folder.join(name)),
    };
    agent.runner.image_shell()?;
    on_path(agent, Caller::Call(call), folder, request.user.as_deref(), false, remove).await
}

/// A write or an upload, for one that has a key.
pub async fn write_to(
    agent: &Rc<Agent>,
    caller: Caller<'_>,
    to: &Destination,
    user: Option<&str>,
) -> Result<()> {
    let (path, user) = (to.path.clone(), user.map(str::to_owned));
    if to.is_archive {
        upload(agent, caller, &Upload { path, user, ..Upload::default() }).await
    } else {
        write(agent, caller, &WriteFile { path, user, mode: to.mode, ..WriteFile::default() }).await
    }
}

/// Checks that the sandbox's user exists, and makes its working directory if the image has none.
pub async fn prepare_workdir(agent: &Rc<Agent>, call: &Call) -> Result<()> {
    let defaults = agent.runner.defaults();
    let path = workdir(&defaults);
    if matches!(defaults.user.as_deref(), None | Some("root")) && path == Path::new("/") {
        return Ok(());
    }
    let work = |_: &Stdio| {
        User::find(None)?.assume()?;
        let user = User::find(defaults.user.as_deref())?;
        if path.is_dir() {
            return Ok(());
        }
        let made = fs::create_dir_all(path).and_then(|()| chown(path, Some(user.uid), Some(user.gid)));
        made.map_err(|error| Fault::file(format_args!("workdir {}", path.display()), &error))
    };
    relay(Caller::Call(call), helper::spawn(&agent.runner, false, work)?).await
}

/// Writes all dirty pages out, which may take too long for the agent itself to wait.
pub async fn flush(agent: &Rc<Agent>, call: &Call) -> Result<()> {
    relay(
        Caller::Call(call),
        helper::spawn(&agent.runner, false, |_| Ok(()).inspect(|()| rustix::fs::sync()))?,
    )
    .await
}

fn staging_path(agent: &Agent, path: &Path) -> PathBuf {
    agent.protected.get().map_or_else(|| path.to_owned(), |protected| protected.staging_path(path))
}

/// Opens without waiting for a FIFO's other end, and refuses what may never end.
fn open_regular(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    match file.metadata()?.file_type() {
        kind if kind.is_file() => Ok(file),
        kind if kind.is_dir() => Err(Errno::ISDIR.into()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file")),
    }
}

/// Trait objects keep `io::copy` from splicing: a spliced page is the file's own, and would show a later write.
fn copy(from: &mut dyn Read, to: &mut dyn io::Write) -> io::Result<u64> {
    io::copy(&mut io::BufReader::with_capacity(dsec_proto::limits::CHUNK_BYTES, from), to)
}
