//! A VM's part in a pack. A microVM's guest sends a tar, and a full VM's monitor its disk. Neither is trusted.

use dsec_proto::Result;
use dsec_proto::guest::Call;
use dsec_proto::message::Chunk;
use futures_lite::future;
use tokio::sync::mpsc;

use crate::backend::stillness::Stillness;
use crate::images::Upload;
use crate::runtime::on_own_thread;

/// Runs `publish` on a thread, with what `changes` sends if that is anything. The guest stands still until it has sent all.
pub async fn with_stream<T: Send + 'static>(
    stillness: &Stillness,
    changes: Call,
    publish: impl FnOnce(Option<Upload>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let mut next = stillness.during(changes.next_item::<Chunk>()).await?;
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
    let (fed, published): (Result<()>, _) =
        future::zip(stillness.during(feed), on_own_thread(|| publish(stream))).await;
    fed.and(published)
}
