//! Compose files, as a request for a group. The node knows nothing of them.
//!
//! ```text
//! text ─ yaml ─▶ nodes ─ load, merge ─▶ one tree ─ service, networks ─▶ project ─ images, volumes ─▶ Create
//! ```
//!
//! Only the last step talks to the node, so a file that is wrong costs nothing there.

mod args;
mod build;
mod env_file;
mod field;
mod images;
mod limits;
mod load;
mod merge;
mod mounts;
mod networks;
mod node;
mod process;
mod project;
mod service;
mod system;
mod variables;
mod volumes;
mod words;
mod yaml;

use std::pin::pin;

pub use args::ComposeArgs;
use dsec_proto::Fault;
use dsec_proto::message::Create;
use project::Project;

use crate::build::volumes::Image;
use crate::build::{take_turn, unless_cancelled};
use crate::{BuildEvent, Client, Group, Result};

/// Health checks often allow minutes, which is longer than a plain create is given.
const DEFAULT_TIMEOUT_S: f64 = 600.0;

impl ComposeArgs {
    /// Reads the files and their Dockerfiles, without a node. Gives a warning for each key that would not be in force.
    pub fn check(&self) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        let tree = load::load(self, &mut warnings)?;
        for service in Project::read(&tree, &self.profiles, &mut warnings)?.services {
            let checked = service.recipe.as_ref().map_or(Ok(()), |recipe| recipe.args.check());
            checked.map_err(|error| images::about(&service, error))?;
        }
        Ok(warnings)
    }
}

impl Client {
    /// Builds or pulls the images of a Compose project, starts its services in order, and returns once all are up and
    /// healthy. If one is not, this is [`StartFailed`](crate::ErrorKind::StartFailed), and nothing is left.
    ///
    /// `observe` and `cancel` are as for [`Self::build_image`].
    pub async fn run_compose(
        &self,
        args: ComposeArgs,
        observe: impl FnMut(BuildEvent) + Send,
        cancel: impl Future<Output = ()> + Send,
    ) -> Result<Group> {
        let mut cancel = pin!(cancel);
        let (request, warnings) = self.prepare_compose(args, observe, &mut cancel).await?;
        let mut info = unless_cancelled(cancel, self.create_one(request)).await?;
        info.warnings.extend(warnings);
        Ok(Group::new(self, info))
    }

    /// All of [`Self::run_compose`] but the create. Gives that request, and the warnings.
    #[doc(hidden)]
    pub async fn prepare_compose(
        &self,
        args: ComposeArgs,
        mut observe: impl FnMut(BuildEvent) + Send,
        cancel: impl Future<Output = ()> + Send,
    ) -> Result<(Create, Vec<String>)> {
        let (mut warnings, inputs) = (Vec::new(), args.clone());
        let load = move || load::load(&inputs, &mut warnings).map(|tree| (tree, warnings));
        let (tree, mut warnings) = tokio::task::spawn_blocking(load).await.map_err(Fault::internal)??;
        let Project { services, mut layout } = Project::read(&tree, &args.profiles, &mut warnings)?;

        let rules = args.build_network_rules.as_ref().unwrap_or(&args.request.network_rules);
        let mut cancel = pin!(cancel);
        let images = images::provide(self, &services, rules, &mut observe, cancel.as_mut()).await?;
        let gather = Image::gather(volumes::assign(&mut layout, &services, &images));
        let volumes = unless_cancelled(&mut cancel, gather).await?;
        let _turn = take_turn(volumes.name.clone(), &mut cancel).await?;
        let request = Create {
            image: volumes.store(self, cancel).await?,
            layout: Some(layout.into()),
            timeout_s: args.request.timeout_s.or(Some(DEFAULT_TIMEOUT_S)),
            ..args.request
        };
        Ok((request, warnings))
    }
}
