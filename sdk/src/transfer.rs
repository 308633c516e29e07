//! Joins blocking readers and writers to a call, through a pipe, in bounded memory.

use std::fmt::Display;
use std::io::{self, PipeReader, Write};
use std::path::Path;

use dsec_proto::limits::CHUNK_BYTES;
use dsec_proto::message::{Chunk, EndOfInput, Stream};
use dsec_proto::{Body, Call, Fault, Result};
use futures_lite::future;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::task::{JoinHandle, spawn_blocking};

/// Sends what `produce` writes as the call's input, and gives the answer. `local` names what it reads.
pub async fn send<T: TryFrom<Body, Error = Fault>>(
    call: &Call,
    local: impl Display,
    produce: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> Result<T> {
    let (reader, mut writer) = io::pipe().map_err(Fault::internal)?;
    let mut reader = pipe::Receiver::from_owned_fd(reader.into()).map_err(Fault::internal)?;
    let producer = spawn_blocking(move || produce(&mut writer));
    let feed = async {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let length @ 1.. = reader.read(&mut buffer).await.map_err(Fault::internal)? {
            call.send_bytes(Stream::Data, &buffer[..length]).await?;
        }
        // Without the end of input, the node never takes a part for the whole.
        finished(producer, |error| Fault::file(local, error).by_caller()).await?;
        call.send(EndOfInput {}).await?;
        future::pending().await
    };
    future::or(feed, call.expect()).await
}

/// Of the names, modes and contents at `local`.
pub async fn fingerprint(local: &Path) -> Result<String> {
    let (source, mut hasher) = (local.to_owned(), blake3::Hasher::new());
    let hash = move || dsec_archive::pack_canonical(&source, &mut hasher).map(|()| hasher.finalize());
    let hash = spawn_blocking(hash).await.map_err(Fault::internal)?;
    Ok(hash.map_err(|error| Fault::file(local.display(), &error).by_caller())?.to_string())
}

/// Gives the call's output to `consume`. `local` names what it writes.
pub async fn receive(
    call: &Call,
    local: impl Display,
    consume: impl FnOnce(PipeReader) -> io::Result<()> + Send + 'static,
) -> Result<()> {
    let (reader, writer) = io::pipe().map_err(Fault::internal)?;
    let mut writer = pipe::Sender::from_owned_fd(writer.into()).map_err(Fault::internal)?;
    let consumer = spawn_blocking(|| consume(reader));
    let copy = async {
        while let Some(Chunk { data, .. }) = call.next_item().await? {
            if writer.write_all(&data).await.is_err() {
                return Ok(false);
            }
        }
        Ok::<_, Fault>(true)
    };
    let has_ended = copy.await;
    drop(writer);
    // Also after a fault, so that the consumer is not still writing when the call is repeated.
    let consumed = finished(consumer, |error| Fault::of_download(local, error)).await;
    if !has_ended? && consumed.is_ok() {
        // The consumer had all that it needs. The sender's verdict is still to come.
        while call.next_item::<Chunk>().await?.is_some() {}
    }
    consumed
}

async fn finished(work: JoinHandle<io::Result<()>>, fault: impl FnOnce(&io::Error) -> Fault) -> Result<()> {
    work.await.map_err(Fault::internal)?.map_err(|error| fault(&error))
}
