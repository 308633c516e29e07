//! The pulling half of the OCI distribution protocol.
//!
//! ```text
//! manifest, blob ─▶ retries ─▶ ask: answers a challenge ─▶ follow: redirects ─▶ transport
//! ```
//!
//! Every body that is read has a limit and a deadline. The body of an error is never read.

pub mod answers;
mod auth;
mod download;
mod failure;
mod retries;
mod transport;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use docker_credential::DockerCredential;
use reqwest::header::{ACCEPT, DATE, HeaderMap, HeaderName, HeaderValue, LOCATION, RANGE, RETRY_AFTER};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};

use self::auth::Authorization;
use self::download::Download;
pub(super) use self::failure::Failure;
use self::retries::{RateLimit, Retries};
pub(super) use self::transport::Transport;
use super::manifest::Descriptor;
use super::reference::{HUB, Version};
use super::{Prefix, Registries};
use crate::{ArchiveError, Error, Limit};

/// For all tries of an index, a manifest or a configuration, with their tokens and redirects.
pub(super) const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// For one pull from one repository. Threads may share it.
pub(super) struct Client {
    /// The image's, for errors.
    name: String,
    repository: Prefix,
    /// The registry's `/v2/`.
    root: Url,
    credential: Option<DockerCredential>,
    /// It is kept until the registry refuses it.
    authorization: Mutex<Option<Authorization>>,
    registries: Registries,
    transport: Arc<Transport>,
}

/// Or an index.
pub(super) struct Manifest {
    pub json: Vec<u8>,
    /// From a host that the registry redirected to.
    pub is_from_elsewhere: bool,
}

impl Client {
    pub fn new(
        name: &str,
        repository: Prefix,
        credential: Option<DockerCredential>,
        registries: Registries,
        transport: Arc<Transport>,
    ) -> Result<Self, Error> {
        let scheme = if repository.is_loopback() { "http" } else { "https" };
        let host = if repository.host == HUB { "registry-1.docker.io" } else { &repository.host };
        let root = format!("{scheme}://{host}/v2/").parse().map_err(|why| Error::NotInRegistry {
            name: name.into(),
            why: format!("{host} is not a host: {why}"),
        })?;
        let authorization = Mutex::default();
        Ok(Self { name: name.into(), repository, root, credential, authorization, registries, transport })
    }

    pub fn anonymous(&self) -> Self {
        Self {
            name: self.name.clone(),
            repository: self.repository.clone(),
            root: self.root.clone(),
            credential: None,
            authorization: Mutex::default(),
            registries: self.registries.clone(),
            transport: self.transport.clone(),
        }
    }

    pub fn repository(&self) -> &Prefix {
        &self.repository
    }

    pub fn has_credentials(&self) -> bool {
        self.credential.is_some()
    }

    pub fn manifest(&self, version: &Version) -> Result<Manifest, Failure> {
        self.retries(false, DOCUMENT_TIMEOUT).run(|deadline| {
            let response = self.ask_for_manifest(Method::GET, version, deadline)?;
            let is_from_elsewhere = !self.is_registry(response.url());
            let json = self.transport.body(response, Limit::DocumentBytes.max(), deadline)?;
            Ok(Manifest {
                json: json.ok_or(ArchiveError::OverLimit(Limit::DocumentBytes))?,
                is_from_elsewhere,
            })
        })
    }

    /// Whether the registry says that it would send it. One that is busy or down has not said.
    pub fn has_manifest(&self, version: &Version) -> Result<bool, Failure> {
        let ask = |deadline| self.ask_for_manifest(Method::HEAD, version, deadline);
        match self.retries(false, DOCUMENT_TIMEOUT).run(ask) {
            Err(failure @ (Failure::Transient(_) | Failure::Throttled(_))) => Err(failure),
            answer => Ok(answer.is_ok()),
        }
    }

