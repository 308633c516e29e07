//! The `dsec` command: arguments, output and wiring.

mod build;
mod changes;
mod completions;
mod compose;
mod docker;
mod doctor;
mod embedded;
mod examples;
mod exec;
mod export;
mod filters;
mod fullvm;
mod gateway;
mod iam;
mod image;
mod log;
mod nodes;
mod options;
mod output;
mod pause;
mod ps;
mod requirements;
mod sandboxes;
mod scope;
mod serve;
mod shell;
mod sim;
mod store;
mod top;
mod vm_trial;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use dsec_linux::process::SingleThreaded;

static AGENT: &[u8] = include_bytes!(env!("DSEC_AGENT"));

/// What `run`, `exec` and `shell` exit with when dsec failed, and not the command.
const PLATFORM_FAILURE: u8 = 125;

/// Sandboxes for agentic RL.
///
/// Client commands find the node through DSEC_ENDPOINT (unix://PATH, tcp://HOST:PORT or
/// tls://HOST:PORT, or several gateways with commas) and DSEC_TOKEN, and otherwise use the local socket.
#[derive(Debug, Parser)]
#[command(name = "dsec", version, after_help = examples::DSEC)]
enum Cli {
    /// Run a node
    #[command(after_help = examples::SERVE)]
    Serve(serve::Args),
    /// Run one command in a new sandbox, and exit with its code
    #[command(after_help = examples::RUN)]
    Run(exec::RunArgs),
    /// Start the services of a Compose file as a group, and print its id once they are healthy
    #[command(after_help = examples::COMPOSE)]
    Compose(compose::Args),
    /// Run a command in a sandbox, and exit with its code
    #[command(after_help = examples::EXEC)]
    Exec(exec::ExecArgs),
    /// Open a shell in a sandbox, or run a command there in a terminal
    #[command(after_help = examples::SHELL)]
    Shell(shell::Args),
    /// List sandboxes
    #[command(after_help = examples::PS)]
    Ps(ps::Args),
    /// Describe sandboxes, live or ended, in JSON
    #[command(after_help = examples::INSPECT)]
    Inspect(ps::InspectArgs),
    /// List the files that a sandbox has added (A), changed (C) and deleted (D)
    #[command(after_help = examples::DIFF)]
    Diff(changes::DiffArgs),
    /// Save a sandbox's files as an image
    #[command(after_help = examples::COMMIT)]
    Commit(changes::CommitArgs),
    /// Copy a file or folder into or out of a sandbox
    #[command(after_help = examples::CP)]
    Cp(sandboxes::CpArgs),
    /// Lead a local port to one of a sandbox's, until interrupted
    #[command(after_help = examples::FORWARD)]
    Forward(fullvm::ForwardArgs),
    /// Show a full VM's serial console
    #[command(after_help = examples::CONSOLE)]
    Console(fullvm::ConsoleArgs),
    /// Save a full VM's screen
    #[command(after_help = examples::SCREENSHOT)]
    Screenshot(fullvm::ScreenshotArgs),
    /// Freeze sandboxes and reclaim their memory, until they are next used
    #[command(after_help = examples::PAUSE)]
    Pause(sandboxes::Selection),
    /// Let paused sandboxes run again
    #[command(alias = "unpause", after_help = examples::RESUME)]
    Resume(sandboxes::Selection),
    /// Stop sandboxes and remove them
    #[command(after_help = examples::STOP)]
    Stop(sandboxes::Selection),
    /// Show the commands that a sandbox has run, with their results
    #[command(alias = "logs", after_help = examples::LOG)]
    Log(log::Args),
    /// Print the trajectories of live and ended sandboxes as JSON Lines, one sandbox on each
    #[command(after_help = examples::EXPORT)]
    Export(export::Args),
    /// Show the load of a node or a cluster, and its busiest sandboxes
    #[command(after_help = examples::TOP)]
    Top(top::Args),
    /// Import, pull, build, list and remove images
    #[command(after_help = examples::IMAGE)]
    Image(image::Args),
    /// Copy a store, as from a folder to a bucket
    #[command(subcommand, after_help = examples::STORE)]
    Store(store::Command),
    /// Serve Docker's API on this machine, so that Docker's clients run their containers on dsec
    #[command(after_help = examples::DOCKER)]
    Docker(docker::Args),
    /// Run a cluster's gateway
    #[command(after_help = examples::GATEWAY)]
    Gateway(gateway::Args),
    /// List and drain a cluster's nodes
    #[command(subcommand, after_help = examples::NODE)]
    Node(nodes::Command),
    /// Manage a cluster's projects, quotas and tokens
    #[command(subcommand, after_help = examples::IAM)]
    Iam(iam::Command),
    /// Simulate a cluster, and plan its size
    #[command(subcommand, after_help = examples::SIM)]
    Sim(sim::Command),
    /// Show what this host supports, and the fix for each lack
    #[command(after_help = examples::DOCTOR)]
    Doctor(doctor::Args),
    /// Print a script that completes commands and options in a shell
    #[command(after_help = examples::COMPLETIONS)]
    Completions(completions::Args),
    #[command(hide = true, subcommand)]
    Internal(Internal),
}

