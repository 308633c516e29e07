//! A URL's parameters.

use std::str::FromStr;

use hyper::Uri;

use super::error::{Error, Result};

/// Each is taken by its name, and one that is left over is refused.
pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn of(uri: &Uri) -> Self {
        Self(form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect())
    }

    /// For one that may be given many times.
    pub fn take_all(&mut self, name: &str) -> Vec<String> {
        self.0.extract_if(.., |(own, _)| own == name).map(|(_, value)| value).collect()
    }

    pub fn take<T: FromStr>(&mut self, name: &str) -> Result<Option<T>> {
        match &self.take_all(name)[..] {
            [] => Ok(None),
            [text] => {
                text.parse().map(Some).map_err(|_| Error::invalid(format!("`{name}` cannot be '{text:.64}'")))
            }
            _ => Err(Error::invalid(format!("give `{name}` once"))),
        }
    }

    pub fn finish(self) -> Result<()> {
        self.0
            .first()
            .map_or(Ok(()), |(name, _)| Err(Error::unsupported(name, "this path has no such parameter")))
    }
}
