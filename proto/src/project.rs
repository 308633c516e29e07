//! What a node and a gateway must agree on about projects.

use std::borrow::Cow;

/// That of all that a lone node holds. Every project can use its images, but for the packed ones.
pub const DEFAULT: &str = "default";

/// A create's key or attempt, as the journal has it.
pub fn scoped<'a>(project: &str, name: &'a str) -> Cow<'a, str> {
    if project == DEFAULT { name.into() } else { format!("\0{project}\0{name}").into() }
}

/// The inverse of [`scoped`].
pub fn unscoped(name: &str) -> &str {
    name.strip_prefix('\0').and_then(|rest| rest.split_once('\0')).map_or(name, |(_, name)| name)
}