/// The node's own processes.
#[derive(Debug, Subcommand)]
enum Internal {
    Engine,
    Cache,
    Launcher,
    Checkpoint,
    Http,
    Router,
    Monitor,
    Embedded(embedded::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let failure =
        if matches!(cli, Cli::Run(_) | Cli::Exec(_) | Cli::Shell(_)) { PLATFORM_FAILURE } else { 1 };
    ExitCode::from(run(cli).unwrap_or_else(|error| {
        eprintln!("dsec: {error:#}");
        failure
    }))
}

fn run(cli: Cli) -> Result<u8> {
    // SAFETY: no thread exists yet, and only the supervisor starts any, after its last use of this.
    let alone = unsafe { SingleThreaded::promise() };
    match cli {
        Cli::Run(args) => return block_on(exec::run(args)),
        Cli::Exec(args) => return block_on(exec::exec(args)),
        Cli::Shell(args) => return block_on(shell::run(args)),
        Cli::Doctor(args) if args.vm => block_on(doctor::try_vm(args))?,
        Cli::Doctor(args) => return doctor::run(alone, &args),
        Cli::Serve(args) => serve::run(alone, args)?,
        Cli::Store(command) => store::run(command)?,
        Cli::Compose(args) => block_on(compose::run(args))?,
        Cli::Ps(args) => block_on(ps::ps(args))?,
        Cli::Inspect(args) => block_on(ps::inspect(args))?,
        Cli::Diff(args) => block_on(changes::diff(args))?,
        Cli::Commit(args) => block_on(changes::commit(args))?,
        Cli::Export(args) => block_on(export::run(args))?,
        Cli::Cp(args) => block_on(sandboxes::cp(args))?,
        Cli::Forward(args) => block_on(fullvm::forward(args))?,
        Cli::Console(args) => block_on(fullvm::console(args))?,
        Cli::Screenshot(args) => block_on(fullvm::screenshot(args))?,
        Cli::Stop(args) => block_on(sandboxes::stop(args))?,
        Cli::Pause(args) => block_on(pause::pause(args))?,
        Cli::Resume(args) => block_on(pause::resume(args))?,
        Cli::Log(args) => block_on(log::run(args))?,
        Cli::Top(args) => block_on(top::run(args))?,
        Cli::Image(args) => block_on(image::run(args))?,
        Cli::Docker(args) => block_on(docker::run(args))?,
        Cli::Gateway(args) => block_on(gateway::run(args))?,
        Cli::Node(command) => block_on(nodes::run(command))?,
        Cli::Iam(command) => block_on(iam::run(command))?,
        Cli::Sim(command) => sim::run(command)?,
        Cli::Completions(args) => completions::run(&Cli::command(), &args)?,
        Cli::Internal(Internal::Engine) => dsec_engine::engine::run()?,
        Cli::Internal(Internal::Cache) => dsec_engine::supervisor::cache::run()?,
        Cli::Internal(Internal::Launcher) => dsec_container::launcher::run(alone, AGENT)?,
        Cli::Internal(Internal::Checkpoint) => dsec_container::checkpoint::helper::run(alone)?,
        Cli::Internal(Internal::Http) => block_on(serve::http())?,
        Cli::Internal(Internal::Monitor) => dsec_vmm::monitor::run(alone, AGENT)?,
        Cli::Internal(Internal::Router) => dsec_engine::supervisor::router::run()?,
        Cli::Internal(Internal::Embedded(args)) => embedded::serve(alone, &args)?,
    }
    Ok(0)
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A thread may be reading standard input, which need never end.
    runtime.shutdown_background();
    outcome
}
