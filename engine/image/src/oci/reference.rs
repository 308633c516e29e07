//! The names of registries, repositories and images, as Docker reads them.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Sha256;

pub(super) const HUB: &str = "docker.io";
const MAX_TAG_BYTES: usize = 128;

/// `host[:port][/path]`: a registry, a namespace in it, or one repository.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Prefix {
    /// In lower case, with its port.
    pub(super) host: String,
    pub(super) path: Vec<String>,
}

impl Prefix {
    pub(super) fn hub() -> Self {
        Self { host: HUB.into(), path: Vec::new() }
    }

    pub(super) fn join(&self, path: &[String]) -> Self {
        Self { host: self.host.clone(), path: [&self.path, path].concat() }
    }

    /// What `other` has beyond this, if it begins with this. Only whole parts match.
    pub(super) fn rest_of<'a>(&self, other: &'a Self) -> Option<&'a [String]> {
        other.path.strip_prefix(&self.path[..]).filter(|_| self.host == other.host)
    }

    pub(super) fn is_loopback(&self) -> bool {
        let host = self.host.split(':').next().unwrap_or_default();
        host == "localhost" || host.parse().is_ok_and(|address: Ipv4Addr| address.is_loopback())
    }
}

impl FromStr for Prefix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The host decides the scheme.
        let bare = text.trim().trim_start_matches("https://").trim_start_matches("http://");
        let bare = bare.trim_end_matches('/');
        let (host, path) = bare.split_once('/').map_or((bare, None), |(host, path)| (host, Some(path)));
        let parse = || Ok(Self { host: parse_host(host)?, path: path.map_or(Ok(Vec::new()), parse_path)? });
        parse().map_err(|why: &str| format!("'{text:.256}' is not host[:port][/prefix]: {why}"))
    }
}

impl TryFrom<String> for Prefix {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Prefix> for String {
    fn from(prefix: Prefix) -> Self {
        prefix.to_string()
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.host)?;
        self.path.iter().try_for_each(|part| write!(f, "/{part}"))
    }
}

/// `[host[:port]/]path[:tag][@digest]`
#[derive(Debug)]
pub(super) struct Reference {
    pub host: Option<String>,
    pub path: Vec<String>,
    pub version: Version,
}

#[derive(Debug)]
pub(super) enum Version {
    Tag(String),
    Digest(Sha256),
}

impl FromStr for Reference {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let (name, digest) = name.split_once('@').map_or((name, None), |(name, digest)| (name, Some(digest)));
        let (host, rest) = match name.split_once('/') {
            Some((first, rest)) if is_host(first) => (Some(parse_host(first)?), rest),
            _ => (None, name),
        };
        let (path, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        if tag.len() > MAX_TAG_BYTES || !is_word(tag, char::is_ascii_alphanumeric) {
            return Err(format!("a tag has 1 to {MAX_TAG_BYTES} letters, digits, '.', '_' or '-'"));
        }
        let version = match digest {
            Some(digest) => Version::Digest(digest.to_owned().try_into()?),
            None => Version::Tag(tag.into()),
        };
        Ok(Self { host, path: parse_path(path)?, version })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(tag) => tag.fmt(f),
            Self::Digest(digest) => digest.fmt(f),
        }
    }
}

/// Docker's rule for the first part of a name. Any other is an account on Docker Hub.
fn is_host(part: &str) -> bool {
    part.contains(['.', ':']) || part == "localhost"
}

fn parse_host(host: &str) -> Result<String, &'static str> {
    let host = host.to_ascii_lowercase();
    let (name, port) = host.split_once(':').unwrap_or((&host, "443"));
    let is_port = port.bytes().all(|byte| byte.is_ascii_digit()) && port.parse::<u16>().is_ok();
    if !is_word(name, char::is_ascii_alphanumeric) || !is_port {
        Err("a host has letters, digits, '.' and '-', and may end in a port")
    } else if !is_host(&host) {
        Err("the host needs a dot or a port")
    } else {
        Ok(if host == "index.docker.io" { HUB.into() } else { host })
    }
}

fn parse_path(path: &str) -> Result<Vec<String>, &'static str> {
    let is_part = |part| is_word(part, |letter| letter.is_ascii_lowercase() || letter.is_ascii_digit());
    if path.split('/').all(is_part) {
        Ok(path.split('/').map(str::to_owned).collect())
    } else {
        Err("each part of a repository has only lower-case letters, digits, '.', '_' and '-'")
    }
}

/// No such word means anything in a URL, as `..` would.
fn is_word(word: &str, is_letter: impl Fn(&char) -> bool) -> bool {
    !word.is_empty()
        && !word.starts_with(['.', '-'])
        && word.chars().all(|letter| is_letter(&letter) || "._-".contains(letter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_read_as_people_write_it() {
        for (text, read) in [
            ("https://Mirror.Example/", Some("mirror.example")),
            (" localhost:5000/a/b_c ", Some("localhost:5000/a/b_c")),
            ("index.docker.io/team", Some("docker.io/team")),
            ("mirror", None),
            ("*.example", None),
            ("mirror.example/team/*", None),
            ("mirror.example/app:1", None),
            ("mirror.example/a/../b", None),
            ("user@mirror.example", None),
            ("mirror.example:65536", None),
            ("", None),
        ] {
            assert_eq!(text.parse::<Prefix>().ok().map(String::from).as_deref(), read, "{text}");
        }
    }

    #[test]
    fn a_name_has_nothing_that_would_change_a_url() {
        for name in ["Capital", "a/../b", "a//b", "a?b", "a:1/../b", "a:..", "a:", "a@md5:0", "a.example#/b"]
        {
            assert!(name.parse::<Reference>().is_err(), "{name}");
        }
    }

    #[test]
    fn only_loopback_is_loopback() {
        let is_loopback = |host: &str| host.parse::<Prefix>().unwrap().is_loopback();
        assert!(["localhost", "localhost:5000", "127.0.0.2:80"].into_iter().all(is_loopback));
        assert!(!["localhost.example", "127.0.0.1.example:80", "192.0.2.1"].into_iter().any(is_loopback));
    }
}
