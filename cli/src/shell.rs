//! `dsec shell`.

use std::io::{IsTerminal, stdin};

use anyhow::{Context, Result};
use dsec_sdk::{Client, Command, Process, Sandbox};
use futures_lite::future;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::exec::{attach, exit_code, pass_input, show_output};
use crate::options::Environment;
use crate::sandboxes;

const BASH_OR_SH: [&str; 3] = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec /bin/sh"];

/// Images seldom have a description of the user's own terminal.
const TERM: &str = "xterm-256color";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    environment: Environment,
    /// A sandbox's id, or the start of it
    id: String,
    /// A program and its arguments [default: bash, or sh if the image has none]
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

pub async fn run(args: Args) -> Result<u8> {
    let sandbox = sandboxes::find(&Client::from_env().await?, &args.id).await?;
    let command =
        if args.command.is_empty() { Command::new(BASH_OR_SH) } else { Command::new(&args.command) };
    if stdin().is_terminal() {
        in_terminal(&sandbox, args.environment.apply(command.env("TERM", TERM))).await
    } else {
        attach(&sandbox, args.environment.apply(command), true).await
    }
}

async fn in_terminal(sandbox: &Sandbox, command: Command) -> Result<u8> {
    // Watched from before the size is read, so that no change is missed.
    let resized = signal(SignalKind::window_change())?;
    let (rows, columns) = size();
    let process = sandbox.start(command.terminal(rows, columns)).await?;

    let stop = stop_signal()?;
    let raw = RawMode::enter().context("cannot set up the terminal")?;
    let exit = tokio::select! {
        exit = show_output(&process) => exit?,
        Err(error) = pass_input(&process, true) => return Err(error),
        never = pass_sizes(&process, resized) => never,
        number = stop => return Ok(128 + u8::try_from(number)?),
    };
    drop(raw);
    Ok(exit_code(exit))
}

/// Keys go to the sandbox as they are, Ctrl-C included, until this is dropped.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> std::io::Result<Self> {
        let before = termios::tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

/// Catches, from now on, the signals that would end this process with the terminal still raw.
fn stop_signal() -> Result<impl Future<Output = i32>> {
    let next = |kind: SignalKind| {
        signal(kind).map(|mut signal| async move {
            signal.recv().await;
            kind.as_raw_value()
        })
    };
    Ok(future::or(
        future::or(next(SignalKind::hangup())?, next(SignalKind::interrupt())?),
        future::or(next(SignalKind::quit())?, next(SignalKind::terminate())?),
    ))
}

async fn pass_sizes<Never>(process: &Process, mut resized: Signal) -> Never {
    loop {
        resized.recv().await;
        let (rows, columns) = size();
        // It fails only once the command has ended or been lost, which its output tells.
        let _ = process.resize(rows, columns).await;
    }
}

/// A serial line has no size.
fn size() -> (u16, u16) {
    let size = termios::tcgetwinsize(stdin()).ok().filter(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or((24, 80), |size| (size.ws_row, size.ws_col))
}
