//! Volumes: folders of this machine, as under Docker. Each is `NAME/_data`, beside `NAME/volume.json`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::record::new_id;
use crate::failure::{Failure, Result};
use crate::spec::check_name;
use crate::time::now_unix_s;

const VERSION: u32 = 1;
const ANONYMOUS_LABEL: &str = "com.docker.volume.anonymous";

#[derive(Debug)]
pub struct Volumes(PathBuf);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    version: u32,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub created_unix_s: f64,
}

impl Volume {
    pub fn is_anonymous(&self) -> bool {
        self.labels.contains_key(ANONYMOUS_LABEL)
    }
}

impl Volumes {
    pub fn new(data_root: &Path) -> Self {
        Self(data_root.join("volumes"))
    }

    pub fn data(&self, name: &str) -> PathBuf {
        self.0.join(name).join("_data")
    }

    pub fn find(&self, name: &str) -> Result<Volume> {
        let missing = || Failure::not_found(format!("get {name:.256}: no such volume"));
        check_name("volume", name).map_err(|_| missing())?;
        let text = match fs::read(self.0.join(name).join("volume.json")) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(missing()),
            read => read?,
        };
        let volume = serde_json::from_slice(&text).ok().filter(|volume: &Volume| volume.version == VERSION);
        volume.ok_or_else(|| {
            Failure::internal(format!("the record of the volume {name} is damaged, or of a later release"))
        })
    }

    pub fn all(&self) -> Vec<Volume> {
        let names = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.filter_map(|name| self.find(name.to_str()?).ok()).collect()
    }

    /// One that is there stays as it is.
    pub fn ensure(&self, name: Option<String>, mut labels: BTreeMap<String, String>) -> Result<Volume> {
        labels.extend(name.is_none().then(|| (ANONYMOUS_LABEL.into(), String::new())));
        let name = name.map_or_else(new_id, Ok)?;
        check_name("volume", &name)?;
        if self.0.join(&name).exists() {
            return self.find(&name);
        }
        let volume = Volume { version: VERSION, name, labels, created_unix_s: now_unix_s().floor() };
        let make = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            let draft = tempfile::tempdir_in(&self.0)?;
            fs::create_dir(draft.path().join("_data"))?;
            crate::share::give_folder(&draft.path().join("_data"), 0, 0, 0o755)?;
            let mut file = fs::File::create_new(draft.path().join("volume.json"))?;
            serde_json::to_writer(&mut file, &volume)?;
            file.sync_all()?;
            fs::rename(draft.path(), self.0.join(&volume.name))
        };
        let failed = |error: io::Error| {
            Failure::internal(format!(
                "cannot make a volume in {}: {error}; see --data-root",
                self.0.display()
            ))
        };
        make().map_err(failed).map(|()| volume)
    }

    /// Gives the size of its files.
    pub async fn remove(&self, name: &str) -> Result<u64> {
        self.find(name)?;
        let doomed = tempfile::tempdir_in(&self.0)?;
        fs::rename(self.0.join(name), doomed.path())?;
        let remove = move || {
            let files = walkdir::WalkDir::new(doomed.path().join("_data"))
                .into_iter()
                .flatten()
                .filter(|it| it.file_type().is_file());
            let bytes = files.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum();
            doomed.close().map(|()| bytes)
        };
        Ok(tokio::task::spawn_blocking(remove).await.map_err(Failure::internal)??)
    }
}
