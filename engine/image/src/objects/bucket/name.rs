//! `s3://BUCKET/PREFIX`.

use std::fmt;

use object_store::path::Path;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BucketName {
    pub(super) bucket: String,
    /// Empty, or ending in a slash.
    pub(super) prefix: String,
}

impl BucketName {
    /// Reads what follows `s3://`.
    pub fn parse(text: &str) -> Option<Self> {
        let (bucket, prefix) = text.split_once('/').unwrap_or((text, ""));
        let is_plain = bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        let prefix = Path::parse(prefix)
            .ok()
            .filter(|_| is_plain && !bucket.is_empty() && !prefix.starts_with('/'))?;
        let prefix = prefix.parts().map(|part| format!("{}/", part.as_ref())).collect();
        Some(Self { bucket: bucket.to_owned(), prefix })
    }
}

impl fmt::Display for BucketName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "s3://{}", format!("{}/{}", self.bucket, self.prefix).trim_end_matches('/'))
    }
}
