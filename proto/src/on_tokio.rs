//! Tokio's sockets, for the ends that run on it.

use std::io;

use futures_lite::future;
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::SetOnce;

use crate::guest::Call;
use crate::limits::CHUNK_BYTES;
use crate::message::{Chunk, Connected, EndOfInput, Stream};
use crate::socket::{self, Socket};
use crate::{Code, Fault, Result};

macro_rules! sockets {
    ($($stream:ty),*) => {$(
        impl Socket for $stream {
            async fn readable(&self) -> io::Result<()> {
                tokio::task::coop::consume_budget().await;
                self.readable().await
            }

            async fn writable(&self) -> io::Result<()> {
                self.writable().await
            }

            fn try_read(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
                self.try_read_buf(buffer)
            }

            fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
                self.try_write(bytes)
            }
        }
    )*};
}

sockets!(TcpStream, UnixStream);

/// Answers a `Connect` call with the connection to `port` that `connecting` makes. Nothing that the service says is
/// passed on unless `vouch` succeeds after it.
pub async fn relay_service(
    call: &Call,
    port: u16,
    connecting: impl Future<Output = io::Result<TcpStream>>,
    vouch: impl Fn() -> Result<()>,
) -> Result<()> {
    const EPIPE: i32 = 32;
    if port == 0 {
        return Err(Fault::invalid("a port must be from 1 to 65535, not 0"));
    }
    let broken = |error: io::Error| {
        error.downcast().unwrap_or_else(|error: io::Error| Fault {
            errno: error.raw_os_error().unwrap_or(EPIPE),
            ..Fault::new(Code::Service, format!("port {port} of the sandbox: {error}"))
        })
    };
    let mut service = connecting.await.map_err(broken)?;
    service.set_nodelay(true).map_err(broken)?;
    call.send(Connected {}).await?;
    let (mut reader, mut writer) = service.split();

    // A service may answer and hang up with input unread, and its answer must still arrive. So a failed
    // write only ends the writing, and is reported once all has been read.
    let (read_all, write_failed) = (SetOnce::new(), SetOnce::new());
    let inward = async {
        while let Some(Chunk { data, .. }) = call.next_item().await? {
            if let Err(error) = socket::write_all(writer.as_ref(), &data).await {
                let _ = write_failed.set(());
                read_all.wait().await;
                return Err(broken(error));
            }
        }
        // This fails only after a reset, which the reading reports.
        let _ = tokio::io::AsyncWriteExt::shutdown(&mut writer).await;
        Ok(())
    };
    let outward = async {
        loop {
            reader.readable().await.map_err(broken)?;
            let mut data = Vec::with_capacity(CHUNK_BYTES);
            let read = tokio::io::AsyncReadExt::read_buf(&mut reader, &mut data).await;
            if vouch().and(read.map_err(broken))? == 0 {
                break;
            }
            call.send(Chunk { stream: Stream::Data, data }).await?;
        }
        // The write has taken the error of a reset, and this end must not pass for a clean one.
        if !write_failed.initialized() {
            call.send(EndOfInput {}).await?;
        }
        let _ = read_all.set(());
        Ok(())
    };
    future::try_zip(inward, outward).await.map(drop)
}
