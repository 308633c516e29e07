//! `COPY` and `ADD`.

use std::io;
use std::path::Path;
use std::sync::Arc;

use dsec_proto::Fault;
use dsec_proto::message::{Chunk, Create, Done, Download, Upload};
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;

use super::bundle::{Attributes, Bundle, Content, Finished, Overrides};
use super::dockerfile::Transfer;
use super::extract::Selection;
use super::key::Key;
use super::pattern::{Scope, has_wildcard};
use super::resources::Snapshot;
use super::state::State;
use super::units::Mode;
use super::{Builder, blame_path, refused, remote};
use crate::error::{Error, Result};
use crate::sandbox::Sandbox;
use crate::transfer;

const ENOENT: i32 = 2;

/// As a user. It needs no `/etc/passwd`.
pub const ROOT: &str = "0:0";

/// One path of a context, a stage or an image, or else a URL.
#[derive(Debug)]
pub struct Source {
    pub path: String,
    pub scope: Scope,
    pub may_be_absent: bool,
}

impl Builder<'_> {
    pub(super) async fn copy(&mut self, state: &mut State, copy: &Transfer) -> Result<()> {
        let expand_all =
            |words: &[_]| words.iter().map(|word| state.expand(word)).collect::<Result<Vec<_>>>();
        let (paths, excludes) = (expand_all(&copy.paths)?, expand_all(&copy.excludes)?);
        let checksum = copy.checksum.as_ref().map(|checksum| state.expand(checksum)).transpose()?;
        if !copy.is_add && paths.iter().any(|path| remote::is_remote(path)) {
            return Err(refused("a source of COPY cannot be a URL: use ADD".into()));
        }
        if checksum.is_some() && !matches!(&paths[..], [only] if remote::is_remote(only)) {
            return Err(refused("--checksum is for one source, which is a URL".into()));
        }
        let source = |written: &String| {
            let (scope, path) = Scope::of(written, &excludes, copy.keeps_parents).map_err(refused)?;
            Ok(Source { path, scope, may_be_absent: has_wildcard(written) })
        };
        let sources = paths.iter().map(source).collect::<Result<Vec<_>>>()?;
        let written = state.expand(&copy.destination)?;
        let may_rename = !matches!(written.rsplit('/').next(), Some("" | "." | ".."));
        let destination = state.absolute(&written);
        let overrides = self.overrides(state, copy).await?;

        let mut key = Key::new("COPY");
        key.add(&destination).add([may_rename, copy.keeps_parents].map(u8::from)).add_all(&excludes);
        key.add(format!("{overrides:?}"));
        // Blocking work cannot be dropped, so it looks to see whether this has been.
        let wanted = Arc::new(());
        let mut bundle = Bundle::new(overrides, Arc::downgrade(&wanted)).map_err(local)?;
        for (name, body) in &copy.inline {
            let body = state.expand(body)?;
            key.add(name).add(&body);
            let content =
                Content::File { size_bytes: body.len() as u64, data: &mut body.as_bytes(), identity: None };
            bundle.add_source(Path::new(name), Attributes::new(0o644), content).map_err(local)?;
        }

        let bundle = if let Some(origin) = self.files_of(copy.from.as_ref()).await? {
            key.add_all(&origin.layers).add_all(&paths);
            if self.reuse(state, &key).await? {
                return Ok(());
            }
            self.gather_from(&origin, sources, bundle).await?.finish(may_rename).map_err(local)?
        } else {
            let (context, extracts) = (self.context.clone(), copy.unpacks.unwrap_or(copy.is_add));
            let options = remote::Options {
                checksum,
                keeps_git_dir: copy.keeps_git_dir,
                unpacks: copy.unpacks == Some(true),
            };
            let gather = move || {
                for Source { path, scope, may_be_absent } in sources {
                    bundle.begin_source(scope);
                    if remote::is_remote(&path) {
                        remote::add(&path, &options, &mut bundle)?;
                    } else {
                        context.add(&path, may_be_absent, extracts, &mut bundle)?;
                    }
                }
                bundle.finish(may_rename)
            };
            let bundle = blocking(gather).await?;
            key.add(bundle.digest.to_hex());
            if self.reuse(state, &key).await? {
                return Ok(());
            }
            bundle
        };
        let sandbox = self.resources.start(&state.snapshot, Create::default()).await?;
        install(&sandbox, bundle, destination).await.map_err(blame_path)?;
        state.snapshot = self.resources.commit(&sandbox, &state.snapshot, &key).await?;
        Ok(())
    }

    async fn overrides(&mut self, state: &State, copy: &Transfer) -> Result<Overrides> {
        let mut overrides = Overrides::default();
        if let Some(chmod) = &copy.chmod {
            overrides.mode = Some(Mode::parse(&state.expand(chmod)?).map_err(refused)?);
        }
        if let Some(chown) = &copy.chown {
            let spec = state.expand(chown)?;
            let (user, group) = spec.split_once(':').unwrap_or((&spec, ""));
            let (uid, own_gid) = match user.parse() {
                Ok(uid) => (uid, uid),
                Err(_) => self.look_up(state, "/etc/passwd", user, 3).await?,
            };
            let gid = match group.parse() {
                Ok(gid) => gid,
                Err(_) if group.is_empty() => own_gid,
                Err(_) => self.look_up(state, "/etc/group", group, 2).await?.0,
            };
            overrides.owner = Some((uid, gid));
        }
        Ok(overrides)
    }

    /// The id of `name` in one of the image's databases, and the group id in that line's `gid_field`.
    async fn look_up(
        &mut self,
        state: &State,
        database: &str,
        name: &str,
        gid_field: usize,
    ) -> Result<(u32, u32)> {
        let sandbox = self.resources.start(&state.snapshot, Create::default()).await?;
        let lines = match sandbox.read_file(database).await {
            Err(error) if error.errno() == Some(ENOENT) => Vec::new(),
            lines => lines?,
        };
        self.resources.stop_sandbox().await?;
        let ids = String::from_utf8_lossy(&lines).lines().find_map(|line| {
            let fields: Vec<_> = line.trim().split(':').collect();
            let id = |index: usize| fields.get(index)?.parse().ok();
            (fields[0] == name).then(|| id(2).zip(id(gid_field)))?
        });
        ids.or((name == "root").then_some((0, 0))).ok_or_else(|| {
            refused(format!("--chown: '{name:.64}' is neither in the image's {database} nor a number"))
        })
    }

    pub(super) async fn gather_from(
        &mut self,
        origin: &Snapshot,
        sources: Vec<Source>,
        mut bundle: Bundle,
    ) -> Result<Bundle> {
        let sandbox = self.resources.start(origin, Create::default()).await?;
        for Source { path, scope, may_be_absent } in sources {
            let selection = Selection::new(&path).map_err(refused)?;
            bundle.begin_source(scope);
            match download(&sandbox, &selection.download).await {
                Ok(tar) => {
                    bundle = blocking(move || selection.add(tar, &mut bundle).map(|()| bundle)).await?
                }
                Err(error) if error.errno() == Some(ENOENT) && may_be_absent => {}
                Err(error) => return Err(blame_path(error)),
            }
        }
        self.resources.stop_sandbox().await?;
        Ok(bundle)
    }
}

