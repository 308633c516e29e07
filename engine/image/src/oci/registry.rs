//! One repository of a registry, behind a blocking interface.

use std::error::Error as _;
use std::io::{self, Read};
use std::pin::Pin;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use futures_lite::{Stream, StreamExt};
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{DigestError, OciDistributionError as Failure, OciErrorCode};
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use reqwest::header::{ACCEPT, HeaderValue};
use tokio::runtime::Runtime;

use super::manifest::{Descriptor, Document, bad, parse, read_document};
use super::reference::is_loopback;
use super::{DefaultRegistry, Recipe, Sha256, credentials};
use crate::{ArchiveError, Error, Limit};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// For an answer to start, and between two pieces of it.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(60);
const LAYER_TIMEOUT: Duration = Duration::from_hours(2);

const USER_AGENT: &str = concat!("dsec/", env!("CARGO_PKG_VERSION"));
const MANIFEST_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];

pub(crate) struct Repository {
    name: String,
    reference: Reference,
    /// Or why there are none. A public image is pulled all the same.
    credentials: Result<RegistryAuth, &'static str>,
    /// `oci_client` panics on a token that is no header value, so one client gets them and another, once
    /// they are checked, uses them.
    tokens: Client,
    blobs: Client,
    /// `oci_client` would buffer a manifest of any size.
    manifests: reqwest::Client,
    layers: Vec<Descriptor>,
    runtime: Runtime,
}

impl Repository {
    /// Finds the image `name` for this machine.
    pub fn open(name: &str, default: &DefaultRegistry) -> Result<(Self, Recipe), Error> {
        let reference = default.reference(name)?;
        let registry = reference.registry().to_owned();
        let mut repository =
            Self::connect(name, reference).map_err(|why| Error::Registry { registry, why })?;

        let pin = repository.reference.digest();
        let wanted = pin.or(repository.reference.tag()).unwrap_or("latest");
        let json = read_document(repository.manifest(wanted)?)?;
        if let Some(pin) = pin {
            Sha256::try_from(pin.to_owned()).map_err(bad)?.verify(Sha256::of(&json))?;
        }
        let top: Document = parse("its manifest", &json)?;
        let manifest = top.resolve(|entry| repository.manifest(&entry.digest.to_string()))?;
        let config = manifest.config.read(|config| repository.blob(config, DOCUMENT_TIMEOUT))?;
        let recipe = Recipe::parse(&config, manifest.layers.len())?;
        repository.layers = manifest.layers;
        Ok((repository, recipe))
    }

    /// The reader fails at its end if the layer does not have the digest that the manifest states.
    pub fn layer(&self, index: usize) -> Result<Download<'_>, Error> {
        self.blob(&self.layers[index], LAYER_TIMEOUT)
    }

    fn connect(name: &str, reference: Reference) -> Result<Self, String> {
        // It fails only if there is a provider already.
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds far faster than aws-lc"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let registry = reference.resolve_registry();
        let local = is_loopback(registry);
        let client = || {
            let config = ClientConfig {
                protocol: if local { ClientProtocol::Http } else { ClientProtocol::Https },
                connect_timeout: Some(CONNECT_TIMEOUT),
                user_agent: USER_AGENT,
                // Plain HTTP must not go to the environment's proxy. Naming one that applies to no host turns that off.
                http_proxy: local.then(|| format!("http://{registry}")),
                no_proxy: local.then(|| "*,0.0.0.0/0,::/0".into()),
                ..ClientConfig::default()
            };
            Client::try_from(config).map_err(describe)
        };
        let manifests = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).user_agent(USER_AGENT);
        Ok(Self {
            name: name.to_owned(),
            credentials: credentials::for_registry(reference.registry()),
            tokens: client()?,
            blobs: client()?,
            manifests: if local { manifests.no_proxy() } else { manifests }
                .build()
                .map_err(describe_request)?,
            layers: Vec::new(),
            runtime: tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .map_err(|e| e.to_string())?,
            reference,
        })
    }

    /// Anew for each request, as a token may last only a minute.
    fn authorize(&self) -> Result<RegistryAuth, Error> {
        let credentials = self.credentials.clone().unwrap_or(RegistryAuth::Anonymous);
        let token = self.wait(self.tokens.auth(&self.reference, &credentials, RegistryOperation::Pull))?;
        match token.map_err(|failure| self.blame(failure))? {
            None => Ok(credentials),
            Some(token) if HeaderValue::from_str(&token).is_ok() => Ok(RegistryAuth::Bearer(token)),
            Some(_) => Err(self.unavailable("it sent a malformed token")),
        }
    }

    fn manifest(&self, tag_or_digest: &str) -> Result<Download<'_>, Error> {
        let (registry, path) = (self.reference.resolve_registry(), self.reference.repository());
        let scheme = if is_loopback(registry) { "http" } else { "https" };
        let request =
            self.manifests.get(format!("{scheme}://{registry}/v2/{path}/manifests/{tag_or_digest}"));
        // reqwest drops this header from a redirect to another host or port.
        let request = match self.authorize()? {
            RegistryAuth::Anonymous => request,
            RegistryAuth::Basic(user, password) => request.basic_auth(user, Some(password)),
            RegistryAuth::Bearer(token) => request.bearer_auth(token),
        };
        let response = self.wait(async { request.header(ACCEPT, MANIFEST_TYPES.join(", ")).send().await })?;
        let response = response.map_err(|error| self.unavailable(describe_request(error)))?;
        match response.status().as_u16() {
            200 => {
                let pieces = response.bytes_stream().map(|piece| piece.map_err(io::Error::other));
                Ok(Download::new(self, Box::pin(pieces), Limit::TotalBytes.max(), DOCUMENT_TIMEOUT))
            }
            400 | 404 => Err(self.absent("does not have it")),
            401 | 403 => Err(self.denied()),
            status => Err(self.unavailable(format!("it answered with HTTP status {status}"))),
        }
    }

    /// Asks by digest alone. The `urls` of a descriptor could send the node anywhere.
    fn blob(&self, blob: &Descriptor, timeout: Duration) -> Result<Download<'_>, Error> {
        let (auth, digest) = (self.authorize()?, blob.digest.to_string());
        let stream = self.wait(async {
            if auth != RegistryAuth::Anonymous {
                self.blobs.auth(&self.reference, &auth, RegistryOperation::Pull).await?;
            }
            self.blobs.pull_blob_stream(&self.reference, digest.as_str()).await
        })?;
        match stream {
            Ok(stream) => Ok(Download::new(self, stream.stream, blob.size, timeout)),
            Err(Failure::RegistryError { envelope, .. })
                if envelope.errors.iter().any(|error| error.code == OciErrorCode::BlobUnknown) =>
            {
                Err(bad(format!("the registry lacks its blob {digest}")))
            }
            Err(failure) => Err(self.blame(failure)),
        }
    }

    fn wait<T>(&self, step: impl Future<Output = T>) -> Result<T, Error> {
        let outcome = self.runtime.block_on(async { tokio::time::timeout(SILENCE_TIMEOUT, step).await });
        outcome.map_err(|_| self.unavailable(format!("it was silent for {SILENCE_TIMEOUT:?}")))
    }

    fn blame(&self, failure: Failure) -> Error {
        // The status of the token service's answer is lost, so its words must tell a refusal from an outage.
        let is_refusal = |answer: &str| {
            ["unauthorized", "denied", "incorrect", "invalid"]
                .iter()
                .any(|word| answer.to_lowercase().contains(word))
        };
        match failure {
            Failure::UnauthorizedError { .. } => self.denied(),
            Failure::AuthenticationFailure(answer) if is_refusal(&answer) => self.denied(),
            failure => self.unavailable(describe(failure)),
        }
    }

    fn denied(&self) -> Error {
        self.absent(&match &self.credentials {
            Ok(RegistryAuth::Anonymous) => "does not have it, or needs credentials".to_owned(),
            Err(why) => format!("does not have it, or needs credentials ({why})"),
            Ok(_) => "does not have it, or refused the node's credentials".to_owned(),
        })
    }

    fn absent(&self, why: &str) -> Error {
        Error::NotInRegistry {
            name: self.name.clone(),
            why: format!("the registry {} {why}", self.reference.registry()),
        }
    }

    fn unavailable(&self, why: impl Into<String>) -> Error {
        Error::Registry { registry: self.reference.registry().to_owned(), why: why.into() }
    }
}

