//! Requests for which a missing image is an answer, and no fault to count.

use std::sync::LazyLock;

use crate::message::{Done, Pull};
use crate::project::{BUILD_CACHE_PREFIX, TEMPORARY_PREFIX};
use crate::{Body, Code, Result};

static FINE: LazyLock<Result<Body>> = LazyLock::new(|| Ok(Done {}.into()));

impl Body {
    /// It asks whether an image or a cached step is there, or clears a name that may never have been used.
    pub fn may_miss_image(&self) -> bool {
        match self {
            Body::FindImage(request) => request.pull == Pull::Never,
            Body::TagImage(request) => request.source.starts_with(BUILD_CACHE_PREFIX),
            Body::RemoveImage(request) => request.name.starts_with(TEMPORARY_PREFIX),
            _ => false,
        }
    }
}

/// What metrics count of a call's outcome.
pub fn counted(outcome: &Result<Body>, may_miss_image: bool) -> &Result<Body> {
    match outcome {
        Err(fault) if may_miss_image && fault.code == Code::ImageNotFound => &FINE,
        _ => outcome,
    }
}
