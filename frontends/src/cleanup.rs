//! What must be undone on the node when a request is dropped, as it is when its client hangs up.

use tokio::sync::oneshot;

/// Does its work once it is dropped.
pub struct Cleanup(oneshot::Sender<()>);

impl Cleanup {
    pub fn new(work: impl Future + Send + 'static) -> Self {
        let (cancel, cancelled) = oneshot::channel();
        tokio::spawn(async move {
            if cancelled.await.is_err() {
                work.await;
            }
        });
        Self(cancel)
    }

    pub fn cancel(self) {
        let _ = self.0.send(());
    }
}
