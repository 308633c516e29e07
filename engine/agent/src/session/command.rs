//! One command of a session, as whoever awaits its result sees it.

use std::cell::Cell;

use dsec_linux::reap::Spent;
use dsec_proto::Result;
use tokio::sync::SetOnce;

use super::shell::Outcome;
use crate::process::{End, Running};

#[derive(Debug, Default)]
pub struct SessionCommand {
    pub interrupted: SetOnce<()>,
    pub outcome: SetOnce<Result<Outcome>>,
    pub spent: Cell<Spent>,
}

impl Running for SessionCommand {
    async fn ended(&self) -> End {
        match self.outcome.wait().await {
            Ok(Outcome::Finished(code)) => End::Code((*code).into()),
            Ok(Outcome::ShellEnded(end)) => *end,
            // No result is given then.
            Err(_) => End::Signal(libc::SIGKILL),
        }
    }

    fn kill(&self) -> Result<()> {
        let _ = self.interrupted.set(());
        Ok(())
    }

    fn check_faults(&self) -> Result<()> {
        self.outcome.get().and_then(|outcome| outcome.as_ref().err()).cloned().map_or(Ok(()), Err)
    }

    fn spent(&self) -> Spent {
        self.spent.get()
    }
}
