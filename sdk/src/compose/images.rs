//! Finds, pulls or builds each service's image.

use std::collections::BTreeMap;
use std::pin::Pin;

use dsec_proto::Fault;
use dsec_proto::message::{FindImage, ImageInfo, NetworkRule, Pull};

use super::build::{Context, Recipe};
use super::service::Service;
use crate::build::{BuildArgs, BuildEvent, same_image, unless_cancelled};
use crate::{BuildFailure, Client, Error, ErrorKind, Result};

/// One for each of `services`.
pub async fn provide(
    client: &Client,
    services: &[Service<'_>],
    rules: &[NetworkRule],
    observe: &mut (dyn FnMut(BuildEvent) + Send),
    cancel: Pin<&mut (dyn Future<Output = ()> + Send)>,
) -> Result<Vec<ImageInfo>> {
    let mut images =
        Images { client, rules, observe, cancel, by_service: BTreeMap::new(), by_name: BTreeMap::new() };
    // A service without a build may name the image of one that has.
    let (built, others): (Vec<_>, Vec<_>) = services.iter().partition(|service| service.recipe.is_some());
    for service in built.into_iter().chain(others) {
        let image = images.of(service, services).await.map_err(|error| about(service, error))?;
        images.by_service.insert(&service.name, image);
    }
    Ok(services.iter().map(|service| images.by_service[service.name.as_str()].clone()).collect())
}

/// Has an error name the service, and where it was defined.
pub fn about(service: &Service, mut error: Error) -> Error {
    let place = format!("{}: service '{:.64}'", service.field.node.place, service.name);
    error.fault = Fault { message: format!("{place}: {}", error.fault), ..error.fault };
    error.build =
        error.build.map(|failure| BuildFailure { service: Some(service.name.clone()), ..*failure }.into());
    error
}

struct Images<'a> {
    client: &'a Client,
    rules: &'a [NetworkRule],
    observe: &'a mut (dyn FnMut(BuildEvent) + Send),
    cancel: Pin<&'a mut (dyn Future<Output = ()> + Send)>,
    by_service: BTreeMap<&'a str, ImageInfo>,
    /// The names that the files give to what they build. These stay out of the store, which other projects share.
    by_name: BTreeMap<String, ImageInfo>,
}

impl Images<'_> {
    async fn of(&mut self, service: &Service<'_>, all: &[Service<'_>]) -> Result<ImageInfo> {
        let name = service.image.unwrap_or_default();
        // An image is looked up once, so one service's `pull_policy: always` holds for all that name it.
        let mut namesakes = all.iter().filter(|it| it.image.map(same_image) == Some(same_image(name)));
        let pull =
            if namesakes.any(|it| it.pull == Some(Pull::Always)) { Some(Pull::Always) } else { service.pull };
        let Some(recipe) = &service.recipe else {
            return self.find(name, pull.unwrap_or(Pull::IfMissing)).await;
        };
        if let Some(pull) = service.pull.and(pull).filter(|_| service.image.is_some()) {
            match self.find(name, pull).await {
                Err(error) if error.kind() == ErrorKind::ImageNotFound => {}
                found => return found,
            }
        }
        let args = self.with_contexts(recipe, all).await?;
        let rules = self.rules.iter().filter(|_| recipe.has_network);
        let image =
            self.build(rules.fold(args, |args, rule| args.network_rule(&rule.target, rule.allow))).await?;
        let names = service.image.into_iter().chain(recipe.tags.iter().map(String::as_str));
        self.by_name.extend(names.map(|name| (same_image(name).into(), image.clone())));
        Ok(image)
    }

    async fn find(&mut self, name: &str, pull: Pull) -> Result<ImageInfo> {
        if let Some(known) = self.by_name.get(same_image(name)) {
            return Ok(known.clone());
        }
        let find = self.client.ask::<ImageInfo>(FindImage { name: name.into(), pull });
        let found = unless_cancelled(&mut self.cancel, find).await?;
        self.by_name.insert(same_image(name).into(), found.clone());
        Ok(found)
    }

    async fn with_contexts(&mut self, recipe: &Recipe<'_>, all: &[Service<'_>]) -> Result<BuildArgs> {
        let mut args = self
            .by_name
            .iter()
            .fold(recipe.args.clone(), |args, (name, image)| args.alias(name, &image.name));
        for (name, context) in &recipe.contexts {
            let image = match context {
                Context::Image(image) => (*image).to_owned(),
                Context::Service(other) => match self.by_service.get(other) {
                    Some(built) => built.name.clone(),
                    None => all
                        .iter()
                        .find(|it| it.name == *other)
                        .and_then(|it| it.image)
                        .unwrap_or_default()
                        .into(),
                },
                Context::Folder(path) => {
                    self.build(BuildArgs::named_by_content(path).dockerfile_text("FROM scratch\nCOPY . /"))
                        .await?
                        .name
                }
            };
            args = args.alias(name, &image);
        }
        Ok(args)
    }

    async fn build(&mut self, args: BuildArgs) -> Result<ImageInfo> {
        self.client.build(args, self.observe, &mut self.cancel).await
    }
}
