//! Whether gateways should give the node no new work.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dsec_proto::{Fault, Result};

use crate::runtime::offload;

/// In the root, so that a node that is restarted for repairs stays out of use.
const FILE: &str = "draining";
static IS_DRAINING: AtomicBool = AtomicBool::new(false);

pub fn recall(root: &Path) {
    IS_DRAINING.store(root.join(FILE).exists(), Relaxed);
}

pub fn is_draining() -> bool {
    IS_DRAINING.load(Relaxed)
}

pub async fn set(root: &Path, is_draining: bool) -> Result<()> {
    let path = root.join(FILE);
    match offload(move || if is_draining { File::create(path).map(drop) } else { fs::remove_file(path) })
        .await
    {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Fault::file(FILE, &error)),
        _ => Ok(()).inspect(|()| IS_DRAINING.store(is_draining, Relaxed)),
    }
}
