//! A VM's part in a `PackDiff`. A microVM's guest sends a tar, and a full VM's monitor its disk. Neither is trusted.

use dsec_proto::message::{Chunk, Done, Flush, ReadChanges, ReadDisk};
use dsec_proto::{Call, Result};
use futures_lite::future;
use tokio::sync::mpsc;

use super::{FullGuest, Guest};
use crate::images::Upload;
use crate::runtime::on_own_thread;

impl Guest<'_> {
    /// Runs `publish` on a thread, with the tar if there is any. The guest's commands stand still meanwhile.
    pub async fn with_changes<T: Send + 'static>(
        self,
        request: ReadChanges,
        publish: impl FnOnce(Option<Upload>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        with_stream(self.sandbox.agent().call(request).await?, publish).await
    }
}

impl FullGuest<'_> {
    /// The same with what the disk has over its lowest `kept_layers`.
    pub async fn with_disk<T: Send + 'static>(
        self,
        call: &Call,
        kept_layers: u32,
        publish: impl FnOnce(Option<Upload>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        // A guest that has halted meanwhile has written all that it will.
        if self.guest.has_agent() {
            let flushed = call.unless_failed(self.guest.sandbox.agent().ask::<Done>(Flush {})).await;
            flushed.map(drop).or_else(|fault| if self.full.has_halted() { Ok(()) } else { Err(fault) })?;
        }
        with_stream(self.full.monitor.call(ReadDisk { kept_layers }).await?, publish).await
    }
}

async fn with_stream<T: Send + 'static>(
    changes: Call,
    publish: impl FnOnce(Option<Upload>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let mut next = changes.next_item::<Chunk>().await?;
    let (chunks, incoming) = mpsc::channel(4);
    let stream = next.is_some().then(|| Upload::new(incoming));
    let feed = async move {
        while let Some(Chunk { data, .. }) = next
            && chunks.send(Some(data)).await.is_ok()
        {
            next = changes.next_item().await?;
        }
        let _ = chunks.send(None).await;
        Ok(())
    };
    let (fed, published): (Result<()>, _) = future::zip(feed, on_own_thread(|| publish(stream))).await;
    fed.and(published)
}