    pub fn blob(&self, blob: &Descriptor, timeout: Duration) -> Download<'_> {
        Download::new(self, blob, self.retries(true, timeout))
    }

    pub fn explain(&self, failure: Failure) -> Error {
        let (name, registry) = (self.name.clone(), self.repository.host.clone());
        match failure {
            Failure::Absent => {
                Error::NotInRegistry { name, why: format!("the registry {registry} lacks a part of it") }
            }
            Failure::Denied => {
                Error::NotInRegistry { name, why: format!("the registry {registry} refused a part of it") }
            }
            Failure::Transient(why) | Failure::Unavailable(why) => Error::Registry { registry, why },
            Failure::Throttled(wait) => {
                let seconds = wait.unwrap_or_default().as_secs() + 1;
                let why =
                    format!("it limits the rate of requests, and the node will not ask it for {seconds} s");
                Error::Registry { registry, why }
            }
            Failure::Forbidden(why) => Error::PullForbidden { name, why },
            Failure::BadImage(error) => error,
        }
    }

    fn retries(&self, is_for_blobs: bool, timeout: Duration) -> Retries {
        let (host, has_credentials) = (self.repository.host.clone(), self.has_credentials());
        Retries::new(RateLimit { host, has_credentials, is_for_blobs }, timeout)
    }

    fn ask_for_manifest(
        &self,
        method: Method,
        version: &Version,
        deadline: Instant,
    ) -> Result<Response, Failure> {
        let headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(MANIFEST_TYPES))]);
        self.ask(method, &format!("manifests/{version}"), &headers, deadline)
    }

    /// One try for `path` in the repository.
    fn ask(
        &self,
        method: Method,
        path: &str,
        headers: &HeaderMap,
        deadline: Instant,
    ) -> Result<Response, Failure> {
        let mut url = self.root.clone();
        url.set_path(&format!("/v2/{}/{path}", self.repository.path.join("/")));
        let send = |authorization: Authorization| {
            *self.authorization.lock().unwrap_or_else(PoisonError::into_inner) = Some(authorization.clone());
            self.follow(method.clone(), url.clone(), headers, |it| self.sign(it, &authorization), deadline)
        };
        let known = self.authorization.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let first = known.map_or_else(|| self.log_in(deadline), Ok)?;
        let mut response = send(first.clone())?;
        if self.is_challenge(&response)
            && let second = self.authorize(&response, deadline)?
            && second != first
        {
            response = send(second)?;
        }
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE && headers.contains_key(RANGE) {
            return Ok(response);
        }
        check_status(response)
    }

    /// Credentials go with the first request, since a registry may hide a repository and not ask for them.
    fn log_in(&self, deadline: Instant) -> Result<Authorization, Failure> {
        if !self.has_credentials() {
            return Ok(Authorization::None);
        }
        let response = self.follow(Method::GET, self.root.clone(), &HeaderMap::new(), |it| it, deadline)?;
        if self.is_challenge(&response) {
            return self.authorize(&response, deadline);
        }
        match check_status(response) {
            Err(failure @ (Failure::Throttled(_) | Failure::Transient(_))) => Err(failure),
            _ => Ok(Authorization::Password),
        }
    }

    /// Follows redirects. `add_secret` applies until one leads to another scheme, host or port.
    fn follow(
        &self,
        method: Method,
        mut url: Url,
        headers: &HeaderMap,
        add_secret: impl Fn(RequestBuilder) -> RequestBuilder,
        deadline: Instant,
    ) -> Result<Response, Failure> {
        let (origin, mut has_left) = (url.origin(), false);
        for _ in 0..=MAX_REDIRECTS {
            if !self.is_registry(&url) {
                self.registries.check_referral(&url).map_err(Failure::Forbidden)?;
            }
            has_left |= url.origin() != origin;
            let request = self.transport.request(method.clone(), url.clone())?.headers(headers.clone());
            let response =
                self.transport.send(if has_left { request } else { add_secret(request) }, deadline)?;
            let Some(location) = header(&response, LOCATION).filter(|_| response.status().is_redirection())
            else {
                return Ok(response);
            };
            url = url
                .join(location)
                .map_err(|_| Failure::Unavailable("it redirects to no valid URL".into()))?;
        }
        Err(Failure::Unavailable(format!("it redirects more than {MAX_REDIRECTS} times")))
    }

    fn is_registry(&self, url: &Url) -> bool {
        url.origin() == self.root.origin()
    }

    fn is_challenge(&self, response: &Response) -> bool {
        response.status() == StatusCode::UNAUTHORIZED && self.is_registry(response.url())
    }
}

fn check_status(response: Response) -> Result<Response, Failure> {
    let wait = header(&response, RETRY_AFTER)
        .and_then(|value| answers::retry_after(value, header(&response, DATE), SystemTime::now()));
    let status = response.status().as_u16();
    let why = || format!("it answered with HTTP status {status}");
    Err(match status {
        200 | 206 => return Ok(response),
        400 | 404 => Failure::Absent,
        401 | 403 => Failure::Denied,
        429 => Failure::Throttled(wait),
        503 if wait.is_some() => Failure::Throttled(wait),
        408 | 500 | 502.. => Failure::Transient(why()),
        _ => Failure::Unavailable(why()),
    })
}

fn header(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}
