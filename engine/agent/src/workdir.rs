//! Where relative paths start.

use std::path::Path;

use dsec_proto::guest::Setup;

pub fn workdir(defaults: &Setup) -> &Path {
    Path::new(defaults.workdir.as_deref().unwrap_or("/"))
}
