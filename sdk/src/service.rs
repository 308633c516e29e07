//! Connections to services inside a sandbox.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use dsec_proto::limits::CHUNK_BYTES;
use dsec_proto::message::{Chunk, Connect, Connected, EndOfInput, Stream};
use dsec_proto::{Body, Call, Fault, Link};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{Error, Result, Sandbox};

type Waiting<T> = Option<Pin<Box<dyn Future<Output = dsec_proto::Result<T>> + Send>>>;

/// A TCP connection to a port in a sandbox. Its I/O errors hold an [`Error`]. Dropping it breaks the
/// connection, and what the service has not yet received may be lost.
pub struct ServiceStream {
    sandbox: Sandbox,
    call: Arc<Call>,
    unread: io::Cursor<Vec<u8>>,
    read_ended: bool,
    write_ended: bool,
    reading: Waiting<Option<Chunk>>,
    writing: Waiting<()>,
}

impl Sandbox {
    /// Connects to `port` on the sandbox's loopback, which needs no network.
    pub async fn connect(&self, port: u16) -> Result<ServiceStream> {
        let connect = |link: Link, _| async move {
            let call = link.call(Connect { sandbox: self.id().to_owned(), port, timeout_s: None }).await?;
            call.expect::<Connected>().await?;
            Ok(call)
        };
        let call = self.client().retry(connect).await?;
        Ok(ServiceStream {
            sandbox: self.clone(),
            call: Arc::new(call),
            unread: io::Cursor::default(),
            read_ended: false,
            write_ended: false,
            reading: None,
            writing: None,
        })
    }
}

impl ServiceStream {
    /// Once both directions have ended, waits until the service has had all that was sent.
    pub(crate) async fn closed(self) {
        let _ = self.call.receive().await;
    }

    /// A send that is dropped has sent nothing. So each poll starts afresh, with what the caller offers
    /// now, and the last attempt is kept only to wake it.
    fn poll_send(&mut self, context: &mut Context<'_>, body: Body) -> Poll<io::Result<()>> {
        let call = self.call.clone();
        let sending = self.writing.insert(Box::pin(async move { call.send(body).await }));
        sending.as_mut().poll(context).map_err(io_error)
    }
}

impl AsyncRead for ServiceStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        while this.unread.position() == this.unread.get_ref().len() as u64 && !this.read_ended {
            let call = this.call.clone();
            let reading = this.reading.get_or_insert_with(|| Box::pin(async move { call.next_item().await }));
            let received = ready!(reading.as_mut().poll(context));
            this.reading = None;
            match received.map_err(io_error)? {
                Some(chunk) => this.unread = io::Cursor::new(chunk.data),
                None => this.read_ended = true,
            }
        }
        Pin::new(&mut this.unread).poll_read(context, buffer)
    }
}

impl AsyncWrite for ServiceStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.write_ended {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let length = bytes.len().min(CHUNK_BYTES);
        let chunk = Chunk { stream: Stream::Data, data: bytes[..length].to_vec() };
        self.poll_send(context, chunk.into()).map_ok(|()| length)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.write_ended {
            ready!(self.poll_send(context, EndOfInput {}.into()))?;
            self.write_ended = true;
        }
        Poll::Ready(Ok(()))
    }
}

impl fmt::Debug for ServiceStream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ServiceStream").field("sandbox", &self.sandbox.id()).finish_non_exhaustive()
    }
}

fn io_error(fault: Fault) -> io::Error {
    let error = Error::from(fault);
    let kind = error.errno().map_or(io::ErrorKind::Other, |errno| io::Error::from_raw_os_error(errno).kind());
    io::Error::new(kind, error)
}
