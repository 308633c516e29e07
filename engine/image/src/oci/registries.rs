//! Where a name is pulled from, and what a caller may pull. This does no I/O.

use std::slice;

use reqwest::Url;

use super::private;
use super::reference::{HUB, Prefix, Reference, Version};
use crate::{Config, Error};

const ALLOWED: &str = "`registries.allowed` in the node's configuration";
pub(super) const ALLOWED_WITH_CREDENTIALS: &str =
    "`registries.allowed_with_credentials` in the node's configuration";

/// The registries as one kind of caller has them: the operator, or else workers and projects' tokens.
#[derive(Clone, Debug)]
pub struct Registries {
    /// What stands in for Docker Hub, or what is wrong with that setting.
    default: Result<Option<Prefix>, String>,
    /// The operator has none.
    rules: Option<Rules>,
}

#[derive(Clone, Debug)]
struct Rules {
    anonymous: Vec<Prefix>,
    with_credentials: Vec<Prefix>,
}

impl Registries {
    /// The operator's, from `DSEC_REGISTRY`: `host[:port][/prefix]` or `none`. Unset, it is Docker Hub.
    pub fn from_env() -> Self {
        Self::new(&std::env::var_os("DSEC_REGISTRY").unwrap_or_default().to_string_lossy())
    }

    pub fn new(default: &str) -> Self {
        let default = match default {
            "" => Ok(Some(Prefix::hub())),
            "none" => Ok(None),
            registry => registry.parse().map(Some).map_err(|why| format!("in DSEC_REGISTRY, {why}")),
        };
        Self { default, rules: None }
    }

    /// For callers who may pull only from these. Without `anonymous`, that is the default registry.
    pub fn confined(&self, anonymous: Option<&[Prefix]>, with_credentials: &[Prefix]) -> Self {
        let anonymous = anonymous.or(self.default().map(slice::from_ref)).unwrap_or_default().to_vec();
        let rules = Rules { anonymous, with_credentials: with_credentials.to_vec() };
        Self { default: self.default.clone(), rules: Some(rules) }
    }

    /// Whether an image that the store lacks is pulled without being asked for.
    pub fn pulls_implicitly(&self) -> bool {
        self.default != Ok(None)
    }

    /// Fails if no registry may be asked for `name`.
    pub fn check_pull(&self, name: &str) -> Result<(), Error> {
        self.locate(name).map(drop)
    }

    /// An image that took the node's credentials is only for those who may use them for it.
    pub fn check_use(&self, name: &str, config: &Config) -> Result<(), Error> {
        let is_allowed = |source: &str| source.parse().is_ok_and(|source| self.lends_credentials(&source));
        match private::sources(config).find(|source| self.rules.is_some() && !is_allowed(source)) {
            Some(source) => {
                let why =
                    format!("it is private, and {ALLOWED_WITH_CREDENTIALS} does not list {source:.256}");
                Err(Error::PullForbidden { name: name.into(), why })
            }
            None => Ok(()),
        }
    }

    /// For whom an image that this caller has pulled is, unless for all of its project.
    pub(crate) fn audience(&self, config: &Config) -> Option<&'static str> {
        private::sources(config).next().map(|_| if self.rules.is_some() { "lent" } else { "operator" })
    }

    /// The repositories that may have `name`, in the order in which to ask them. There is at least one.
    pub(super) fn locate(&self, name: &str) -> Result<(Vec<Prefix>, Version), Error> {
        let absent = |why: &str| Error::NotInRegistry { name: name.into(), why: why.into() };
        let Reference { host, path, version } =
            name.parse().map_err(|why| absent(&format!("it is not a name in a registry: {why}")))?;
        let official = with_library(&path);
        let mut places = match (host, &self.default) {
            (Some(host), _) if host != HUB => vec![Prefix { host, path }],
            (_, Err(why)) => return Err(absent(why)),
            // As Docker does with a mirror.
            (Some(_), Ok(mirror)) => {
                mirror.iter().chain([&Prefix::hub()]).map(|it| it.join(&official)).collect()
            }
            (None, Ok(None)) => return Err(absent("the name has no host, and DSEC_REGISTRY is none")),
            (None, Ok(Some(hub))) if *hub == Prefix::hub() => vec![hub.join(&official)],
            // It may be a registry of the team's own, or a mirror.
            (None, Ok(Some(default))) => vec![default.join(&path), default.join(&official)],
        };
        places.dedup();
        if !self.allows(&places[0]) {
            let why = format!(
                "workers and projects may pull only what the operator allows, and {ALLOWED} does not list {}",
                places[0]
            );
            return Err(Error::PullForbidden { name: name.into(), why });
        }
        places.retain(|place| self.allows(place));
        Ok((places, version))
    }

    pub(super) fn lends_credentials(&self, repository: &Prefix) -> bool {
        self.rules.as_ref().is_none_or(|rules| self.lists(&rules.with_credentials, repository))
    }

    /// Checks another host that a registry sends the node to, for a download or a token.
    ///
    /// A certificate for a name shows that the host is no bare service of the node's own network.
    pub(super) fn check_referral(&self, url: &Url) -> Result<(), String> {
        let Some(rules) = &self.rules else { return Ok(()) };
        let is_named = url.domain().is_some_and(|name| name.trim_end_matches('.').contains('.'));
        let is_listed =
            rules.anonymous.iter().chain(&rules.with_credentials).any(|it| it.host == url.authority());
        if is_listed || (is_named && url.scheme() == "https") {
            return Ok(());
        }
        Err(format!("the registry sends the node to {:.256}, which {ALLOWED} does not list", url.authority()))
    }

    fn default(&self) -> Option<&Prefix> {
        self.default.as_ref().ok()?.as_ref()
    }

    fn allows(&self, repository: &Prefix) -> bool {
        self.lends_credentials(repository)
            || self.rules.iter().any(|rules| self.lists(&rules.anonymous, repository))
    }

    /// What is in the default registry may also be listed by its name on Docker Hub.
    fn lists(&self, list: &[Prefix], repository: &Prefix) -> bool {
        let path = self.default().and_then(|default| default.rest_of(repository));
        let on_hub = path.map(|path| Prefix::hub().join(&with_library(path)));
        list.iter().any(|entry| on_hub.iter().chain([repository]).any(|name| entry.rest_of(name).is_some()))
    }
}

