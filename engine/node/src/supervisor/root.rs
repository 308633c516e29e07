//! The node's own directory: who has it, and which node it is.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use dsec_linux::{Context, Error, Result};
use serde::{Deserialize, Serialize};

const IDENTITY_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Identity {
    version: u32,
    node_id: u32,
}

#[derive(Debug)]
pub struct Root {
    pub path: PathBuf,
    /// Part of every sandbox id, and the same across restarts.
    pub node_id: u32,
    _lock: File,
}

impl Root {
    pub fn claim(path: &Path) -> Result<Self> {
        let step = format!("use {path:?} as the node's root");
        let path = fs::create_dir_all(path).and_then(|()| path.canonicalize()).step(&step)?;
        let lock =
            File::options().append(true).create(true).mode(0o600).open(path.join("lock")).step(&step)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Err(Error::new(step, "another node is running there")),
            outcome => outcome.step(&step)?,
        }
        match identity(&path.join("node.json")).step(format_args!("keep node.json in {path:?}"))? {
            Identity { version: IDENTITY_VERSION, node_id } => Ok(Self { path, node_id, _lock: lock }),
            Identity { version, .. } => {
                Err(Error::new(step, format!("a newer dsec left it, at version {version}")))
            }
        }
    }
}

fn identity(path: &Path) -> io::Result<Identity> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let identity =
                Identity { version: IDENTITY_VERSION, node_id: getrandom::u32().map_err(io::Error::other)? };
            let draft = path.with_extension("new");
            let mut file = File::create(&draft)?;
            file.write_all(&serde_json::to_vec(&identity)?)?;
            file.sync_all()?;
            fs::rename(draft, path).map(|()| identity)
        }
        bytes => Ok(serde_json::from_slice(&bytes?)?),
    }
}

/// Makes a directory if need be, for root alone since images may hold secrets, and gives its absolute path.
pub fn private_directory(path: &Path) -> Result<PathBuf> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.and_then(|()| path.canonicalize()).step(format_args!("create {path:?}"))
}
