//! `dsec run` and `dsec exec`.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Result, ensure};
use dsec_sdk::{Client, Command, ContainerArgs, Event, Exit, Process, Sandbox, Status};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};

use crate::options::{Environment, Labels, With, no_node, seconds};
use crate::{embedded, output, sandboxes};

/// If `dsec run` is killed outright, its sandbox goes this much later.
const ATTACHED_TTL: Duration = Duration::from_secs(60);

/// As after `SIGPIPE`. The command is killed, since some ignore that signal and would write for ever.
const READER_LEFT: u8 = 141;

const IN_BACKGROUND: [&str; 4] = ["/bin/sh", "-c", r#""$@" >/dev/null 2>&1 &"#, "sh"];

#[derive(Debug, clap::Args)]
struct Attach {
    /// Pass standard input to the command
    #[arg(short, long)]
    interactive: bool,
    /// Kill the command, and all that it started, after this many seconds
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    #[command(flatten)]
    environment: Environment,
}

#[derive(Debug, clap::Args)]
pub struct RunArgs {
    /// Print the sandbox's id and leave it, with any command in the background, until it is stopped or idle for long
    #[arg(short, long, conflicts_with_all = ["interactive", "timeout"])]
    detach: bool,
    #[command(flatten)]
    attach: Attach,
    #[command(flatten)]
    labels: Labels,
    /// The memory limit
    #[arg(long, value_name = "N")]
    memory_mb: Option<u32>,
    /// The CPU limit, in cores
    #[arg(long, value_name = "N")]
    cpus: Option<f64>,
    /// An image whose layers go over those of IMAGE
    #[arg(long, value_name = "IMAGE")]
    workspace: Option<String>,
    /// An image whose layers go over the workspace; with several, in order
    #[arg(long = "toolkit", value_name = "IMAGE")]
    toolkits: Vec<String>,
    image: String,
    #[arg(trailing_var_arg = true, required_unless_present = "detach")]
    command: Vec<String>,
}

#[derive(Debug, clap::Args)]
pub struct ExecArgs {
    #[command(flatten)]
    attach: Attach,
    /// A sandbox's id, or the start of it
    id: String,
    #[arg(trailing_var_arg = true, required = true)]
    command: Vec<String>,
}

pub async fn run(args: RunArgs) -> Result<u8> {
    let (_node, client) = if no_node() {
        ensure!(!args.detach, "--detach needs a node that stays: start one with `sudo dsec serve`");
        embedded::Node::start().await.map(|(node, client)| (Some(node), client))?
    } else {
        (None, Client::from_env().await?)
    };
    let Environment { env, workdir, user } = &args.attach.environment;
    let container = ContainerArgs::new(&args.image)
        .with(args.workspace, ContainerArgs::workspace)
        .with(args.toolkits, ContainerArgs::toolkit)
        .with(env, |container, (name, value)| container.env(name, value))
        .with(workdir, ContainerArgs::workdir)
        .with(user, ContainerArgs::user)
        .with(args.labels.pairs(), |container, (name, value)| container.label(name, value))
        .with(args.memory_mb, ContainerArgs::memory_limit_mb)
        .with(args.cpus, ContainerArgs::cpu_cores_limit)
        .with((!args.detach).then_some(ATTACHED_TTL), ContainerArgs::ttl_running_stop);
    let sandbox = client.run_container(container).await?;

    let outcome = match (args.detach, &args.command[..]) {
        (true, []) => Ok(0),
        (true, argv) => {
            let argv = IN_BACKGROUND.into_iter().chain(argv.iter().map(String::as_str));
            args.attach.run(&sandbox, Command::new(argv)).await
        }
        (false, argv) => args.attach.run(&sandbox, Command::new(argv)).await,
    };
    if args.detach && matches!(outcome, Ok(0)) {
        return output::lines([sandbox.id()]).map(|()| 0);
    }
    let stopped = sandbox.stop().await;
    outcome.and_then(|code| Ok(stopped.map(|()| code)?))
}

pub async fn exec(args: ExecArgs) -> Result<u8> {
    let sandbox = sandboxes::find(&Client::from_env().await?, &args.id).await?;
    args.attach.run(&sandbox, args.attach.environment.apply(Command::new(&args.command))).await
}

impl Attach {
    async fn run(&self, sandbox: &Sandbox, command: Command) -> Result<u8> {
        attach(sandbox, command.with(self.timeout, Command::timeout), self.interactive).await
    }
}

/// Runs a command as if it were here: with our streams, our signals and its exit code.
pub async fn attach(sandbox: &Sandbox, command: Command, interactive: bool) -> Result<u8> {
    let process = sandbox.start(command).await?;
    tokio::select! {
        exit = show_output(&process) => exit.map(exit_code),
        Err(error) = pass_input(&process, interactive) => Err(error),
        Err(error) = pass_signals(&process) => Err(error),
    }
}

/// Gives `None` if the reader of our output left first.
pub async fn show_output(process: &Process) -> Result<Option<Exit>> {
    let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
    loop {
        let written = match process.next_event().await? {
            Event::Stdout(bytes) => write(&mut stdout, &bytes).await,
            Event::Stderr(bytes) => write(&mut stderr, &bytes).await,
            Event::Exit(exit) => return Ok(Some(exit)),
            _ => Ok(()),
        };
        match written {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(None),
            outcome => outcome?,
        }
    }
}

/// Also says what the code alone would not.
pub fn exit_code(exit: Option<Exit>) -> u8 {
    let Some(exit) = exit else { return READER_LEFT };
    match exit.status {
        Status::TimedOut => eprintln!("dsec: the command timed out"),
        Status::OutOfMemory => eprintln!("dsec: the command ran out of memory"),
        _ => {}
    }
    exit.code.try_into().unwrap_or(u8::MAX)
}

async fn write(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> std::io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

pub async fn pass_input(process: &Process, interactive: bool) -> Result<()> {
    if interactive {
        let (mut stdin, mut buffer) = (tokio::io::stdin(), vec![0; dsec_proto::limits::CHUNK_BYTES]);
        while let length @ 1.. = stdin.read(&mut buffer).await? {
            process.write_stdin(&buffer[..length]).await?;
        }
    }
    Ok(process.close_stdin().await?)
}

/// The first signal is passed on. A second one kills, so that a command that ignores it cannot hold the terminal.
async fn pass_signals(process: &Process) -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut next = async || {
        tokio::select! {
            _ = interrupt.recv() => SignalKind::interrupt(),
            _ = terminate.recv() => SignalKind::terminate(),
        }
    };
    process.signal(next().await.into()).await?;
    next().await;
    Ok(process.signal(rustix::process::Signal::KILL.as_raw()).await?)
}
