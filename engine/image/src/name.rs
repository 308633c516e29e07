//! Project and image names, checked so that each is safe as one file name.

use serde::{Deserialize, Serialize};

use crate::Error;

/// The image with no layers, as in Dockerfiles. No record has this name.
pub(crate) const SCRATCH: &str = "scratch";

/// Every project can use this one's images, but for the packed ones.
pub(crate) const SHARED: &str = "default";

/// How the names begin that last for one fork or one build. The Unix time of its making comes next.
pub(crate) const TEMPORARY_PREFIX: &str = "_tmp/";

const MAX_PROJECT_BYTES: usize = 64;
/// Leaves room for an extension within the 255 bytes of a file name.
const MAX_IMAGE_BYTES: usize = 240;

pub(crate) fn project_folder(project: &str) -> Result<String, Error> {
    if project.len() <= MAX_PROJECT_BYTES && project.split('/').all(is_word) {
        return Ok(project.replace('/', "+"));
    }
    let rule = "use 1 to 64 letters, digits, '.', '_', '-' or '/', where no part starts with '.' or '-'";
    Err(Error::InvalidName { what: "project", name: project.to_owned(), rule })
}

/// A valid image name, without the redundant tag `:latest`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ImageName<'a>(&'a str);

impl<'a> ImageName<'a> {
    pub fn parse(name: &'a str) -> Result<Self, Error> {
        let rule = if name.len() > MAX_IMAGE_BYTES {
            "the limit is 240 bytes"
        } else if !is_reference(name) {
            "use [host[:port]/]path[:tag], where each part has only letters, digits, '.', '_' or '-' \
             and does not start with '.' or '-'"
        } else {
            return Ok(Self(name.strip_suffix(":latest").filter(|_| !name.contains('@')).unwrap_or(name)));
        };
        Err(Error::InvalidName { what: "image", name: name.to_owned(), rule })
    }

    pub fn as_str(self) -> &'a str {
        self.0
    }

    /// No name contains `+`, so no two names share a file.
    pub fn file_name(self) -> String {
        format!("{}.json", self.0.replace('/', "+"))
    }
}

/// A valid name in a valid project. No image need have it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct ImageId {
    project: String,
    name: String,
}

#[derive(Deserialize)]
struct Unchecked {
    project: String,
    name: String,
}

impl TryFrom<Unchecked> for ImageId {
    type Error = Error;

    fn try_from(Unchecked { project, name }: Unchecked) -> Result<Self, Error> {
        Self::new(&project, &name)
    }
}

impl ImageId {
    pub fn new(project: &str, name: &str) -> Result<Self, Error> {
        project_folder(project)?;
        Ok(Self { project: project.to_owned(), name: ImageName::parse(name)?.0.to_owned() })
    }

    pub fn project(&self) -> &str {
        &self.project
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn in_shared(&self) -> Self {
        Self { project: SHARED.into(), name: self.name.clone() }
    }

    /// Where `top`, a folder of the store, has what concerns the project.
    pub(crate) fn folder(top: &str, project: &str) -> Result<String, Error> {
        Ok(format!("{top}/{}", project_folder(project)?))
    }

    pub(crate) fn key(&self, top: &str) -> String {
        format!("{top}/{}/{}", self.project.replace('/', "+"), ImageName(&self.name).file_name())
    }

    /// The inverse of [`Self::key`]. The keys of compositions and checkpoints give `None`.
    pub(crate) fn of_key(key: &str) -> Option<Self> {
        let (project, name) = key.strip_suffix(".json")?.split_once('/')?.1.split_once('/')?;
        Self::new(&project.replace('+', "/"), &name.replace('+', "/")).ok()
    }
}

/// `[host[:port]/]path[:tag][@algorithm:digest]`
fn is_reference(name: &str) -> bool {
    let is_word_or_pair = |part: &str| part.splitn(2, ':').all(is_word);
    let (path, pin) = name.split_once('@').map_or((name, None), |(path, pin)| (path, Some(pin)));
    let mut parts = path.split('/');
    let ends = [parts.next(), parts.next_back(), pin];
    ends.into_iter().flatten().all(is_word_or_pair) && parts.all(is_word)
}

fn is_word(word: &str) -> bool {
    !word.is_empty()
        && !word.starts_with(['.', '-'])
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}
