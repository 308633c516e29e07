//! Docker's requests as dsec's. A field that would change behaviour and cannot be honoured is refused by name.

pub mod config;
pub mod endpoint;
mod fields;
mod filters;
pub mod host;
pub mod mounts;
pub mod network;
pub mod ports;
pub mod reference;

pub use fields::Fields;
pub use filters::Filters;

use crate::failure::{Failure, Result};

/// Of a container or a volume.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    if (2..=253).contains(&name.len())
        && name.as_bytes()[0].is_ascii_alphanumeric()
        && name.bytes().all(is_plain)
    {
        return Ok(());
    }
    Err(Failure::invalid(format!(
        "Invalid {what} name ({name:.256}), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed"
    )))
}
