//! What follows the head of a message that this server sends.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use hyper::body::{Bytes, Frame, SizeHint};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

type Producer = Pin<Box<dyn Future<Output = io::Result<()>> + Send>>;

#[derive(Default)]
pub struct Body {
    content: Content,
    held: Vec<Box<dyn Send>>,
}

#[derive(Default)]
enum Content {
    #[default]
    Empty,
    Whole(Bytes),
    Stream(Option<Producer>, mpsc::Receiver<Bytes>),
    Tunnel(Upgraded),
}

/// Takes a stream's pieces, at the pace of its reader.
#[derive(Clone, Debug)]
pub struct Sink(mpsc::Sender<Bytes>);

impl Sink {
    pub async fn send(&self, piece: impl Into<Bytes>) {
        // The receiver is dropped only together with the producer.
        let _ = self.0.send(piece.into()).await;
    }
}

impl Body {
    /// `produce` runs only while the body is being read, and is dropped with it. If it fails, the connection breaks,
    /// so that no part passes for the whole.
    pub fn stream<F>(produce: impl FnOnce(Sink) -> F) -> Self
    where
        F: Future<Output = io::Result<()>> + Send + 'static,
    {
        let (sender, pieces) = mpsc::channel(1);
        Self::of(Content::Stream(Some(Box::pin(produce(Sink(sender)))), pieces))
    }

    /// For a reply that switches protocols. From then on the client talks to `peer`.
    pub fn tunnel(peer: Upgraded) -> Self {
        Self::of(Content::Tunnel(peer))
    }

    /// Keeps `guard` until the body has been sent, or given up.
    pub fn holding(mut self, guard: impl Send + 'static) -> Self {
        self.held.push(Box::new(guard));
        self
    }

    /// Runs a tunnel to its end. `early` is what the client has sent already.
    pub(super) async fn join(
        self,
        client: &mut (impl AsyncRead + AsyncWrite + Unpin),
        early: &[u8],
    ) -> io::Result<()> {
        let Self { content: Content::Tunnel(peer), held: _held } = self else { return Ok(()) };
        let mut peer = TokioIo::new(peer);
        peer.write_all(early).await?;
        tokio::io::copy_bidirectional(client, &mut peer).await.map(drop)
    }

    fn of(content: Content) -> Self {
        Self { content, held: Vec::new() }
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Body").finish_non_exhaustive()
    }
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Self {
        Self::of(Content::Whole(bytes))
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let piece = match &mut self.content {
            Content::Empty | Content::Tunnel(_) => Poll::Ready(None),
            Content::Whole(bytes) => {
                let bytes = std::mem::take(bytes);
                self.content = Content::Empty;
                Poll::Ready(Some(bytes))
            }
            Content::Stream(producer, pieces) => {
                if let Some(Poll::Ready(outcome)) = producer.as_mut().map(|it| it.as_mut().poll(context)) {
                    *producer = None;
                    outcome?;
                }
                pieces.poll_recv(context)
            }
        };
        piece.map(|piece| piece.map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.content, Content::Empty)
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Empty | Content::Tunnel(_) => SizeHint::with_exact(0),
            Content::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Content::Stream(..) => SizeHint::default(),
        }
    }
}
