//! `dsec gateway`, and the options that it shares with `dsec serve`.

use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dsec_engine::config::Tls;
use dsec_engine::supervisor::{self, Listener};
use dsec_gateway::etcd::{Etcd, Settings};
use dsec_gateway::{Members, Options, Policy};
use dsec_proto::Endpoint;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{error, info};

use crate::options::{seconds, variable};

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("members").required(true).args(["node", "etcd"]))]
pub struct Args {
    /// unix://PATH, tcp://HOST:PORT or tls://HOST:PORT, once or more. TCP and TLS need DSEC_TOKEN, the operator's token
    #[arg(long, value_name = "ADDR", required = true)]
    listen: Vec<Endpoint>,
    /// A node, once for each. Its token is DSEC_NODE_TOKEN, or else DSEC_TOKEN
    #[arg(long, value_name = "ADDR", value_delimiter = ',', num_args = 1..)]
    node: Vec<Endpoint>,
    #[command(flatten)]
    etcd: EtcdArgs,
    #[command(flatten)]
    tls: TlsArgs,
    /// Serve the web page at /ui, E2B's API, /run_code and /metrics here
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
    /// For /run_code requests that name none [default: the only image]
    #[arg(long, value_name = "IMAGE", requires = "http")]
    http_image: Option<String>,
    /// Whose members may use the Unix sockets
    #[arg(long, value_name = "GROUP")]
    socket_group: Option<String>,
    /// How many nodes a placement chooses from
    #[arg(long, value_name = "K", default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=64))]
    sample: u8,
    /// The utilisation, from 0 to 1, above which sandboxes labelled dsec.burst=true go to burst nodes
    #[arg(long, value_name = "SHARE", default_value_t = Policy::default().burst_above, value_parser = share)]
    burst_above: f64,
    /// How long a node may be out of reach before calls for it fail
    #[arg(long, value_name = "SECONDS", default_value = "4", value_parser = seconds)]
    node_timeout: Duration,
    /// What all clients' calls may hold. Past it, the client that holds the most is dropped
    #[arg(long, value_name = "MIB", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(16..=1 << 20))]
    max_buffered_mb: u32,
}

#[derive(Debug, clap::Args)]
pub struct EtcdArgs {
    /// The cluster's etcd, as http://HOST:PORT or https://HOST:PORT, once for each member
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    etcd: Vec<String>,
    /// Where the cluster's keys are in etcd
    #[arg(long, value_name = "PREFIX", default_value = "/dsec")]
    etcd_prefix: String,
    /// The authorities that etcd's certificate is checked against [default: the system's]
    #[arg(long, value_name = "FILE", requires = "etcd")]
    etcd_ca: Option<PathBuf>,
    /// A certificate to show to etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key"])]
    etcd_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub struct TlsArgs {
    /// The certificate chain for tls://, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

impl EtcdArgs {
    pub fn into_etcd(self) -> Result<Option<Etcd>> {
        let Self { etcd: urls, etcd_prefix: prefix, etcd_ca: authorities, etcd_cert, etcd_key } = self;
        let settings = (!urls.is_empty()).then(|| Settings {
            urls,
            prefix,
            authorities,
            identity: etcd_cert.zip(etcd_key),
        });
        Ok(settings.map(Etcd::new).transpose()?)
    }
}

impl TlsArgs {
    pub fn into_tls(self) -> Option<Tls> {
        self.tls_cert.zip(self.tls_key).map(|(certificate, key)| Tls { certificate, key })
    }
}

fn share(text: &str) -> Result<f64> {
    text.parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .context("expected a number from 0 to 1, such as 0.8")
}

pub async fn run(args: Args) -> Result<()> {
    let (token, tls) = (variable("DSEC_TOKEN"), args.tls.into_tls().map(|files| files.read()).transpose()?);
    for endpoint in &args.listen {
        ensure!(
            matches!(endpoint, Endpoint::Unix(_)) || token.is_some(),
            "listening on {endpoint} needs a token: set DSEC_TOKEN"
        );
        ensure!(
            !matches!(endpoint, Endpoint::Tls(_)) || tls.is_some(),
            "listening on {endpoint} needs --tls-cert and --tls-key"
        );
    }
    let mut nodes = args.node;
    nodes.sort_by_key(Endpoint::to_string);
    nodes.dedup();
    let options = Options {
        members: args.etcd.into_etcd()?.map(Box::new).map_or(Members::Listed(nodes), Members::InEtcd),
        node_token: variable("DSEC_NODE_TOKEN").or(token.clone()),
        token,
        tls,
        policy: Policy { sample: args.sample.into(), burst_above: args.burst_above },
        node_timeout: args.node_timeout,
        max_buffered_bytes: (args.max_buffered_mb as usize) << 20,
    };
    let _flush_on_exit = dsec_engine::logging::init_lossy();
    supervisor::raise_descriptor_limit()?;
    let bind = |endpoint| Listener::bind(endpoint, args.socket_group.as_deref());
    let mut listeners = args.listen.iter().map(bind).collect::<Result<Vec<_>, _>>()?;
    let share = |listener: &Listener| {
        anyhow::Ok((listener.endpoint().clone(), listener.as_fd().try_clone_to_owned()?))
    };
    let mut sockets = listeners.iter().map(share).collect::<Result<Vec<_>>>()?;
    sockets.extend(args.http.map(|address| start_http(&address, args.http_image, &options)).transpose()?);

    let publish = || {
        for listener in &mut listeners {
            let endpoint = listener.publish().map_err(std::io::Error::other)?;
            info!(%endpoint, "listening");
        }
        Ok(())
    };
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        outcome = dsec_gateway::serve(sockets, options, publish) => outcome?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopped");
    Ok(())
}

/// The HTTP routes have a thread of their own, and are a client of the gateway. Gives the socket that they use.
fn start_http(address: &str, image: Option<String>, gateway: &Options) -> Result<(Endpoint, OwnedFd)> {
    let addresses = supervisor::resolve_http(address, gateway.token.is_some())?;
    let listener = TcpListener::bind(&addresses[..]).and_then(supervisor::prepare);
    let listener = listener.with_context(|| format!("cannot serve HTTP on '{address}'"))?;
    info!(endpoint = format!("http://{}", listener.local_addr()?), "listening");
    let (socket, file) =
        supervisor::bind_nameless(&private_folder()?).context("cannot make a socket for --http")?;
    let endpoint = Endpoint::Unix(supervisor::path_of(&file));
    let passes_tokens = matches!(gateway.members, Members::InEtcd(_));
    let options = dsec_frontends::Options {
        endpoint: endpoint.to_string(),
        token: gateway.token.clone(),
        image,
        passes_tokens,
        page: dsec_web::FILES,
    };
    std::thread::spawn(move || {
        let _file = file;
        let serve =
            async { Ok(dsec_frontends::serve(listener, options, std::future::pending::<()>()).await?) };
        crate::block_on(serve).unwrap_or_else(|error| error!(%error, "cannot serve HTTP"));
    });
    Ok((endpoint, socket.into()))
}

fn private_folder() -> Result<PathBuf> {
    let permissions = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    Ok(tempfile::Builder::new().permissions(permissions).tempdir()?.keep())
}