/// Gives the whole tar in a temporary file.
pub async fn download(sandbox: &Sandbox, path: &Path) -> Result<NamedTempFile> {
    let request = Download {
        name: None,
        sandbox: sandbox.id().to_owned(),
        path: path.to_string_lossy().into(),
        user: None,
        keep_all: true,
    };
    let call = sandbox.client().call(request).await?;
    let file = NamedTempFile::new().map_err(local)?;
    let mut spool = tokio::fs::File::from_std(file.reopen().map_err(local)?);
    let mut room_bytes = dsec_archive::MAX_BYTES;
    while let Some(Chunk { data, .. }) = call.next_item().await? {
        let too_large = || refused(format!("{path:?} is over {} bytes", dsec_archive::MAX_BYTES));
        room_bytes = room_bytes.checked_sub(data.len() as u64).ok_or_else(too_large)?;
        spool.write_all(&data).await.map_err(local)?;
    }
    spool.flush().await.map_err(local).map(|()| file)
}

pub async fn install(sandbox: &Sandbox, mut bundle: Finished, path: String) -> Result<()> {
    let (id, into_folder) = (sandbox.id().to_owned(), bundle.is_lone_file);
    let call = sandbox
        .client()
        .call(Upload {
            sandbox: id,
            path,
            user: Some(ROOT.into()),
            into_folder,
            keep_owners: true,
            ..Upload::default()
        })
        .await?;
    transfer::send::<Done>(&call, "the temporary file", move |out| io::copy(&mut bundle.tar, out).map(drop))
        .await?;
    Ok(())
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Fault::internal)?.map_err(local)
}

pub fn local(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::InvalidData => refused(error.to_string()),
        _ => Fault::file("cannot gather the sources", &error).by_caller().into(),
    }
}
