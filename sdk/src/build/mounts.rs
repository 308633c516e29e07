//! `RUN --mount`. What is mounted is first copied to a place in the step's sandbox that no layer gets.

use std::path::Path;
use std::sync::Arc;

use dsec_proto::message::{Done, Exec, MountPoint, Pair, RemoveFile};

use super::bundle::{Attributes, Bundle, Content, Finished, Overrides};
use super::copy::{ROOT, Source, blocking, install, local};
use super::key::Key;
use super::mount_spec::{Kind, MountFlag, MountSpec};
use super::pattern::{Scope, clean, literal};
use super::resources::{Resources, Snapshot};
use super::state::State;
use super::{Builder, refused};
use crate::error::Result;
use crate::sandbox::Sandbox;

/// It is removed before the step is packed.
const ON_DISK: &str = "/.dsec-mounts";
/// No pack reads this.
const IN_MEMORY: &str = "/dev/.dsec-secret";

/// In the place of a stage's files or of a cache: the file or the folder itself, with its own owner and mode.
const COPY: &str = "copy";

/// BuildKit's own limit.
const MAX_SECRET_BYTES: usize = 500 << 10;

/// A step's mounts, on their way to its sandbox.
#[derive(Default)]
pub struct Mounts {
    points: Vec<MountPoint>,
    env_files: Vec<Pair>,
    /// Each with where it goes.
    ready: Vec<(String, Finished)>,
    /// What is read only if the step has to run.
    later: Vec<(String, MountSpec, Option<Snapshot>)>,
    /// Where each cache is that the step may change, and its key.
    caches: Vec<(String, Key)>,
    /// Blocking work cannot be dropped, so it looks to see whether this has been.
    wanted: Arc<()>,
}

impl Mounts {
    pub fn add_to(&self, exec: &mut Exec) {
        exec.mounts = Some(self.points.clone()).filter(|points| !points.is_empty());
        exec.env_files = Some(self.env_files.clone()).filter(|files| !files.is_empty());
    }

    pub async fn copy_into(&mut self, sandbox: &Sandbox) -> Result<()> {
        for (place, bundle) in std::mem::take(&mut self.ready) {
            install(sandbox, bundle, place).await?;
        }
        Ok(())
    }

    /// Saves the caches, and removes what was copied in.
    pub async fn clear(&self, sandbox: &Sandbox, resources: &mut Resources) -> Result<()> {
        for (place, cache) in &self.caches {
            resources.save_cache_mount(sandbox, cache, place).await?;
        }
        // A node that is too old for mounts has ignored them, and refuses this.
        if !self.points.is_empty() || !self.env_files.is_empty() {
            let request = RemoveFile {
                sandbox: sandbox.id().to_owned(),
                path: ON_DISK.into(),
                user: Some(ROOT.into()),
            };
            resources.client().ask::<Done>(request).await?;
        }
        Ok(())
    }

    fn bundle(&self) -> Result<Bundle> {
        Bundle::new(Overrides::default(), Arc::downgrade(&self.wanted)).map_err(local)
    }

    /// Each copy has an owner and a mode of its own.
    fn add_secret(&mut self, value: &[u8], mode: u32, owner: (u64, u64)) -> Result<String> {
        let mut bundle = self.bundle()?;
        let pack = || {
            let content =
                Content::File { size_bytes: value.len() as u64, data: &mut { value }, identity: None };
            bundle.add_source(Path::new("secret"), Attributes { owner, ..Attributes::new(mode) }, content)?;
            bundle.finish(true)
        };
        let path = format!("{IN_MEMORY}-{}", self.ready.len());
        self.ready.push((path.clone(), pack().map_err(local)?));
        Ok(path)
    }
}