/// Quotes neither a body nor a URL: one may hold a token, and the other a signature.
fn describe(failure: Failure) -> String {
    match failure {
        Failure::RequestError(error) => describe_request(error),
        Failure::ServerError { code, .. } => format!("it answered with HTTP status {code}"),
        Failure::RegistryError { envelope, .. } => format!("{:.200}", envelope.to_string()),
        Failure::AuthenticationFailure(_) | Failure::RegistryTokenDecodeError(_) => "it gave no token".into(),
        _ => "its answer breaks the protocol".into(),
    }
}

fn describe_request(error: reqwest::Error) -> String {
    let error = error.without_url();
    let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
    let cause = cause.map_or_else(|| error.to_string(), ToString::to_string);
    if error.is_connect() { format!("it is unreachable: {cause}") } else { cause }
}

type Pieces = Pin<Box<dyn Stream<Item = io::Result<Bytes>> + Send>>;

/// The body of an answer, bounded in size and in time.
pub(crate) struct Download<'a> {
    repository: &'a Repository,
    pieces: futures_lite::stream::Fuse<Pieces>,
    current: Bytes,
    allowed_bytes: u64,
    deadline: Instant,
}

impl<'a> Download<'a> {
    fn new(repository: &'a Repository, pieces: Pieces, allowed_bytes: u64, timeout: Duration) -> Self {
        let deadline = Instant::now() + timeout;
        Self { repository, pieces: pieces.fuse(), current: Bytes::new(), allowed_bytes, deadline }
    }

    fn next_piece(&mut self) -> Result<Option<Bytes>, Error> {
        if Instant::now() > self.deadline {
            return Err(self.repository.unavailable("it is too slow"));
        }
        let piece = self.repository.wait(self.pieces.next())?.transpose().map_err(|error| {
            match error.downcast::<DigestError>().map_err(io::Error::downcast) {
                Ok(DigestError::VerificationError { expected, .. }) => {
                    ArchiveError::WrongDigest(expected).into()
                }
                Err(Ok(error)) => self.repository.unavailable(describe_request(error)),
                _ => self.repository.unavailable("a download broke off"),
            }
        })?;
        let left = self.allowed_bytes.checked_sub(piece.as_ref().map_or(0, Bytes::len) as u64);
        self.allowed_bytes = left.ok_or_else(|| bad("a blob is larger than its manifest says"))?;
        Ok(piece)
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(piece) = self.next_piece().map_err(io::Error::other)? else { return Ok(0) };
            self.current = piece;
        }
        (&mut self.current).reader().read(buffer)
    }
}
