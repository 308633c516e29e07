//! The images and registries that one caller has.

use std::sync::Arc;
use std::time::SystemTime;

use dsec_image::store::{Filter, Listed};
use dsec_image::{Config, Error, Image, Registries, Reuse, Store};
use dsec_proto::link::Call;
use dsec_proto::project;
use dsec_proto::schema::Protocol;

/// Who asks for an image.
#[derive(Clone, Copy, Debug)]
pub struct Requester<'a> {
    pub project: &'a str,
    /// Neither a worker nor a project's token, though those may be of the operator's project too.
    pub is_operator: bool,
}

impl<'a> Requester<'a> {
    pub fn of(call: &'a Call<impl Protocol>) -> Self {
        Self { project: project::of(call), is_operator: call.project.is_none() }
    }
}

/// The store, less the private images that the caller may not use. Every call blocks.
#[derive(Clone, Debug)]
pub struct View {
    pub store: Store,
    pub project: String,
    pub registries: Arc<Registries>,
}

impl View {
    pub fn find(&self, name: &str) -> Result<Image, Error> {
        let image = self.store.find(&self.project, name)?;
        if self.shows(&image) {
            return Ok(image);
        }
        self.check_own(name)?;
        Err(Error::ImageNotFound { project: self.project.clone(), name: name.into() })
    }

    pub fn list(&self) -> Result<Vec<Listed>, Error> {
        let all = self.store.list(&self.project, SystemTime::now())?;
        Ok(all.into_iter().filter(|it| self.shows(&it.image)).collect())
    }

    pub fn prune(&self, filter: &Filter, is_dry_run: bool) -> Result<Vec<Listed>, Error> {
        let mut images = self.store.prunable(&self.project, filter, SystemTime::now())?;
        images.retain(|it| self.shows(&it.image));
        if is_dry_run { Ok(images) } else { self.store.prune(&self.project, &images, filter) }
    }

    pub fn tag(&self, source: &str, name: &str, config: Option<Config>) -> Result<Image, Error> {
        self.find(source)?;
        self.store.tag(&self.project, source, name, config)
    }

    pub fn pull(&self, name: &str, reuse: Reuse) -> Result<Image, Error> {
        self.check_own(name)?;
        self.store.pull(&self.project, name, &self.registries, reuse)
    }

    /// A private image of the caller's own project is refused, so that no pull replaces it. Another's is absent.
    fn check_own(&self, name: &str) -> Result<(), Error> {
        let own = self.store.image(&self.project, name);
        own.map_or(Ok(()), |image| self.registries.check_use(name, &image.config))
    }

    fn shows(&self, image: &Image) -> bool {
        self.registries.check_use(&image.name, &image.config).is_ok()
    }
}
