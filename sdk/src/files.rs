//! The calls on a sandbox's files that move no contents.

use dsec_proto::limits::{MAX_LISTED_FILES, within};
use dsec_proto::message::{
    self, CloseWatcher, Done, MakeFolder, MoveFile, OpenWatcher, ReadWatcher, RemoveFile, StatFile,
};
pub use dsec_proto::message::{Change, FileEvent, FileInfo};
use dsec_proto::{Body, Call, Fault};

use crate::{Client, Result, Sandbox};

/// Notes what happens in a folder, until it is closed or its sandbox ends.
#[derive(Clone, Debug)]
pub struct Watcher {
    sandbox: Sandbox,
    number: u64,
}

impl Sandbox {
    /// A link at `path` is not followed.
    pub async fn stat(&self, path: &str) -> Result<FileInfo> {
        let found = self.list_files(path, 0).await?.pop();
        Ok(found.ok_or_else(|| Fault::protocol("a file has no info"))?)
    }

    /// All that is in a folder, down to `depth`.
    pub async fn list_files(&self, path: &str, depth: u32) -> Result<Vec<FileInfo>> {
        self.client()
            .stat(StatFile { sandbox: self.id().to_owned(), path: path.into(), user: None, depth })
            .await
    }

    /// With its parents. That it is there already is an error.
    pub async fn make_folder(&self, path: &str) -> Result<()> {
        let request =
            MakeFolder { sandbox: self.id().to_owned(), path: path.into(), ..MakeFolder::default() };
        self.client().ask_once::<Done>(request).await.map(drop)
    }

    pub async fn move_file(&self, source: &str, path: &str) -> Result<()> {
        let (sandbox, source, path) = (self.id().to_owned(), source.into(), path.into());
        self.client()
            .ask_once::<Done>(MoveFile { sandbox, source, path, ..MoveFile::default() })
            .await
            .map(drop)
    }

    /// A folder goes with all that is in it. What is not there is no error.
    pub async fn remove_file(&self, path: &str) -> Result<()> {
        let request = RemoveFile { sandbox: self.id().to_owned(), path: path.into(), user: None };
        self.client().ask::<Done>(request).await.map(drop)
    }

    pub async fn watch(&self, path: &str, recursive: bool) -> Result<Watcher> {
        let request = OpenWatcher { sandbox: self.id().to_owned(), path: path.into(), user: None, recursive };
        Ok(self.watcher(self.client().ask_once::<message::Watcher>(request).await?.number))
    }

    /// A handle, without asking the node.
    pub fn watcher(&self, number: u64) -> Watcher {
        Watcher { sandbox: self.clone(), number }
    }
}

impl Watcher {
    pub fn number(&self) -> u64 {
        self.number
    }

    /// All that has happened since the last call. With `waits`, that is at least one thing.
    pub async fn events(&self, waits: bool) -> Result<Vec<FileEvent>> {
        let request = ReadWatcher { sandbox: self.sandbox.id().to_owned(), watcher: self.number, waits };
        bounded(self.sandbox.client().call(request).await?).await
    }

    pub async fn close(&self) -> Result<()> {
        let request = CloseWatcher { sandbox: self.sandbox.id().to_owned(), watcher: self.number };
        self.sandbox.client().remove(request, dsec_proto::Code::SessionNotFound).await
    }
}

#[doc(hidden)]
impl Client {
    pub async fn stat(&self, request: StatFile) -> Result<Vec<FileInfo>> {
        let request = &request;
        self.retry(|link, _| async move { bounded(link.call(request.clone()).await?).await }).await
    }

    /// For a call that is not safe to repeat.
    pub async fn ask_once<T: TryFrom<Body, Error = Fault>>(&self, request: impl Into<Body>) -> Result<T> {
        Ok(self.call(request).await?.expect().await?)
    }
}

async fn bounded<T: TryFrom<Body, Error = Fault>>(call: Call) -> Result<Vec<T>> {
    let mut items = Vec::new();
    while let Some(item) = call.next_item().await? {
        items.push(item);
        within("the number of files that the sandbox sent", items.len(), 0..=MAX_LISTED_FILES)?;
    }
    Ok(items)
}
