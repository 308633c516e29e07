//! Which registry an image's name points to.

use std::net::IpAddr;

use oci_client::Reference;

use crate::Error;

/// Where names with no host are pulled from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DefaultRegistry(Option<String>);

impl DefaultRegistry {
    /// From `DSEC_REGISTRY`: `host[:port][/prefix]` or `none`. Unset, it is Docker Hub.
    pub fn from_env() -> Self {
        Self::new(&std::env::var_os("DSEC_REGISTRY").unwrap_or_default().to_string_lossy())
    }

    pub fn new(setting: &str) -> Self {
        // The host decides the scheme.
        match setting.trim_start_matches("https://").trim_start_matches("http://").trim_end_matches('/') {
            "" => Self(Some("docker.io".into())),
            "none" => Self(None),
            registry => Self(Some(registry.into())),
        }
    }

    /// Whether an image that the store lacks is pulled without being asked for.
    pub fn pulls_implicitly(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn reference(&self, name: &str) -> Result<Reference, Error> {
        let absent = |why: &str| Error::NotInRegistry { name: name.to_owned(), why: why.to_owned() };
        let whole = match &self.0 {
            _ if has_host(name) => name.to_owned(),
            Some(registry) if has_host(&format!("{registry}/")) => format!("{registry}/{name}"),
            // It would be taken for an account on Docker Hub.
            Some(_) => return Err(absent("the host in DSEC_REGISTRY needs a dot or a port")),
            None => return Err(absent("the name has no host, and DSEC_REGISTRY is none")),
        };
        whole.parse().map_err(|error| absent(&format!("'{whole}' is not a name in a registry: {error}")))
    }
}

/// Docker's rule.
fn has_host(name: &str) -> bool {
    name.split_once('/').is_some_and(|(first, _)| first.contains(['.', ':']) || first == "localhost")
}

pub(super) fn is_loopback(registry: &str) -> bool {
    let host = registry.split_once(':').map_or(registry, |(host, _)| host);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_resolve_as_in_docker() {
        for (setting, name, whole) in [
            ("", "debian", Some("docker.io/library/debian:latest")),
            ("", "team/app:1", Some("docker.io/team/app:1")),
            ("http://localhost:5000/", "app", Some("localhost:5000/app:latest")),
            ("mirror.example/hub", "team/app", Some("mirror.example/hub/team/app:latest")),
            ("none", "other.example/app", Some("other.example/app:latest")),
            ("none", "team/app", None),
            ("mirror", "app", None),
            ("", "Capital", None),
        ] {
            let reference = DefaultRegistry::new(setting).reference(name).ok();
            assert_eq!(reference.map(|reference| reference.whole()).as_deref(), whole, "{setting} {name}");
        }
    }

    #[test]
    fn only_loopback_is_loopback() {
        assert!(["localhost", "localhost:5000", "127.0.0.2:80"].into_iter().all(is_loopback));
        assert!(!["localhost.example", "127.0.0.1.example:80", "192.0.2.1"].into_iter().any(is_loopback));
    }
}
