//! `dsec run` and `dsec exec`.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Result, ensure};
use dsec_sdk::{Boot, Client, Command, ContainerArgs, Event, Exit, Process, Protection, Sandbox, Status};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};

use crate::options::{Environment, Labels, NetworkRules, With, no_node, seconds};
use crate::{embedded, output, sandboxes};

/// If `dsec run` is killed outright, its sandbox goes this much later.
const ATTACHED_TTL: Duration = Duration::from_secs(60);

/// After a fault the node may be gone for good, so the stop waits only this long for it.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// The input of a command that has a key is held in memory.
const MAX_KEYED_INPUT_BYTES: u64 = 1 << 30;

/// As after `SIGPIPE`. The command is killed, since some ignore that signal and would write for ever.
const READER_LEFT: u8 = 141;

/// A command needs one to run on without its caller.
const DETACHED_KEY: &str = "detached";
const DETACH_PERIOD: Duration = Duration::from_millis(5);

#[derive(Debug, clap::Args)]
struct Attach {
    /// Pass standard input to the command
    #[arg(short, long)]
    interactive: bool,
    /// Kill the command, and all that it started, after this many seconds
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Send the command's errors to standard output too, in the order written
    #[arg(long)]
    merge_output: bool,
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
    #[command(flatten)]
    network: NetworkRules,
    /// Give it a kernel of its own. It needs a node that was started with --kernel
    #[arg(long)]
    microvm: bool,
    /// Boot IMAGE, which is a disk, as a full VM
    #[arg(long, conflicts_with = "microvm")]
    fullvm: bool,
    /// The disk has no agent, and so takes no command
    #[arg(long, requires_all = ["fullvm", "detach"], conflicts_with = "command")]
    no_agent: bool,
    /// Boot it by UEFI, and not by a BIOS
    #[arg(long, requires = "fullvm")]
    uefi: bool,
    /// Give up if it has not started after this many seconds [default: 120]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    start_timeout: Option<Duration>,
    /// The memory limit
    #[arg(long, value_name = "N")]
    memory_mb: Option<u32>,
    /// The CPU limit, in cores
    #[arg(long, value_name = "N")]
    cpus: Option<f64>,
    /// Stop the sandbox once it has been paused for this many seconds
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    ttl_paused_stop: Option<Duration>,
    /// Run it ahead of other sandboxes, which are best effort
    #[arg(long)]
    latency_sensitive: bool,
    /// Give it a socket through which it can create and use sandboxes of its own
    #[arg(long)]
    worker: bool,
    /// Let programs make user namespaces, as browsers do
    #[arg(long, conflicts_with_all = ["microvm", "fullvm"])]
    allow_namespaces: bool,
    /// Give the container this many GPUs
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with_all = ["microvm", "fullvm"])]
    gpus: u32,
    /// Make root the microVM's real root, so that Docker runs in it
    #[arg(long, requires = "microvm")]
    privileged: bool,
    /// Do not run the image's entrypoint, which otherwise starts before the command and runs beside it
    #[arg(long, conflicts_with = "fullvm")]
    no_entrypoint: bool,
    /// A file or folder that no command can change, not even as root
    #[arg(long, value_name = "PATH")]
    read_only_path: Vec<String>,
    /// A file or folder that no command can read or change, not even as root
    #[arg(long, value_name = "PATH")]
    unreadable_path: Vec<String>,
    /// With --detach: a repeat with this key prints the same id, and starts no command again
    #[arg(long, requires = "detach")]
    key: Option<String>,
    /// An image whose layers go over those of IMAGE
    #[arg(long, value_name = "IMAGE")]
    workspace: Option<String>,
    /// An image whose layers go over the workspace; with several, in order
    #[arg(long = "toolkit", value_name = "IMAGE")]
    toolkits: Vec<String>,
    /// The image to start from. The node pulls one that it lacks
    image: String,
    /// A program and its arguments, with no shell
    #[arg(trailing_var_arg = true, required_unless_present = "detach")]
    command: Vec<String>,
}

#[derive(Debug, clap::Args)]
pub struct ExecArgs {
    #[command(flatten)]
    attach: Attach,
    /// Run the command only once for this key: a repeat waits for it, or gets its saved result. Input is read
    /// first, output comes at the end, and the command runs on if dsec is interrupted
    #[arg(long)]
    key: Option<String>,
    /// A sandbox's id, or the start of it
    id: String,
    /// A program and its arguments, with no shell
    #[arg(trailing_var_arg = true, required = true)]
    command: Vec<String>,
}

