//! A registry's credentials, from Docker's configuration file or the helper that it names.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};

use super::reference::HUB;

const HELPER_TIMEOUT: Duration = Duration::from_secs(30);

/// An error never quotes a helper's output, which may hold the secret.
pub(super) fn for_registry(registry: &str) -> Result<Option<DockerCredential>, &'static str> {
    // Docker files the Hub's credentials under its first address.
    let server = if registry == HUB { "https://index.docker.io/v1/" } else { registry }.to_owned();
    let (send, answer) = mpsc::channel();
    let ask = move || drop(send.send(docker_credential::get_credential(&server)));
    thread::Builder::new().spawn(ask).map_err(|_| "no thread could be started to look for credentials")?;
    match answer.recv_timeout(HELPER_TIMEOUT).map_err(|_| "the credential helper did not answer")? {
        Ok(credential) => Ok(Some(credential)),
        Err(Failure::ConfigNotFound | Failure::NoCredentialConfigured) => Ok(None),
        Err(Failure::ConfigReadError) => Err("Docker's config.json is missing or malformed"),
        Err(Failure::HelperFailure { .. }) => Err("the credential helper gave none"),
        Err(Failure::HelperCommunicationError) => Err("the credential helper cannot be run"),
        Err(_) => Err("those in Docker's configuration are malformed"),
    }
}
