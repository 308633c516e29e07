//! The supervisor: the process that `dsec serve` starts as. It owns what must outlive an engine, which is
//! the sockets, the mount namespace, the cgroups and the router, and it replaces an engine that has died.

pub mod cache;
mod child;
mod http;
mod interim;
mod listener;
mod root;
pub mod router;
mod watch;

use std::path::PathBuf;

use crate::images::UPLOADS;
use dsec_container::host::Host;
use dsec_image::{Location, Store};
use dsec_linux::channel::MAX_DESCRIPTORS;
use dsec_linux::process::SingleThreaded;
use dsec_linux::signal::Signals;
use dsec_linux::{Context, Error, Result};
use dsec_proto::Endpoint;
use rustix::process::{Resource, Rlimit, Signal, WaitOptions};
use tracing::{info, warn};

use crate::config::Settings;
use crate::config::{Config, Tls};
use crate::last_loss::{Cause, LastLoss};
use cache::Cache;
use http::HttpServer;
use root::Root;
use router::Router;
use watch::{Lasting, Watch};

pub use http::{Handover, bind_nameless, path_of, resolve as resolve_http};
pub use listener::{Listener, prepare};
pub use root::private_directory;
pub use watch::End;

const MAX_SHARDS: u16 = 1024;

#[derive(Debug)]
pub struct Options {
    pub root: PathBuf,
    pub listen: Vec<Endpoint>,
    /// `HOST:PORT`, for the HTTP server.
    pub http: Option<String>,
    pub store: Location,
    /// By default, one for each core.
    pub shards: Option<u16>,
    pub config: Config,
}

/// Runs a node until `SIGTERM`, `SIGINT` or `SIGHUP`. `SIGUSR2` upgrades its engine, and `SIGUSR1` restarts all of it.
///
/// `announce` is given its id and endpoints, and may start threads. What it returns is dropped when the node stops.
pub fn serve<T>(
    alone: SingleThreaded,
    options: Options,
    announce: impl FnOnce(u32, Vec<Endpoint>) -> T,
) -> Result<End> {
    check(&options)?;
    let Options { root, listen, http, store, shards, config } = options;
    let http = http.map(|address| http::resolve(&address, config.token.is_some())).transpose()?;
    let microvm = config.microvm.clone().resolve()?;
    let tls = config.tls.clone().map(Tls::resolve).transpose()?;
    crate::logging::init(std::io::stderr);
    let signals = Signals::capture(&stop_signals().into_iter().chain(watch::SIGNALS).collect::<Vec<_>>())?;
    lower_oom_score();
    // When an engine dies, its agents become our children.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).step("become a subreaper")?;

    let root = Root::claim(&root)?;
    LastLoss::note_start(&root.path);
    let (store, cache) = (check_store(store, &root.path)?, private_directory(&root.path.join("cache"))?);
    let mut swap = config.memory.provide_swap(&root.path)?;
    let name = format!("dsec-{:08x}", root.node_id);
    let scratch_bytes = config.scratch_size_mb.map(|size| size << 20);
    let mut host = Host::prepare(alone, &root.path, &name, scratch_bytes, config.reserve_scratch)?;
    swap.iter_mut().for_each(|swap| swap.is_spared = host.spares_containers);
    config.check(host.containers().scratch_bytes)?;
    host.containers().cgroups().forbid_group_kills()?;
    let precedence = host.containers().take_precedence()?;
    let listeners = listen.iter().map(|endpoint| Listener::bind(endpoint, config.socket_group.as_deref()));
    let listeners = listeners.collect::<Result<Vec<_>>>()?;
    let http_server = http.map(|addresses| HttpServer::bind(&addresses, &root.path, &config)).transpose()?;
    let router = Router::bind(host.containers())?;
    let cache_bytes = config.cache_bytes(&cache)?;
    let has_sandboxes = host.spares_containers;
    let mut cache =
        Cache::find_or_start(host.containers(), &cache, cache_bytes, has_sandboxes, config.orphan_timeout)?;

    let usable_cores = std::thread::available_parallelism().step("count the cores")?.get();
    let settings = Settings {
        cdi_dirs: config.cdi_dirs()?,
        node_id: root.node_id,
        shards: shards.unwrap_or(usable_cores.try_into().unwrap_or(MAX_SHARDS).min(MAX_SHARDS)),
        cores: core_affinity::get_core_ids().unwrap_or_default().iter().map(|core| core.id).collect(),
        usable_cores,
        max_sandboxes: config.max_sandboxes(raise_descriptor_limit()?),
        max_queued: config.max_queued,
        defaults: config.defaults,
        fncall: config.fncall,
        journal: config.journal,
        memory: config.memory.settings(host.containers().measure_memory()?.total_bytes)?,
        orphan_timeout_s: config.orphan_timeout,
        root: root.path.clone(),
        token: config.token,
        containers: host.containers().clone(),
        reserve_scratch: config.reserve_scratch,
        store,
        cache_bytes,
        fetch: config.fetch,
        cache_id: cache.id,
        engine_ended: None,
        network: config.network,
        registries: config.registries,
        microvm,
        has_router: false,
        // That of a killed supervisor went with it.
        router_ended: Some(std::time::SystemTime::now()),
        is_burst: config.burst,
        tls,
        tls_listeners: (0..listen.len()).filter(|index| matches!(listen[*index], Endpoint::Tls(_))).collect(),
    };
    // From here on there may be threads, so `alone` no longer holds.
    let announcement =
        announce(root.node_id, listeners.iter().map(|listener| listener.endpoint().clone()).collect());
    let outcome =
        Watch::new(Lasting { settings, cache: &cache, listeners, http_server, router, has_sandboxes })?
            .run(&signals);
    drop(announcement);
    host.spares_containers = outcome.as_ref().map_or(host.spares_containers, |end| *end == End::Restart);
    cache.is_spared = host.spares_containers;
    swap.iter_mut().for_each(|swap| swap.is_spared = host.spares_containers);
    // The cache goes first, so that no sandbox or mount is left waiting for a read.
    let spares_sandboxes = host.spares_containers;
    drop((cache, precedence, host));
    match outcome {
        Ok(End::Signalled) => LastLoss::note(&root.path, Cause::Stop),
        Ok(End::ScratchFailed) => LastLoss::note(&root.path, Cause::ScratchFailure),
        Ok(End::Restart) | Err(_) => {}
    }
    if !spares_sandboxes {
        crate::backend::sweep_devices(root.node_id, &[]);
    }
    while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
    outcome.inspect(|_| info!("stopped"))
}

