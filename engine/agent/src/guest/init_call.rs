//! A request from the agent to init. Each has a socket of its own, and to close that cancels it.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use dsec_linux::channel::Channel;
use dsec_proto::frame::{self, Decoder};
use dsec_proto::guest::{Body, Call, Frame};
use dsec_proto::limits::{CHUNK_BYTES, MAX_FRAME_BYTES};
use dsec_proto::message::{Done, Stream};
use dsec_proto::{Fault, Result};

use crate::pipe::Pipe;

/// Passes on to `call` what init answers with.
pub async fn send(init: &Channel, call: &Call, request: Body) -> Result<()> {
    let (ours, theirs) = UnixStream::pair().map_err(Fault::internal)?;
    init.send_descriptors(&[theirs.as_fd()]).map_err(Fault::internal)?;
    drop(theirs);
    let socket = Pipe::new(ours.into()).map_err(Fault::internal)?;
    socket.write_all(&encode(request)?).await.map_err(Fault::internal)?;
    let mut decoder = Decoder::default();
    loop {
        match decoder.next::<Body>(MAX_FRAME_BYTES)?.map(|(frame, _)| frame.body) {
            Some(Body::Chunk(chunk)) => call.send_bytes(Stream::Data, &chunk.data).await?,
            Some(Body::ChangedFiles(files)) => call.send(*files).await?,
            Some(Body::Fault(fault)) => return Err(*fault),
            Some(other) => return Done::try_from(other).map(drop),
            None => feed(&mut decoder, &socket.read().await.map_err(Fault::internal)?)?,
        }
    }
}

/// Init's end.
pub struct InitCall(UnixStream);

impl InitCall {
    /// Fails once the agent has gone.
    pub fn next(agent: &Channel) -> Result<Self> {
        let socket = agent.receive_descriptors().map_err(Fault::internal)?.pop();
        socket.map(|socket| Self(socket.into())).ok_or_else(|| Fault::internal("no socket was sent"))
    }

    pub fn request(&self) -> Result<Body> {
        let (mut decoder, mut bytes) = (Decoder::default(), [0; CHUNK_BYTES / 16]);
        loop {
            if let Some((frame, _)) = decoder.next::<Body>(MAX_FRAME_BYTES)? {
                return Ok(frame.body);
            }
            let length = (&self.0).read(&mut bytes).map_err(Fault::internal)?;
            feed(&mut decoder, &bytes[..length])?;
        }
    }

    pub fn reply(&self, body: impl Into<Body>) -> Result<()> {
        (&self.0).write_all(&encode(body.into())?).map_err(Fault::internal)
    }
}

fn encode(body: Body) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    frame::encode(&Frame::new(0, false, body), &mut bytes).map(|_| bytes)
}

fn feed(decoder: &mut Decoder, bytes: &[u8]) -> Result<()> {
    decoder.feed(bytes);
    if bytes.is_empty() { Err(Fault::internal("a request to the guest's init broke off")) } else { Ok(()) }
}
