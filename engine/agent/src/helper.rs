//! A helper: a process that touches the sandbox's files for the agent, which must never wait for them itself.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Write};
use std::rc::Rc;

use dsec_proto::frame::{self, Decoder};
use dsec_proto::guest::{Body, Frame};
use dsec_proto::limits::MAX_FRAME_BYTES;
use dsec_proto::message::Stream;
use dsec_proto::{Fault, Result};
use futures_lite::future;
use rustix::io::Errno;

use crate::caller::Caller;
use crate::process::{End, Kind, Process, Running, Stdio};
use crate::runner::Runner;
use crate::streams::Streams;

pub fn tell(mut output: &File, message: impl Into<Body>) -> io::Result<()> {
    let mut bytes = Vec::new();
    frame::encode(&Frame::new(0, false, message), &mut bytes).map_err(io::Error::other)?;
    output.write_all(&bytes)
}

pub async fn listen(
    (helper, streams): (Process, Streams),
    mut hear: impl AsyncFnMut(Body) -> Result<()>,
) -> Result<()> {
    let decoder = RefCell::new(Decoder::default());
    let next = || decoder.borrow_mut().next::<Body>(MAX_FRAME_BYTES);
    let take = async |bytes: &[u8]| {
        decoder.borrow_mut().feed(bytes);
        while let Some((frame, _)) = next()? {
            hear(frame.body).await?;
        }
        Ok(())
    };
    streams.stdout.pump(&helper, take).await?;
    conclude(&helper).await
}

pub fn spawn(
    runner: &Rc<Runner>,
    with_input: bool,
    work: impl Fn(&Stdio) -> Result<()>,
) -> Result<(Process, Streams)> {
    Process::spawn(runner, Kind::Helper, with_input, |stdio| work(stdio).map(|()| 0))
}

pub async fn relay(caller: Caller<'_>, (helper, streams): (Process, Streams)) -> Result<()> {
    let output = streams.stdout.pump(&helper, async |bytes| caller.send_bytes(Stream::Data, bytes).await);
    future::or(output, streams.stdin.feed(caller)).await?;
    conclude(&helper).await
}

pub async fn conclude(helper: &Process) -> Result<()> {
    let end = helper.ended().await;
    helper.check_faults()?;
    match end {
        End::Code(0) => Ok(()),
        _ => Err(Fault::file("the transfer was killed", &Errno::INTR.into())),
    }
}