impl Builder<'_> {
    /// Adds to `key` all that a step's result depends on. That is never a secret, or what a cache holds.
    pub(super) async fn plan_mounts(
        &mut self,
        state: &State,
        flags: &[MountFlag],
        key: &mut Key,
    ) -> Result<Mounts> {
        let mut mounts = Mounts::default();
        for (index, flag) in flags.iter().enumerate() {
            let spec = flag.expand(|word| state.try_expand(word)).map_err(refused)?;
            key.add(format!("{spec:?}"));
            let (target, place) =
                (spec.target.as_ref().map(|target| state.absolute(target)), format!("{ON_DISK}/{index}"));
            let read_only = spec.read_only.unwrap_or(spec.kind == Kind::Bind);
            let point = MountPoint {
                source: Some(place.clone()),
                target: target.clone().unwrap_or_default(),
                read_only,
                size_bytes: spec.size_bytes,
                ..MountPoint::default()
            };
            let origin = self.files_of(flag.from()).await?;
            key.add_all(origin.iter().flat_map(|origin| &origin.layers));
            match spec.kind {
                Kind::Ssh => {}
                Kind::Secret => self.plan_secret(&mut mounts, spec, target)?,
                Kind::Tmpfs => mounts.points.push(MountPoint { source: None, ..point }),
                Kind::Bind if origin.is_none() => {
                    let (context, mut bundle) = (self.context.clone(), mounts.bundle()?);
                    let source = literal(spec.source.as_deref().unwrap_or_default());
                    let bundle = blocking(move || {
                        context.add(&source, false, false, &mut bundle).and_then(|()| bundle.finish(true))
                    })
                    .await?;
                    key.add(bundle.digest.to_hex());
                    mounts.ready.push((place, bundle));
                    mounts.points.push(point);
                }
                Kind::Bind => {
                    mounts.points.push(MountPoint { source: Some(format!("{place}/{COPY}")), ..point });
                    mounts.later.push((place, spec, origin));
                }
                Kind::Cache => {
                    let id = spec.id.clone().unwrap_or_else(|| {
                        clean(spec.target.as_deref().unwrap_or_default()).display().to_string()
                    });
                    let mut cache = Key::new("cache mount");
                    cache.add(&id).add(format!("{:?}", (spec.mode, spec.owner, &spec.source)));
                    cache.add_all(origin.iter().flat_map(|origin| &origin.layers));
                    let place = format!("{ON_DISK}/{}", cache.to_hex());
                    mounts.points.push(MountPoint { source: Some(format!("{place}/{COPY}")), ..point });
                    if mounts.caches.iter().all(|(other, _)| *other != place) {
                        mounts.later.push((place.clone(), spec, origin));
                        mounts.caches.push((place, cache));
                    }
                }
            }
        }
        Ok(mounts)
    }

    fn plan_secret(&self, mounts: &mut Mounts, spec: MountSpec, target: Option<String>) -> Result<()> {
        let last_name = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
        let id = spec.source.or(spec.id).or(target.as_deref().map(last_name)).unwrap_or_default();
        let value = match self.args.secrets.0.get(&id) {
            Some(value) if value.len() <= MAX_SECRET_BYTES => value,
            Some(_) => {
                return Err(refused(format!("the secret '{id:.64}' is over {MAX_SECRET_BYTES} bytes")));
            }
            None if spec.is_required => {
                return Err(refused(format!("the build was given no secret '{id:.64}'")));
            }
            None => return Ok(()),
        };
        if let Some(target) =
            target.or_else(|| spec.env.is_none().then(|| format!("/run/secrets/{}", last_name(&id))))
        {
            let source = Some(mounts.add_secret(value, spec.mode.unwrap_or(0o400), spec.owner)?);
            mounts.points.push(MountPoint { source, target, read_only: true, ..MountPoint::default() });
        }
        if let Some(name) = spec.env {
            let path = mounts.add_secret(value, 0o444, (0, 0))?;
            mounts.env_files.push(Pair::new(name, path));
        }
        Ok(())
    }

    /// Reads the stages, images and caches that are to be mounted. Each takes a sandbox, so it comes before the step's.
    pub(super) async fn gather_mounts(&mut self, mounts: &mut Mounts) -> Result<()> {
        for (place, spec, origin) in std::mem::take(&mut mounts.later) {
            let saved = match mounts.caches.iter().find(|(own, _)| *own == place) {
                Some((_, cache)) => self.resources.cache_mount(cache, self.args.no_cache).await?,
                None => None,
            };
            let saved = saved.map(|saved| (saved, format!("{place}/{COPY}")));
            let named = origin.map(|origin| (origin, literal(spec.source.as_deref().unwrap_or_default())));
            let mut bundle = mounts.bundle()?;
            if let Some((files, path)) = saved.or(named) {
                let source = Source { path, scope: Scope::under(COPY), may_be_absent: false };
                bundle = self.gather_from(&files, vec![source], bundle).await?;
            } else {
                let empty = Attributes { owner: spec.owner, ..Attributes::new(spec.mode.unwrap_or(0o755)) };
                bundle.add(Path::new(COPY), empty, Content::Folder).map_err(local)?;
            }
            mounts.ready.push((place, bundle.finish(false).map_err(local)?));
        }
        Ok(())
    }
}
