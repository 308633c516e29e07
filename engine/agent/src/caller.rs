//! Whom a command runs for. That decides where its input comes from, and what ends it early.

use dsec_proto::guest::{Body, Call};
use dsec_proto::message::{Chunk, Stream};
use dsec_proto::{Fault, Result};
use futures_lite::future;

use crate::console::Console;
use crate::engine;
use crate::steps::Step;

#[derive(Clone, Copy, Debug)]
pub enum Caller<'a> {
    /// The command ends with this call.
    Call(&'a Call),
    /// The same, unless the call goes with its engine. The command then runs on, unheard and with its input open.
    Streaming(&'a Call),
    /// Calls come and go, and only a cancellation ends the command.
    Step(&'a Step),
    /// Calls come and go, and none ends the command.
    Job(&'a Console),
}

impl Caller<'_> {
    /// Resolves if the command is no longer wanted.
    pub async fn gave_up(self) -> Fault {
        match self {
            Self::Call(call) | Self::Streaming(call) => self.unless_outlived(call.failed().await).await,
            Self::Step(step) => step.cancelled().await,
            Self::Job(_) => future::pending().await,
        }
    }

    /// `None` is the end of the input.
    pub async fn next_input(self) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Call(call) | Self::Streaming(call) => match call.next_item::<Chunk>().await {
                Ok(chunk) => Ok(chunk.map(|chunk| chunk.data)),
                Err(fault) => Err(self.unless_outlived(fault).await),
            },
            Self::Step(step) => Ok(step.next_input().await),
            Self::Job(console) => Ok(console.next_input().await),
        }
    }

    /// Says that the command waits for its turn. The engine gives up on an agent that stays silent long past
    /// a timeout, and this one has not yet begun.
    pub async fn tell_of_waiting(self) -> Result<()> {
        if let Self::Step(step) = self {
            step.mark_waiting();
        }
        self.send(Chunk { stream: Stream::Stdout, data: Vec::new() }).await
    }

    /// Sends a message ahead of the result, if anyone listens.
    pub async fn send(self, message: impl Into<Body>) -> Result<()> {
        let (Self::Call(call) | Self::Streaming(call)) = self else { return Ok(()) };
        self.heard(call.send(message).await)
    }

    pub async fn send_bytes(self, stream: Stream, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Call(call) | Self::Streaming(call) => {
                return self.heard(call.send_bytes(stream, bytes).await);
            }
            Self::Job(console) => console.log.push(stream, bytes).await,
            Self::Step(_) => {}
        }
        Ok(())
    }

    fn heard(self, sent: Result<()>) -> Result<()> {
        sent.or_else(|fault| if self.outlives(&fault) { Ok(()) } else { Err(fault) })
    }

    async fn unless_outlived(self, fault: Fault) -> Fault {
        if self.outlives(&fault) { future::pending().await } else { fault }
    }

    fn outlives(self, fault: &Fault) -> bool {
        matches!(self, Self::Streaming(_)) && engine::is_lost(fault)
    }
}
