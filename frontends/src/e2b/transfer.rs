//! Streams to and from a sandbox, in bounded memory.

use dsec_proto::limits::CHUNK_BYTES;
use dsec_proto::message::{Chunk, Done, EndOfInput, ReadFile, Stream};
use dsec_proto::{Body, Call, Fault};
use dsec_sdk::Client;
use hyper::body::Bytes;

use super::error::{Error, Result};
use super::input::Input;

/// As a user. It needs no `/etc/passwd`.
pub const ROOT: &str = "0:0";

/// Of one answer that is a list: of files, of changes or of processes.
const MAX_LIST_BYTES: usize = 64 << 20;

/// What an item of a list takes, beyond its texts.
const ITEM_BYTES: usize = 256;

pub trait Source: Send {
    fn next(&mut self) -> impl Future<Output = Result<Option<Bytes>>> + Send;
}

impl Source for Input {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        Input::next(self).await
    }
}

/// A file that is being read.
pub struct Reader {
    call: Option<Call>,
    first: Option<Chunk>,
}

impl Reader {
    /// Waits for the first bytes, so that a file that cannot be read fails before any reply has begun.
    pub async fn open(client: &Client, sandbox: &str, path: &str) -> dsec_sdk::Result<Self> {
        let request = &ReadFile { sandbox: sandbox.into(), path: path.into(), user: Some(ROOT.into()) };
        let open = |link: dsec_proto::Link, _| async move {
            let call = link.call(request.clone()).await?;
            let first = call.next_item::<Chunk>().await?;
            Ok(Self { call: first.is_some().then_some(call), first })
        };
        client.retry(open).await
    }

    /// What lies past the limit is left out.
    pub async fn up_to(mut self, limit_bytes: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(limit_bytes.min(CHUNK_BYTES));
        while bytes.len() < limit_bytes
            && let Some(piece) = self.next().await?
        {
            bytes.extend_from_slice(&piece);
        }
        bytes.truncate(limit_bytes);
        Ok(bytes)
    }
}

impl Source for Reader {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        let chunk = match (self.first.take(), &self.call) {
            (None, Some(call)) => call.next_item().await?,
            (first, _) => first,
        };
        Ok(chunk.map(|chunk| chunk.data.into()))
    }
}

/// Makes a call whose input is `source`. If that fails, the call is cancelled.
pub async fn write(client: &Client, request: impl Into<Body>, source: &mut impl Source) -> Result<()> {
    let call = client.call(request.into()).await?;
    let feed = async {
        while let Some(piece) = source.next().await? {
            call.send_bytes(Stream::Data, &piece).await?;
        }
        call.send(EndOfInput {}).await?;
        std::future::pending().await
    };
    tokio::select! {
        failure = feed => failure,
        done = call.expect::<Done>() => Ok(done.map(drop)?),
    }
}

/// The items of an answer. The sandbox decides how many there are, and how long their texts.
pub async fn collect<T>(call: Call, text_bytes: fn(&T) -> usize) -> dsec_sdk::Result<Vec<T>>
where
    T: TryFrom<Body, Error = Fault>,
{
    let (mut items, mut bytes) = (Vec::new(), 0);
    while let Some(item) = call.next_item().await? {
        bytes += ITEM_BYTES + text_bytes(&item);
        if bytes > MAX_LIST_BYTES {
            return Err(
                Fault::invalid(format!("the list is over the limit of {MAX_LIST_BYTES} bytes")).into()
            );
        }
        items.push(item);
    }
    Ok(items)
}

/// The same for a request that is safe to repeat.
pub async fn list<T>(client: &Client, request: Body, text_bytes: fn(&T) -> usize) -> Result<Vec<T>>
where
    T: TryFrom<Body, Error = Fault>,
{
    let request = &request;
    let ask = |link: dsec_proto::Link, _| async move {
        collect(link.call(request.clone()).await?, text_bytes).await
    };
    client.retry(ask).await.map_err(Error::from)
}
