//! Where a store is, as users write it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Bucket, BucketName, Folder, ObjectStore};
use crate::Error;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "PathBuf", into = "PathBuf")]
pub enum Location {
    Folder(PathBuf),
    Bucket(BucketName),
}

impl Location {
    /// Makes no request. A bucket is reached as the `AWS_*` variables say, and its uploads wait in `staging`.
    pub fn objects(&self, staging: &Path) -> Result<Arc<dyn ObjectStore>, Error> {
        Ok(match self {
            Self::Folder(root) => Arc::new(Folder::new(root)),
            Self::Bucket(name) => {
                let variables = std::env::vars_os()
                    .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
                Arc::new(Bucket::new(name.clone(), variables, staging)?)
            }
        })
    }
}

impl TryFrom<PathBuf> for Location {
    type Error = Error;

    fn try_from(path: PathBuf) -> Result<Self, Error> {
        // Whatever looks like a URL is refused or used, so a mistyped one never becomes a local folder.
        let url = path.to_str().and_then(|text| text.trim().split_once(":/"));
        let Some((scheme, rest)) = url.filter(|(scheme, _)| !scheme.contains('/')) else {
            return Ok(Self::Folder(path));
        };
        let name =
            rest.strip_prefix('/').filter(|_| scheme.eq_ignore_ascii_case("s3")).and_then(BucketName::parse);
        name.map(Self::Bucket).ok_or_else(|| Error::InvalidName {
            what: "store",
            name: path.display().to_string(),
            rule: "use a folder, or s3://BUCKET/PREFIX with the server's address in AWS_ENDPOINT_URL",
        })
    }
}

impl std::str::FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        PathBuf::from(text).try_into()
    }
}

impl From<Location> for PathBuf {
    fn from(location: Location) -> Self {
        match location {
            Location::Folder(root) => root,
            Location::Bucket(name) => name.to_string().into(),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        PathBuf::from(self.clone()).display().fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_never_becomes_a_folder() {
        let read = |text: &str| text.parse::<Location>().ok();
        for text in ["s3://b/p/q", "S3://b/p/q/", " s3://b/p/q\r"] {
            assert_eq!(read(text).unwrap().to_string(), "s3://b/p/q");
        }
        assert_eq!(read("s3://b/").unwrap().to_string(), "s3://b");
        for text in
            ["s3://", "s3:///p", "s3:/b", "gs://b", "https://b", "s3://b//p", "s3://b/../p", "s3://h:9000/b"]
        {
            assert_eq!(read(text), None, "{text}");
        }
        for text in ["s3", "/mnt/a:/b", "./s3://b"] {
            assert_eq!(read(text), Some(Location::Folder(text.into())));
        }
    }
}
