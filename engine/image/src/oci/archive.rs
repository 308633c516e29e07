//! `docker save` archives and OCI layouts.
//!
//! Their manifest may come last, so they cannot be told from a root tar until their end. By then the
//! archive has been converted like one, and that unpublished layer is the spool that its files are read from.

use std::ops::Range;

use serde::Deserialize;

use super::Recipe;
use super::manifest::{Descriptor, Document, bad, parse, read_document};
use crate::Error;
use crate::blob::Blob;
use crate::name::ImageName;
use crate::tree::{Content, ROOT, Tree};
use crate::window::Window;

/// In an OCI layout, the annotations that name an image.
const NAMES: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

#[derive(Clone, Copy)]
pub(crate) enum Format {
    DockerSave,
    OciLayout,
}

impl Format {
    /// Recognises, by its top level, a tar that holds an image's manifest and layers instead of its files.
    pub fn of(tree: &Tree) -> Option<Self> {
        let root = tree.nodes[ROOT].children()?;
        let has = |name: &str| root.contains_key(name.as_bytes());
        let is_digest = |name: &[u8]| {
            let name = name.strip_prefix(b"sha256:").unwrap_or(name);
            name.get(..64).is_some_and(|hex| hex.iter().all(u8::is_ascii_hexdigit))
        };
        let is_oci_layout = has("oci-layout") && has("index.json");
        // Docker's newer archives are both. Their index also lists platforms whose layers are not there.
        if has("manifest.json")
            && (is_oci_layout || has("repositories") || root.keys().any(|name| is_digest(name)))
        {
            Some(Self::DockerSave)
        } else {
            is_oci_layout.then_some(Self::OciLayout)
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

pub(crate) struct Archive<'a> {
    pub spool: &'a Blob,
    pub tree: Tree,
}

impl Archive<'_> {
    /// Also returns where each layer's tar is in the spool. Of several images, `name` picks one.
    pub fn image(mut self, format: Format, name: &str) -> Result<(Recipe, Vec<Range<u64>>), Error> {
        let (config, layers) = match format {
            Format::DockerSave => self.saved_image(name)?,
            Format::OciLayout => self.image_in_layout(name)?,
        };
        let recipe = Recipe::parse(&config, layers.len())?;
        Ok((recipe, layers.iter().map(|path| self.locate(path)).collect::<Result<_, _>>()?))
    }

    fn saved_image(&mut self, name: &str) -> Result<(Vec<u8>, Vec<String>), Error> {
        let images: Vec<SavedImage> = parse("manifest.json", &self.read("manifest.json")?)?;
        let mut images = pick(images, name, |image| image.repo_tags.clone().unwrap_or_default())?;
        let (Some(image), None) = (images.pop(), images.pop()) else {
            return Err(bad("its manifest.json must list one image, or give each a tag of its own"));
        };
        Ok((self.read(&image.config)?, image.layers.unwrap_or_default()))
    }

    fn image_in_layout(&mut self, name: &str) -> Result<(Vec<u8>, Vec<String>), Error> {
        let mut index: Document = parse("index.json", &self.read("index.json")?)?;
        let names = |entry: &Descriptor| {
            NAMES.iter().filter_map(|&key| entry.annotations.as_ref()?.get(key).cloned()).collect()
        };
        index.manifests = Some(pick(index.manifests.unwrap_or_default(), name, names)?);

        let path = |blob: &Descriptor| format!("blobs/sha256/{}", blob.digest.hex());
        let mut open = |blob: &Descriptor| Ok(Window::new(self.spool).into_reader(self.locate(&path(blob))?));
        let manifest = index.resolve(&mut open)?;
        Ok((manifest.config.read(open)?, manifest.layers.iter().map(path).collect()))
    }

    fn read(&mut self, path: &str) -> Result<Vec<u8>, Error> {
        read_document(Window::new(self.spool).into_reader(self.locate(path)?))
    }

    /// Docker saves a layer that occurs again as a symlink to the first.
    fn locate(&mut self, path: &str) -> Result<Range<u64>, Error> {
        let mut id = self.tree.find(path.as_bytes())?;
        if let Some(Content::Symlink(target)) = id.map(|id| &self.tree.nodes[id].content) {
            let beside = [path.as_bytes(), b"/../", target].concat();
            id = self.tree.find(&beside)?;
        }
        id.and_then(|id| self.tree.nodes[id].data())
            .ok_or_else(|| bad(format!("it lacks the file '{path:.200}'")))
    }
}

/// All the entries if they have the same names. Otherwise those that are called `name`, or else by its tag.
fn pick<T>(mut entries: Vec<T>, name: &str, names: impl Fn(&T) -> Vec<String>) -> Result<Vec<T>, Error> {
    let all: Vec<_> = entries.iter().map(&names).collect();
    if all.iter().all(|names| *names == all[0]) {
        return Ok(entries);
    }
    let short = |name: &str| {
        let name = name.trim_start_matches("docker.io/").trim_start_matches("library/");
        ImageName::parse(name).map_or(name, ImageName::as_str).to_owned()
    };
    let tag = name.rsplit('/').next().and_then(|last| last.split_once(':')).map_or("latest", |(_, tag)| tag);
    let is_offered = |wanted: &String| all.iter().flatten().any(|offered| short(offered) == *wanted);
    let wanted = [short(name), tag.to_owned()].into_iter().find(is_offered).ok_or_else(|| {
        bad(format!(
            "it holds several images, so import it under one of their names: {:.300}",
            all.concat().join(", ")
        ))
    })?;
    entries.retain(|entry| names(entry).iter().any(|offered| short(offered) == wanted));
    Ok(entries)
}