/// All that can be known to be wrong with `options` before the node starts. It changes nothing.
pub fn check(Options { root, listen, http, shards, config, .. }: &Options) -> Result<()> {
    let http =
        http.as_ref().map(|address| http::resolve(address, config.token.is_some())).transpose()?.is_some();
    config.check(dsec_container::host::live_scratch_bytes(root).unwrap_or(u64::MAX))?;
    config.socket_group.as_deref().map(listener::group_id).transpose().step("use the configuration")?;
    config.memory.settings(rustix::system::sysinfo().totalram)?;
    let problem = if !(1..=MAX_SHARDS).contains(&shards.unwrap_or(1)) {
        format!("--shards must be from 1 to {MAX_SHARDS}")
    } else if listen.len() + usize::from(http) > MAX_DESCRIPTORS {
        format!("it can listen on at most {MAX_DESCRIPTORS} addresses")
    } else if config.token.is_none() && listen.iter().any(|endpoint| !matches!(endpoint, Endpoint::Unix(_))) {
        "listening on TCP needs a token: set DSEC_TOKEN, or `token` in the configuration".to_owned()
    } else if config.tls.is_none() && listen.iter().any(|endpoint| matches!(endpoint, Endpoint::Tls(_))) {
        "listening on TLS needs --tls-cert and --tls-key".to_owned()
    } else if !rustix::process::geteuid().is_root() {
        "it needs root, to make mounts and cgroups; run it with sudo".to_owned()
    } else {
        config.tls.clone().map(Tls::resolve).transpose()?;
        return config.microvm.clone().resolve().map(drop);
    };
    Err(Error::new("start a node", problem))
}

/// A hang-up is left alone if it is ignored already, as under `nohup`.
fn stop_signals() -> Vec<Signal> {
    let hangup = (!dsec_linux::signal::is_ignored(Signal::HUP)).then_some(Signal::HUP);
    [Signal::TERM, Signal::INT].into_iter().chain(hangup).collect()
}

/// When the host runs out of memory, sandboxes must go before the node's own processes, which inherit this. The kubelet
/// gives a pod nearly the highest score, and a sandbox's is half of that.
fn lower_oom_score() {
    const SCORE: &str = "/proc/self/oom_score_adj";
    let is_raised = std::fs::read_to_string(SCORE).is_ok_and(|score| score.trim().parse().unwrap_or(0) > 0);
    if is_raised && let Err(error) = std::fs::write(SCORE, "0") {
        warn!(%error, "cannot lower the out-of-memory score, which takes CAP_SYS_RESOURCE");
    }
}

pub fn raise_descriptor_limit() -> Result<u64> {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .step("raise the descriptor limit")?;
    Ok(maximum.unwrap_or(u64::MAX))
}

/// Gives the location that the engine is to use. No thread that this starts outlives it.
fn check_store(store: Location, root: &std::path::Path) -> Result<Location> {
    let store = match store {
        Location::Folder(path) => Location::Folder(private_directory(&path)?),
        bucket => private_directory(&root.join(UPLOADS)).map(|_| bucket)?,
    };
    let opened = store.objects(&root.join(UPLOADS)).and_then(Store::on);
    opened.map(|_| store).map_err(|error| Error::new("open the store", error.to_string()))
}
