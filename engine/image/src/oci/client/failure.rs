//! Why a request gave nothing.

use std::time::Duration;

use crate::{ArchiveError, Error};

/// No text here quotes a body or a whole URL: one may hold a token, and the other a signature.
#[derive(Debug)]
pub enum Failure {
    Absent,
    Denied,
    /// Another try may work.
    Transient(String),
    /// It wants fewer requests, and may have said for how long.
    Throttled(Option<Duration>),
    /// Not worth another try in this pull.
    Unavailable(String),
    /// By the operator's rules.
    Forbidden(String),
    BadImage(Error),
}

impl From<ArchiveError> for Failure {
    fn from(error: ArchiveError) -> Self {
        Self::BadImage(error.into())
    }
}
