//! What a node and a gateway must agree on about projects.

use std::borrow::Cow;

use crate::link::Call;
use crate::schema::Protocol;

/// That of all that a lone node holds. Every project can use its images, but for the packed ones.
pub const DEFAULT: &str = "default";

/// How the names of images begin that last for one fork or one build. The Unix time of its making comes next.
/// No registry has a name like it, so none is ever asked for one.
pub const TEMPORARY_PREFIX: &str = "_tmp/";

/// How the names of cached steps begin. Removing any of them is safe.
pub const BUILD_CACHE_PREFIX: &str = "_build/";

/// On a build's sandboxes, with the name of the image, which may be empty.
pub const BUILD_LABEL: &str = "dsec.build";

/// The project in which a call makes things. One that is confined to none sees the sandboxes of all.
pub fn of(call: &Call<impl Protocol>) -> &str {
    call.project.as_deref().unwrap_or(DEFAULT)
}

/// A create's key or attempt, as the journal has it.
pub fn scoped<'a>(project: &str, name: &'a str) -> Cow<'a, str> {
    if project == DEFAULT { name.into() } else { format!("\0{project}\0{name}").into() }
}

/// The inverse of [`scoped`].
pub fn unscoped(name: &str) -> &str {
    name.strip_prefix('\0').and_then(|rest| rest.split_once('\0')).map_or(name, |(_, name)| name)
}
