//! Persistent shells.

use dsec_proto::Code;
use dsec_proto::message::{self, Action, CloseSession, OpenSession};

use crate::reconnect::random_key;
use crate::{Command, Output, Reply, Result, Sandbox, SessionArgs};

/// A shell that keeps its directory, variables and functions. Dropping the handle leaves it open until its
/// sandbox ends.
#[derive(Clone, Debug)]
pub struct Session {
    sandbox: Sandbox,
    number: u64,
}

impl Sandbox {
    pub async fn session(&self, args: SessionArgs) -> Result<Session> {
        let key = Some(args.request.key.map_or_else(random_key, Ok)?);
        let request = OpenSession { sandbox: self.id().to_owned(), key, ..args.request };
        let message::Session { number } = self.client().ask(request).await?;
        Ok(Session { sandbox: self.clone(), number })
    }
}

impl Session {
    /// Runs a [`Command::shell`]. Its timeout interrupts it and keeps the shell.
    pub async fn run(&self, mut command: Command) -> Result<Output> {
        command.request.session = Some(self.number);
        self.sandbox.run(command).await
    }

    /// Starts a [`Command::shell`] on a terminal, and returns once it has ended or is
    /// [waiting](crate::Status::Waiting) for input. At its timeout it is left [running](crate::Status::Running).
    /// Until it has ended, the session takes only [`Self::reply`].
    pub async fn interact(&self, mut command: Command) -> Result<Output> {
        command.request.action = Action::Interact;
        self.run(command).await
    }

    /// Acts on the command that [`Self::interact`] started, and returns as that does, with the output since.
    pub async fn reply(&self, Reply(command): Reply) -> Result<Output> {
        self.run(command).await
    }

    pub async fn close(&self) -> Result<()> {
        let request = CloseSession { sandbox: self.sandbox.id().to_owned(), session: self.number };
        self.sandbox.client().remove(request, Code::SessionNotFound).await
    }
}
