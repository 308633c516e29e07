//! Adding layers and names to the store.

mod assemble;
mod checkpoints;
mod compose;
mod copy;
mod disks;
mod draft;
mod notes;
mod packs;

use std::io::Read;
use std::time::{SystemTime, UNIX_EPOCH};

use self::assemble::Notes;
pub use self::checkpoints::{Checkpoint, CheckpointDraft, CheckpointPart};
pub use self::copy::Copied;
use self::draft::Draft;
use super::{Collected, Store};
use crate::blob::Blob;
use crate::error::IoResultExt;
use crate::limits::check_layers;
use crate::name::{ImageId, SCRATCH};
use crate::notation::Notation;
use crate::objects::{IMAGES, Object};
use crate::oci::archive::{Archive, Format};
use crate::oci::{Registries, Repository, Reuse, private};
use crate::window::Window;
use crate::{Config, Error, Image, Layer, Limit, archive, convert, disk, record};

/// An image with this label counts as packed, so that no other project sees it.
const PRIVATE_LABEL: &str = "dsec.private";

impl Store {
    /// Makes an image, in place of any of that name, from a root tar, a `docker save` archive, the tar of an
    /// OCI layout, a raw disk or a qcow2 (plain, gzip or zstd). The defaults in `config` go over the archive's own.
    ///
    /// Nothing is published unless `tar` reaches a clean end of input.
    pub fn import(&self, project: &str, name: &str, tar: impl Read, config: Config) -> Result<Image, Error> {
        self.publish(project, name, false, |draft| {
            let (start, plain) = archive::peek(archive::decompress(tar)?)?;
            if !archive::is_header(&start)
                && let Some(format) = disk::source::Format::of(&start)?
            {
                return Ok((vec![draft.import_disk(format, plain)?], config));
            }
            let (file, layer, tree) = draft.write(|out| convert::copy_files(plain, Notation::Root, out))?;
            let Some(format) = Format::of(&tree) else { return Ok((vec![draft.add(file, layer)?], config)) };

            let spool = Object::File(file.file().try_clone().during("open", file.path())?);
            let spool = Blob::open(spool, file.path().into(), &layer.digest)?;
            let (mut recipe, tars) = Archive { spool: &spool, tree }.image(format, name)?;
            let open = |index: usize| Ok(Window::new(&spool).into_reader(tars[index].clone()));
            let layers =
                draft.assemble(&Notes::new(project, None)?, &recipe.diff_ids, Reuse::IfIntact, open)?;
            recipe.config.override_defaults(config);
            Ok((layers, recipe.config))
        })
    }

    /// Pulls an image from its registry, in place of any of that name. Only new layers are downloaded.
    ///
    /// This runs a Tokio runtime of its own, so it must not be called from within one.
    pub fn pull(
        &self,
        project: &str,
        name: &str,
        registries: &Registries,
        reuse: Reuse,
    ) -> Result<Image, Error> {
        self.publish(project, name, false, |draft| {
            let (repository, recipe) = Repository::open(name, registries)?;
            let notes = Notes::new(project, registries.audience(&recipe.config))?;
            let layers = draft.assemble(&notes, &recipe.diff_ids, reuse, |index| repository.layer(index))?;
            Ok((layers, recipe.config))
        })
    }

    /// Makes an image of `below` and one more layer. A long chain of such layers is merged.
    ///
    /// `tar` is trusted: it is in overlayfs's own notation, with whiteouts as character devices 0:0 and the
    /// xattrs `trusted.overlay.opaque` and `.redirect`.
    pub fn add_layer(
        &self,
        project: &str,
        name: &str,
        below: &[Layer],
        tar: impl Read,
        config: Config,
    ) -> Result<Image, Error> {
        self.publish(project, name, true, |draft| Ok((draft.add_over(below, tar, true)?, config)))
    }

    /// Gives the layers of `source` another name. Without `config`, it keeps that of `source`, and is as
    /// private as that.
    pub fn tag(
        &self,
        project: &str,
        source: &str,
        name: &str,
        config: Option<Config>,
    ) -> Result<Image, Error> {
        let source = self.find(project, source)?;
        let is_packed = source.is_packed && config.is_none();
        let mut config = config.unwrap_or_else(|| source.config.clone());
        private::inherit(&mut config, &source.config);
        self.publish(project, name, is_packed, |draft| {
            draft.keep(&source.layers).map(|()| (source.layers, config))
        })
    }

    /// Makes a packed image of layers that are in the store already, and that are known to stack.
    pub fn name_layers(
        &self,
        project: &str,
        name: &str,
        layers: Vec<Layer>,
        config: Config,
    ) -> Result<Image, Error> {
        self.publish(project, name, true, |draft| draft.keep(&layers).map(|()| (layers, config)))
    }

    /// The record comes last, so the name never leads to a part of an image.
    fn publish(
        &self,
        project: &str,
        name: &str,
        is_packed: bool,
        make: impl FnOnce(&Draft) -> Result<(Vec<Layer>, Config), Error>,
    ) -> Result<Image, Error> {
        let id = ImageId::new(project, name)?;
        if id.name() == SCRATCH {
            let rule = "it stands for the image with no layers";
            return Err(Error::InvalidName { what: "image", name: SCRATCH.into(), rule });
        }
        let key = id.key(IMAGES);
        if self.objects.remove_abandoned()? {
            self.sweep_or_warn();
        }

        let (draft, mut replaces) = (Draft::new(self), false);
        let published = make(&draft).and_then(|(layers, config)| {
            check_layers(layers.len())?;
            Limit::ConfigBytes.check(record::encode(&config).len())?;
            let created_unix_s = UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs());
            let is_packed = is_packed || config.labels.contains_key(PRIVATE_LABEL);
            let ttl_ms = self.ttl.map(|ttl| ttl.as_micros().div_ceil(1000).try_into().unwrap_or(u64::MAX));
            let image = Image { name: id.name().into(), layers, config, created_unix_s, is_packed, ttl_ms };
            replaces = self.objects.exists(&key)?;
            draft.write_record(&key, &image)?;
            // A node that is removing the name's last image may have taken this one for that.
            self.wait_out_removals(&id)?;
            if !self.objects.exists(&key)? {
                replaces = true;
                draft.write_record(&key, &image)?;
            }
            image.expires(None).map_or(Ok(()), |due| self.schedule(&id, due)).map(|()| image)
        });
        // A sweep reads every record, so it runs only when a layer may have lost its last name.
        let claimed = draft.release();
        if replaces || (claimed && published.is_err()) {
            self.sweep_or_warn();
        }
        published
    }

    /// Removes all that has expired, and frees the layers that nothing needs and what was derived from them.
    pub fn collect_all_garbage(&self) -> Result<Collected, Error> {
        self.remove_expired_checkpoints()?;
        let mut collected = self.collect_garbage()?;
        // After a sweep, which has put every name on the schedule.
        collected = collected + self.expire(SystemTime::now())?.collected;
        self.forget_conversions()?;
        if self.forget_compositions()? {
            collected = collected + self.collect_garbage()?;
        }
        Ok(collected)
    }

    /// A sweep, and another for the fix-ups of the compositions that have lost a layer to it.
    pub(super) fn free_unnamed(&self, now: SystemTime) -> Result<Collected, Error> {
        let collected = self.sweep(now)?;
        if collected.layers == 0 {
            return Ok(collected);
        }
        self.forget_merges()?;
        Ok(if self.forget_compositions()? { collected + self.sweep(now)? } else { collected })
    }
}
