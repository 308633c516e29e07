//! Finding an image in a registry, behind a blocking interface.

use std::io::{Cursor, Read};
use std::sync::Arc;
use std::time::Duration;

use super::client::{Client, DOCUMENT_TIMEOUT, Failure, Transport};
use super::manifest::{Descriptor, Document, bad, parse};
use super::reference::Version;
use super::registries::ALLOWED_WITH_CREDENTIALS;
use super::{Prefix, Recipe, Registries, Sha256, credentials, private};
use crate::Error;

const LAYER_TIMEOUT: Duration = Duration::from_hours(2);

/// The repository that has an image.
pub(crate) struct Repository {
    client: Client,
    layers: Vec<Descriptor>,
}

impl Repository {
    /// Finds the image `name` for this machine.
    pub fn open(name: &str, registries: &Registries) -> Result<(Self, Recipe), Error> {
        let (places, version) = registries.locate(name)?;
        let (client, top) = find(name, places, &version, registries)?;
        let manifest = top.resolve(|entry| {
            let found = client.manifest(&Version::Digest(entry.digest));
            found.map(|manifest| Cursor::new(manifest.json)).map_err(|failure| client.explain(failure))
        })?;
        let config = manifest.config.read(|config| Ok(client.blob(config, DOCUMENT_TIMEOUT)))?;
        let mut recipe = Recipe::parse(&config, manifest.layers.len())?;
        // A node may have logged in only for a higher rate limit.
        let is_public =
            || client.anonymous().has_manifest(&version).map_err(|failure| client.explain(failure));
        let is_private = client.has_credentials() && !is_public()?;
        private::set_source(&mut recipe.config, is_private.then_some(client.repository()));
        Ok((Self { client, layers: manifest.layers }, recipe))
    }

    /// The reader fails at its end if the layer does not have the digest that the manifest states.
    pub fn layer(&self, index: usize) -> Result<impl Read, Error> {
        Ok(self.client.blob(&self.layers[index], LAYER_TIMEOUT))
    }
}

/// Asks each place in turn. One that fails ends the search, since it may be the one that has the image.
fn find(
    name: &str,
    places: Vec<Prefix>,
    version: &Version,
    registries: &Registries,
) -> Result<(Client, Document), Error> {
    let transport = Transport::new()
        .map_err(|error| Error::Registry { registry: places[0].host.clone(), why: error.to_string() })?;
    let (transport, mut reasons) = (Arc::new(transport), Vec::new());
    for place in places {
        // Without credentials, a public image is pulled all the same.
        let known = credentials::for_registry(&place.host);
        let is_withheld = matches!(known, Ok(Some(_))) && !registries.lends_credentials(&place);
        let denial = match &known {
            _ if is_withheld => format!("needs credentials, and {ALLOWED_WITH_CREDENTIALS} does not list it"),
            Ok(Some(_)) => "refused the node's credentials".into(),
            Ok(None) => "needs credentials".into(),
            Err(why) => format!("needs credentials ({why})"),
        };
        let credential = known.ok().flatten().filter(|_| !is_withheld);
        let client = Client::new(name, place.clone(), credential, registries.clone(), transport.clone())?;
        let (host, path) = (&place.host, place.path.join("/"));
        match client.manifest(version) {
            Ok(manifest) => {
                if let Version::Digest(digest) = version {
                    digest.verify(Sha256::of(&manifest.json))?;
                }
                return match parse("its manifest", &manifest.json) {
                    // The parser would quote it, and that host may be one that only the node can read.
                    Err(_) if manifest.is_from_elsewhere => {
                        Err(bad("the registry redirects to a manifest that is malformed"))
                    }
                    parsed => Ok((client, parsed?)),
                };
            }
            Err(Failure::Absent) => reasons.push(format!("the registry {host} does not have {path}")),
            Err(Failure::Denied) => {
                reasons.push(format!("the registry {host} does not have {path}, or {denial}"));
                // The operator may get an image here, so the name must not be given to another.
                if is_withheld {
                    break;
                }
            }
            Err(failure) => return Err(client.explain(failure)),
        }
    }
    Err(Error::NotInRegistry { name: name.into(), why: reasons.join("; ") })
}
