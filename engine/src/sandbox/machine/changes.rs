//! A microVM's part in a `PackDiff`. Only the guest can read its disk, so it sends the tar, which is untrusted.

use dsec_proto::Result;
use dsec_proto::message::{Chunk, ReadChanges};
use futures_lite::future;
use tokio::sync::mpsc;

use super::Guest;
use crate::images::Upload;
use crate::runtime::on_own_thread;

impl Guest<'_> {
    /// Runs `publish` on a thread, with the tar if there is any. The guest's commands stand still meanwhile.
    pub async fn with_changes<T: Send + 'static>(
        self,
        request: ReadChanges,
        publish: impl FnOnce(Option<Upload>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let changes = self.sandbox.agent.call(request).await?;
        let mut next = changes.next_item::<Chunk>().await?;
        let (chunks, incoming) = mpsc::channel(4);
        let tar = next.is_some().then(|| Upload::new(incoming));
        let feed = async move {
            while let Some(Chunk { data, .. }) = next
                && chunks.send(Some(data)).await.is_ok()
            {
                next = changes.next_item().await?;
            }
            let _ = chunks.send(None).await;
            Ok(())
        };
        let (fed, published): (Result<()>, _) = future::zip(feed, on_own_thread(|| publish(tar))).await;
        fed.and(published)
    }
}
