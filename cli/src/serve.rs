//! `dsec serve`.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use dsec_engine::config::Config;
use dsec_engine::keeper::{self, End, Handover, Options};
use dsec_linux::cgroup::Paths;
use dsec_linux::process::{SingleThreaded, started_as};
use dsec_proto::Endpoint;
use tokio::io::AsyncReadExt;

use crate::options::{default_root, variable};

/// Set once the node has asked systemd for a cgroup, so that it asks only once.
const IN_SCOPE: &str = "DSEC_IN_SCOPE";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The node's own directory, on a local disk [default: DSEC_ROOT, or /var/lib/dsec]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// unix://PATH or tcp://HOST:PORT, once or more. TCP needs a token
    #[arg(long, value_name = "ADDR", default_values_t = [Endpoint::default()])]
    listen: Vec<Endpoint>,
    /// Answer POST /run_code and GET /metrics here. Beyond loopback it needs a token
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
    /// Where images are kept [default: ROOT/store]
    #[arg(long, value_name = "DIR")]
    store: Option<PathBuf>,
    /// Threads that own sandboxes [default: one for each core]
    #[arg(long, value_name = "N")]
    shards: Option<u16>,
    /// The vmlinux of microVMs, as `make kernel` builds it
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// Where KVM does not work, run VMs under QEMU's emulation
    #[arg(long)]
    allow_emulation: bool,
    /// A TOML file of limits and defaults
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(alone: SingleThreaded, args: Args) -> Result<()> {
    get_own_cgroup()?;
    let mut config = args.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    config.token = config.token.or_else(|| variable("DSEC_TOKEN"));
    config.microvm.kernel = args.kernel.or(config.microvm.kernel);
    config.microvm.allow_emulation |= args.allow_emulation;
    let root = args.root.unwrap_or_else(default_root);
    let store = args.store.unwrap_or_else(|| store_in(&root));
    let options = Options { root, listen: args.listen, http: args.http, store, shards: args.shards, config };
    if keeper::serve(alone, options)? == End::Signalled {
        return Ok(());
    }
    let error = Command::new(dsec_linux::process::started_as()?).args(std::env::args_os().skip(1)).exec();
    Err(error).context("cannot start the node again")
}

/// The process that the keeper starts for `--http`.
pub async fn http() -> Result<()> {
    let handover = Handover::receive()?;
    let endpoint = handover.endpoint.to_string();
    let options = dsec_gateway::Options { endpoint, token: handover.token, image: handover.image };
    Ok(dsec_gateway::serve(handover.listener, options, tokio::io::stdin().read_u8()).await?)
}

pub fn store_in(root: &Path) -> PathBuf {
    root.join("store")
}

/// On cgroup v2 a node needs a cgroup to itself, which a login shell's is not. Where systemd manages
/// them, this process starts over in a scope of its own, with the same pid.
pub fn get_own_cgroup() -> Result<()> {
    if !rustix::process::geteuid().is_root()
        || !can_ask_systemd()
        || Paths::of_this_process()?.check_delegated().is_ok()
    {
        return Ok(());
    }
    let mut systemd_run = Command::new("systemd-run");
    systemd_run.args(["--scope", "--quiet", "--collect", "--description=dsec node"]);
    // With delegation, systemd also leaves the scope running when a sandbox in it runs out of memory.
    systemd_run.args(["--property=Delegate=yes", "--property=TasksMax=infinity", "--"]);
    let error = systemd_run.arg(started_as()?).args(std::env::args_os().skip(1)).env(IN_SCOPE, "1").exec();
    Err(error).context("cannot run systemd-run, to get a cgroup for the node")
}

pub fn can_ask_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir() && variable(IN_SCOPE).is_none()
}
