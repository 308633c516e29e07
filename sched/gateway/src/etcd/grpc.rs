//! gRPC calls to etcd. Each is a stream of encoded messages in both directions, so Tonic's generic code is compiled
//! once and not for each method.

use std::error::Error;
use std::marker::PhantomData;
use std::time::Duration;

use dsec_proto::{Code, Fault, Result};
use prost::Message;
use prost::bytes::{Buf, BufMut, Bytes};
use tokio::sync::mpsc;
use tonic::client::Grpc;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::metadata::MetadataValue;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Status, Streaming};

use super::messages::Request;

pub const TIMEOUT: Duration = Duration::from_secs(5);
/// etcd drops a client that pings more often than every five seconds.
const PING_PERIOD: Duration = Duration::from_secs(6);
/// All that a cluster may store is well within this.
const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// Spreads calls over etcd's members, and reconnects by itself.
pub struct Client(Grpc<Channel>);

/// A call that stays open until it is dropped.
pub struct Stream<R> {
    requests: mpsc::Sender<Vec<u8>>,
    responses: Streaming<Bytes>,
    method: PhantomData<R>,
}

impl Client {
    /// It needs a runtime, and connects at the first call.
    pub fn new(urls: &[String], tls: Option<&ClientTlsConfig>) -> Result<Self> {
        let endpoint = |url: &String| {
            let endpoint = Endpoint::from_shared(url.clone())?
                .connect_timeout(TIMEOUT)
                .http2_keep_alive_interval(PING_PERIOD)
                .keep_alive_timeout(TIMEOUT)
                .keep_alive_while_idle(true);
            tls.cloned().into_iter().try_fold(endpoint, Endpoint::tls_config)
        };
        let endpoints: Vec<_> =
            urls.iter().map(endpoint).collect::<Result<_, _>>().map_err(|error| failure(&error))?;
        let channel = Channel::balance_list(endpoints.into_iter());
        Ok(Self(Grpc::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)))
    }

    /// Makes a call that has one response.
    pub async fn call<R: Request>(&self, request: R) -> Result<R::Response> {
        let (_, requests) = queue_with(&request);
        let mut responses = self.start(R::METHOD, requests).await?;
        let response = next(&mut responses).await?.ok_or_else(|| unavailable("it gave no answer"))?;
        // The call's status comes last.
        next::<()>(&mut responses).await?;
        Ok(response)
    }

    pub async fn open<R: Request>(&self, first: R) -> Result<Stream<R>> {
        let (requests, queue) = queue_with(&first);
        Ok(Stream { requests, responses: self.start(R::METHOD, queue).await?, method: PhantomData })
    }

    async fn start(&self, method: &str, mut requests: mpsc::Receiver<Vec<u8>>) -> Result<Streaming<Bytes>> {
        let mut request =
            tonic::Request::new(futures_lite::stream::poll_fn(move |context| requests.poll_recv(context)));
        // A member that is cut off from its leader then ends the call, and does not go on with stale data.
        request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
        let mut grpc = self.0.clone();
        grpc.ready().await.map_err(|error| failure(&error))?;
        let response = grpc.streaming(request, method.parse().map_err(Fault::internal)?, Encoded).await;
        response.map(tonic::Response::into_inner).map_err(|status| refusal(&status))
    }
}

impl<R: Request> Stream<R> {
    pub async fn send(&self, request: R) -> Result<()> {
        self.requests.send(request.encode_to_vec()).await.map_err(|_| unavailable("the call has ended"))
    }

    pub async fn next(&mut self) -> Result<Option<R::Response>> {
        next(&mut self.responses).await
    }
}

fn queue_with(first: &impl Message) -> (mpsc::Sender<Vec<u8>>, mpsc::Receiver<Vec<u8>>) {
    let (sender, receiver) = mpsc::channel(1);
    sender.try_send(first.encode_to_vec()).expect("a new queue has room");
    (sender, receiver)
}

async fn next<T: Message + Default>(responses: &mut Streaming<Bytes>) -> Result<Option<T>> {
    let bytes = responses.message().await.map_err(|status| refusal(&status))?;
    bytes.map(T::decode).transpose().map_err(|error| failure(&error))
}

fn refusal(status: &Status) -> Fault {
    status.source().map_or_else(|| unavailable(status.message()), failure)
}

/// Only the root cause says what went wrong. The others say "transport error".
fn failure(error: &(dyn Error + 'static)) -> Fault {
    unavailable(std::iter::successors(Some(error), |&cause| cause.source()).last().unwrap_or(error))
}

fn unavailable(why: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Unavailable, format!("cannot use etcd: {why}"))
}

/// The codec for messages that are encoded already.
struct Encoded;

impl Codec for Encoded {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Encoded {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
