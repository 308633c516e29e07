use dsec_proto::link::Received;
use dsec_proto::message::{Done, EndOfInput, Resize, Signal, Stream, TerminalSize};
use dsec_proto::{Body, Call};

use crate::{Exit, Result, Sandbox};

/// A running command whose output comes as it is written. Dropping it kills the command.
///
/// Its input and output end with the connection. If that is because the engine restarted, the command runs on
/// unheard, and [`signal`](Self::signal) still reaches it.
#[derive(Debug)]
pub struct Process {
    pub(crate) sandbox: Sandbox,
    pub(crate) call: Call,
    pub(crate) job: u64,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// The last event.
    Exit(Exit),
}

impl Process {
    /// A command that writes faster than this is called waits for it.
    pub async fn next_event(&self) -> Result<Event> {
        next_event(&self.call).await
    }

    /// Waits while the command is not reading, so take its events meanwhile.
    pub async fn write_stdin(&self, bytes: &[u8]) -> Result<()> {
        Ok(self.call.send_bytes(Stream::Data, bytes).await?)
    }

    pub async fn close_stdin(&self) -> Result<()> {
        Ok(self.call.send(EndOfInput {}).await?)
    }

    /// For a command that has a [terminal](crate::Command::terminal).
    pub async fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        let size = Box::new(TerminalSize { rows, columns });
        let request = Resize { sandbox: self.sandbox.id().to_owned(), job: self.job, size };
        self.sandbox.client().ask::<Done>(request).await?;
        Ok(())
    }

    /// Signals its process group. `SIGKILL` goes to everything that it started.
    pub async fn signal(&self, number: i32) -> Result<()> {
        let request = Signal { sandbox: self.sandbox.id().to_owned(), job: self.job, number, alone: false };
        self.sandbox.client().call(request).await?.expect::<Done>().await?;
        Ok(())
    }
}

pub(crate) async fn next_event(call: &Call) -> Result<Event> {
    match call.receive().await? {
        Received::More(Body::Chunk(chunk)) if chunk.stream == Stream::Stderr => Ok(Event::Stderr(chunk.data)),
        Received::More(Body::Chunk(chunk)) => Ok(Event::Stdout(chunk.data)),
        Received::Last(Body::Exit(exit)) => Exit::from_wire(&exit).map(Event::Exit),
        Received::More(other) | Received::Last(other) => Err(other.unexpected().into()),
    }
}
