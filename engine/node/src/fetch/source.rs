//! A layer's blob in the store, read without blocking the shard.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dsec_cache::message::{Cause, Failure};
use dsec_image::blob::{Blob, Index};
use dsec_image::objects::{Object, RemoteObject};
use dsec_image::{Digest, ErrorKind, Store};
use tokio::sync::Mutex;

use crate::runtime::{RingFile, on_own_thread};
use crate::timer::Timer;

/// For how long a read that meets I/O errors is tried again, while somebody waits for it and while nobody does.
const PATIENCE: Duration = Duration::from_secs(60);
const PATIENCE_IF_UNAWAITED: Duration = Duration::from_secs(4);
/// The pause between two tries is as long as they have taken so far, up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct Source {
    store: Store,
    layer: Digest,
    /// One descriptor for as long as it works, since opening is what costs most on 3FS.
    blob: Mutex<Option<Rc<OpenBlob>>>,
    /// Then each read opens it again, since an import may repair it at any time.
    was_damaged: Cell<bool>,
}

#[derive(Debug)]
struct OpenBlob {
    reader: Reader,
    index: Index,
}

#[derive(Debug)]
enum Reader {
    Ring(RingFile),
    /// Each read has a thread of its own. The queue limits how many are under way.
    Remote(Arc<dyn RemoteObject>),
}

impl OpenBlob {
    fn new((object, index): (Object, Index)) -> Rc<Self> {
        let reader = match object {
            Object::File(file) => Reader::Ring(RingFile::new(file)),
            Object::Remote(remote) => Reader::Remote(remote),
        };
        Rc::new(Self { reader, index })
    }

    /// Gives fewer bytes only at the end of the blob.
    async fn read_at(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let remote = match &self.reader {
            Reader::Ring(file) => return file.read_at(offset, length).await,
            Reader::Remote(remote) => remote.clone(),
        };
        let left = usize::try_from(remote.size_bytes().saturating_sub(offset)).unwrap_or(usize::MAX);
        let mut bytes = vec![0; length.min(left)];
        let read = on_own_thread(move || Ok(remote.read_exact_at(&mut bytes, offset).map(|()| bytes)));
        read.await.map_err(|fault| io::Error::other(fault.message))?
    }
}

/// Frames as the store has them, not yet verified. A blob that was cut short gives too few bytes.
#[derive(Debug)]
pub struct Frames {
    pub lengths: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Source {
    pub fn new(store: Store, layer: Digest, blob: (Object, Index)) -> Self {
        Self { store, layer, blob: Mutex::new(Some(OpenBlob::new(blob))), was_damaged: Cell::new(false) }
    }

    /// The first read opens the blob.
    pub fn unopened(store: Store, layer: Digest) -> Self {
        Self { store, layer, blob: Mutex::new(None), was_damaged: Cell::new(false) }
    }

    pub fn is_remote(&self) -> bool {
        self.store.is_remote()
    }

    /// Blocks.
    pub fn open_blob(store: &Store, layer: &Digest) -> Result<(Object, Index), dsec_image::Error> {
        let (object, index) = store.open_leased(layer).map(Blob::into_parts)?;
        if let Object::File(file) = &object {
            // The queue decides what is read ahead.
            let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::Random);
        }
        Ok((object, index))
    }

    /// Makes the next read open the blob again.
    pub fn distrust(&self, cause: Cause) {
        self.was_damaged.update(|was| was || matches!(cause, Cause::Damage));
        // Whoever has the lock is opening it already.
        if let Ok(mut blob) = self.blob.try_lock() {
            *blob = None;
        }
    }

    pub async fn read(
        &self,
        chunks: Range<usize>,
        timer: &Timer,
        is_awaited: impl Fn() -> bool,
    ) -> Result<Frames, Failure> {
        let start = timer.now();
        loop {
            let (outcome, waited) = (self.read_once(chunks.clone()).await, timer.now() - start);
            let patience = if is_awaited() { PATIENCE } else { PATIENCE_IF_UNAWAITED };
            match outcome {
                Err(Failure { cause: Cause::Io, .. }) if waited < patience => self.distrust(Cause::Io),
                outcome => return outcome,
            }
            timer.sleep(waited.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        }
    }

    async fn read_once(&self, chunks: Range<usize>) -> Result<Frames, Failure> {
        let blob = self.blob().await?;
        let extent =
            blob.index.extent(chunks).ok_or_else(|| Failure::new(Cause::Damage, "its index is corrupt"))?;
        let bytes = blob.read_at(extent.offset, extent.frame_bytes.iter().sum()).await;
        let bytes = bytes.map_err(|error| Failure::new(Cause::Io, format!("the store failed: {error}")))?;
        Ok(Frames { lengths: extent.frame_bytes, bytes })
    }

    async fn blob(&self) -> Result<Rc<OpenBlob>, Failure> {
        let mut blob = self.blob.lock().await;
        if let Some(blob) = blob.as_ref().filter(|_| !self.was_damaged.get()) {
            return Ok(blob.clone());
        }
        let (store, layer) = (self.store.clone(), self.layer);
        let opened = on_own_thread(move || Ok(Self::open_blob(&store, &layer))).await;
        let opened = opened.map_err(|fault| Failure::new(Cause::Io, fault.message))?.map_err(|error| {
            let cause = if error.kind() == ErrorKind::Io { Cause::Io } else { Cause::Damage };
            Failure::new(cause, error.to_string())
        })?;
        Ok(blob.insert(OpenBlob::new(opened)).clone())
    }
}