/// Docker Hub's official images have a namespace that their names leave out.
fn with_library(path: &[String]) -> Vec<String> {
    if let [image] = path { vec!["library".into(), image.clone()] } else { path.to_vec() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(registries: &Registries, name: &str) -> String {
        match registries.locate(name) {
            Ok((places, _)) => places.iter().map(Prefix::to_string).collect::<Vec<_>>().join(" "),
            Err(error) => format!("{:?}", error.kind()),
        }
    }

    fn list(entries: &[&str]) -> Vec<Prefix> {
        entries.iter().map(|entry| entry.parse().unwrap()).collect()
    }

    #[test]
    fn names_resolve_as_in_docker() {
        for (setting, name, expected) in [
            ("", "debian", "docker.io/library/debian"),
            ("", "index.docker.io/debian:12", "docker.io/library/debian"),
            ("", "team/app:1", "docker.io/team/app"),
            ("http://localhost:5000/", "app", "localhost:5000/app localhost:5000/library/app"),
            ("mirror.example/hub", "team/app", "mirror.example/hub/team/app"),
            ("mirror.example/hub", "docker.io/team/app", "mirror.example/hub/team/app docker.io/team/app"),
            ("mirror.example", "docker.io/app", "mirror.example/library/app docker.io/library/app"),
            ("mirror.example", "other.example/app", "other.example/app"),
            ("none", "docker.io/app", "docker.io/library/app"),
            ("none", "team/app", "NotFound"),
            ("mirror", "app", "NotFound"),
            ("", "Capital", "NotFound"),
        ] {
            assert_eq!(places(&Registries::new(setting), name), expected, "{setting} {name}");
        }
    }

    #[test]
    fn by_default_a_confined_caller_has_the_default_registry_and_no_credentials() {
        for (setting, name, expected) in [
            ("", "debian", "docker.io/library/debian"),
            ("", "other.example/app", "Forbidden"),
            ("", "docker.io:5000/app", "Forbidden"),
            ("", "docker.io.example/app", "Forbidden"),
            ("mirror.example/hub", "docker.io/team/app", "mirror.example/hub/team/app"),
            ("mirror.example/hub", "MIRROR.example/hub/app", "mirror.example/hub/app"),
            ("mirror.example/hub", "mirror.example/hub-private/app", "Forbidden"),
            ("none", "docker.io/app", "Forbidden"),
        ] {
            let registries = Registries::new(setting).confined(None, &[]);
            assert_eq!(places(&registries, name), expected, "{setting} {name}");
            let mut all = registries.locate(name).into_iter().flat_map(|(places, _)| places);
            assert!(!all.any(|place| registries.lends_credentials(&place)));
        }
    }

    #[test]
    fn the_lists_match_whole_parts() {
        let anonymous = list(&["docker.io/library", "other.example"]);
        let registries =
            Registries::new("mirror.example").confined(Some(&anonymous), &list(&["own.example/team"]));
        for (name, expected) in [
            ("app", "mirror.example/app mirror.example/library/app"),
            ("team/app", "Forbidden"),
            ("other.example/any/app", "other.example/any/app"),
            ("own.example/team/app", "own.example/team/app"),
            ("own.example/team-b/app", "Forbidden"),
        ] {
            assert_eq!(places(&registries, name), expected, "{name}");
        }
        let lends = list(&["own.example/team/app", "other.example/app"]);
        assert_eq!(
            lends.iter().map(|it| registries.lends_credentials(it)).collect::<Vec<_>>(),
            [true, false]
        );
    }

    #[test]
    fn a_confined_pull_is_referred_only_to_https_by_name_or_to_a_listed_host() {
        let operator = Registries::new("");
        let confined = operator.confined(Some(&list(&["storage.example:9000"])), &[]);
        for (url, is_allowed) in [
            ("https://cdn.example/blob", true),
            ("http://storage.example:9000/blob", true),
            ("http://storage.example/blob", false),
            ("http://storage.example:9000@other.example/", false),
            ("https://192.0.2.1/", false),
            ("https://[2001:db8::1]/", false),
            ("https://localhost./", false),
        ] {
            assert_eq!(confined.check_referral(&url.parse().unwrap()).is_ok(), is_allowed, "{url}");
            assert!(operator.check_referral(&url.parse().unwrap()).is_ok());
        }
    }

    #[test]
    fn an_image_needs_every_private_source_allowed() {
        let [mut first, mut second] = [Config::default(), Config::default()];
        let sources = list(&["own.example/a", "own.example/b"]);
        private::set_source(&mut first, Some(&sources[0]));
        private::set_source(&mut second, Some(&sources[1]));
        private::inherit(&mut second, &first);
        let operator = Registries::new("");
        let may_use =
            |lent: &[Prefix]| operator.confined(Some(&sources), lent).check_use("b", &second).is_ok();
        assert_eq!([may_use(&[]), may_use(&sources[1..]), may_use(&sources)], [false, false, true]);
        assert!(operator.check_use("b", &second).is_ok());
    }
}
