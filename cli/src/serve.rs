//! `dsec serve`.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use dsec_engine::config::Config;
use dsec_engine::supervisor::{self, End, Handover, Options};
use dsec_gateway::etcd::member::Membership;
use dsec_image::Location;
use dsec_linux::process::SingleThreaded;
use dsec_proto::Endpoint;
use tokio::io::AsyncReadExt;

use crate::gateway::{EtcdArgs, TlsArgs};
use crate::options::{default_root, variable};
use crate::requirements;
use crate::scope::get_own_cgroup;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The node's own directory, on a local disk [default: DSEC_ROOT, or /var/lib/dsec]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// unix://PATH, tcp://HOST:PORT or tls://HOST:PORT, once or more. TCP and TLS need a token
    #[arg(long, value_name = "ADDR", default_values_t = [Endpoint::default()])]
    listen: Vec<Endpoint>,
    /// Serve the web page at /ui, E2B's API, /run_code and /metrics here. Beyond loopback it needs a token
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
    /// Where images are kept: a folder, or s3://BUCKET/PREFIX with the usual AWS_* variables [default: ROOT/store]
    #[arg(long, value_name = "STORE")]
    store: Option<Location>,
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
    #[command(flatten)]
    tls: TlsArgs,
    #[command(flatten)]
    etcd: EtcdArgs,
    /// Where gateways reach the node [default: the first --listen on a port, by the host's name if it is on all addresses]
    #[arg(long, value_name = "ADDR", requires = "etcd")]
    advertise: Option<Endpoint>,
    /// Be burst capacity, which gateways use only for work that overflows the other nodes
    #[arg(long)]
    burst: bool,
    /// Only check the options and the configuration
    #[arg(long)]
    check: bool,
}

pub fn run(alone: SingleThreaded, args: Args) -> Result<()> {
    if !args.check {
        get_own_cgroup()?;
    }
    let mut config = args.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    config.token = config.token.or_else(|| variable("DSEC_TOKEN"));
    config.microvm.kernel = args.kernel.or(config.microvm.kernel);
    config.microvm.allow_emulation |= args.allow_emulation;
    config.tls = args.tls.into_tls().or(config.tls);
    config.burst |= args.burst;
    let etcd = args.etcd.into_etcd()?;
    let has_port = args.listen.iter().any(|endpoint| !matches!(endpoint, Endpoint::Unix(_)));
    ensure!(
        etcd.is_none() || has_port || args.advertise.is_some(),
        "--etcd needs a --listen that gateways can reach, such as tcp://0.0.0.0:7600"
    );
    let join = |id, bound| Some(Membership::start(etcd?, id, args.advertise.or_else(|| reachable(bound))?));
    let root = args.root.unwrap_or_else(default_root);
    let store = args.store.unwrap_or_else(|| store_in(&root));
    let options = Options { root, listen: args.listen, http: args.http, store, shards: args.shards, config };
    if args.check {
        return Ok(supervisor::check(&options)?);
    }
    requirements::ensure_met(alone, &options.root)?;
    if supervisor::serve(alone, options, join)? == End::Signalled {
        return Ok(());
    }
    let error = Command::new(dsec_linux::process::started_as()?).args(std::env::args_os().skip(1)).exec();
    Err(error).context("cannot start the node again")
}

/// The first endpoint on a port, as another host would name it.
fn reachable(bound: Vec<Endpoint>) -> Option<Endpoint> {
    let named = |address: String| match address.parse::<std::net::SocketAddr>() {
        Ok(any) if any.ip().is_unspecified() => {
            format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), any.port())
        }
        _ => address,
    };
    bound.into_iter().find_map(|endpoint| match endpoint {
        Endpoint::Unix(_) => None,
        Endpoint::Tcp(address) => Some(Endpoint::Tcp(named(address))),
        Endpoint::Tls(address) => Some(Endpoint::Tls(named(address))),
    })
}

/// The process that the supervisor starts for `--http`.
pub async fn http() -> Result<()> {
    let handover = Handover::receive()?;
    let endpoint = handover.endpoint.to_string();
    let options = dsec_frontends::Options {
        endpoint,
        token: handover.token,
        image: handover.image,
        passes_tokens: false,
        page: dsec_web::FILES,
    };
    Ok(dsec_frontends::serve(handover.listener, options, tokio::io::stdin().read_u8()).await?)
}

pub fn store_in(root: &Path) -> Location {
    Location::Folder(root.join("store"))
}
