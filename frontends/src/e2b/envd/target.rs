//! The sandbox that a request is for, and the user that it names.
//!
//! As in envd, files are read and written by root. The user is given what is made, and relative paths start from its home.

use dsec_proto::message::{FileInfo, StatFile};
use hyper::StatusCode;

use crate::e2b::error::{Error, Result};
use crate::e2b::instance::Instance;
use crate::e2b::transfer::{self, ROOT};
use crate::e2b::users::User;

pub struct Target {
    pub instance: Instance,
    pub user: User,
    /// Otherwise the user is the template's.
    pub is_named: bool,
}

impl Target {
    pub async fn new(instance: Instance, named: Option<String>) -> Result<Self> {
        let named = named.filter(|name| !name.is_empty());
        let spec = named.as_deref().or(instance.record.user.as_deref()).unwrap_or("root");
        let user = User::new(&instance.client, instance.id(), spec);
        if named.as_ref().is_some_and(|name| name != "root") {
            user.home().await?;
        }
        Ok(Self { instance, user, is_named: named.is_some() })
    }

    pub fn id(&self) -> String {
        self.instance.id().into()
    }

    /// For a stream, whose next call would wake a sandbox that has been paused since.
    pub async fn require_awake(&self) -> Result<()> {
        Instance::find(&self.instance.client, self.instance.id())
            .await?
            .require_running(StatusCode::BAD_GATEWAY)
            .map(drop)
    }

    /// An empty path is the template's working directory.
    pub async fn resolve(&self, path: &str) -> Result<String> {
        self.user
            .resolve(self.instance.record.workdir.as_deref().filter(|_| path.is_empty()).unwrap_or(path))
            .await
    }

    pub async fn stat(&self, path: &str) -> Result<FileInfo> {
        self.list(path, 0).await?.pop().ok_or_else(|| Error::of_platform("a file has no info"))
    }

    pub async fn list(&self, path: &str, depth: u32) -> Result<Vec<FileInfo>> {
        let request = StatFile { sandbox: self.id(), path: path.into(), user: Some(ROOT.into()), depth };
        transfer::list(&self.instance.client, request.into(), text_bytes).await
    }

    /// A link is followed.
    pub async fn is_folder(&self, path: &str) -> Result<bool> {
        let FileInfo { mode, target_mode, .. } = self.stat(path).await?;
        Ok(target_mode.unwrap_or(mode) & libc::S_IFMT == libc::S_IFDIR)
    }
}

fn text_bytes(file: &FileInfo) -> usize {
    let xattrs = file.xattrs.iter().map(|pair| size_of_val(pair) + pair.name.len() + pair.value.len());
    file.path.len() + file.link_target.as_ref().map_or(0, String::len) + xattrs.sum::<usize>()
}