pub async fn run(args: RunArgs) -> Result<u8> {
    let (_node, client) = if no_node() {
        ensure!(!args.detach, "--detach needs a node that stays: start one with `sudo dsec serve`");
        ensure!(!args.microvm, "--microvm needs a node: start one with `sudo dsec serve --kernel FILE`");
        ensure!(!args.fullvm, "--fullvm needs a node: start one with `sudo dsec serve`");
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
        .with(args.network.pairs(), |container, (target, allow)| container.network_rule(target, allow))
        .with(args.start_timeout, ContainerArgs::timeout)
        .with(args.memory_mb, ContainerArgs::memory_limit_mb)
        .with(args.cpus, ContainerArgs::cpu_cores_limit)
        .with(args.ttl_paused_stop, ContainerArgs::ttl_paused_stop)
        .latency_sensitive(args.latency_sensitive)
        .with(args.read_only_path, |container, path| container.protected_path(path, Protection::ReadOnly))
        .with(args.unreadable_path, |container, path| container.protected_path(path, Protection::Unreadable))
        .worker(args.worker)
        .allow_namespaces(args.allow_namespaces)
        .privileged(args.privileged)
        .gpus(args.gpus)
        .with(args.no_entrypoint.then(Vec::<String>::new), ContainerArgs::entrypoint)
        .with(args.key.as_ref(), ContainerArgs::key)
        .with((!args.detach).then_some(ATTACHED_TTL), ContainerArgs::ttl_running_stop);
    let sandbox = if args.microvm {
        client.run_microvm(container).await
    } else if args.fullvm {
        client.run_fullvm(container, Boot::new().agent(!args.no_agent).uefi(args.uefi)).await
    } else {
        client.run_container(container).await
    }?;

    if !args.network.pairs().is_empty()
        && let Ok(info) = sandbox.info().await
    {
        info.warnings.iter().for_each(|warning| eprintln!("dsec: warning: {warning}"));
    }

    let outcome = match (args.detach, &args.command[..]) {
        (true, []) => Ok(0),
        (true, argv) => {
            let key = args.key.as_deref().unwrap_or(DETACHED_KEY);
            let command = Command::new(argv).merge_output(args.attach.merge_output).key(key);
            leave_running(&sandbox, command).await.map(|()| 0)
        }
        (false, argv) => {
            args.attach.run(&sandbox, Command::new(argv).merge_output(args.attach.merge_output)).await
        }
    };
    match outcome {
        Ok(0) if args.detach => output::lines([sandbox.id()]).map(|()| 0),
        // It may be in use, from an earlier run.
        _ if args.key.is_some() => outcome,
        Ok(code) => Ok(sandbox.stop().await.map(|()| code)?),
        Err(error) => {
            let _ = client.reconnect_timeout(STOP_TIMEOUT).sandbox(sandbox.id()).stop().await;
            Err(error)
        }
    }
}

pub async fn exec(ExecArgs { attach, key, id, command }: ExecArgs) -> Result<u8> {
    let client = Client::from_env().await?;
    let command = attach.environment.apply(Command::new(command)).merge_output(attach.merge_output);
    let Some(key) = key else { return attach.run(&sandboxes::find(&client, &id).await?, command).await };

    let sandbox = sandboxes::find_even_if_ended(&client, &id).await?;
    let input = if attach.interactive { Some(whole_input().await?) } else { None };
    run_whole(&sandbox, command.key(key).with(attach.timeout, Command::timeout).with(input, Command::stdin))
        .await
}

/// Returns once the sandbox's first command is in its trajectory, where its output and its end will be too.
async fn leave_running(sandbox: &Sandbox, command: Command) -> Result<()> {
    let recorded = async {
        loop {
            tokio::time::sleep(DETACH_PERIOD).await;
            if sandbox.trajectory().next_step().await?.is_some() {
                return Ok(());
            }
        }
    };
    tokio::select! {
        biased;
        ended = sandbox.run(command) => Ok(ended.map(drop)?),
        recorded = recorded => recorded,
    }
}

async fn whole_input() -> Result<Vec<u8>> {
    let mut input = Vec::new();
    let length = tokio::io::stdin().take(MAX_KEYED_INPUT_BYTES + 1).read_to_end(&mut input).await?;
    ensure!(
        length as u64 <= MAX_KEYED_INPUT_BYTES,
        "with --key, the input is limited to {MAX_KEYED_INPUT_BYTES} bytes"
    );
    Ok(input)
}

/// Runs a command that outlasts a restart of the engine, and shows its output at the end.
async fn run_whole(sandbox: &Sandbox, command: Command) -> Result<u8> {
    let output = sandbox.run(command).await?;
    let written = write(&mut tokio::io::stdout(), &output.stdout).await;
    match written.and(write(&mut tokio::io::stderr(), &output.stderr).await) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(READER_LEFT),
        outcome => outcome?,
    }
    if output.exit.truncated {
        eprintln!("dsec: the output was too long, and its middle was left out");
    }
    Ok(exit_code(Some(output.exit)))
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
