//! The cache's process. Lazy layers are mounted on its FUSE files, so it lives as long as any sandbox does, whatever
//! becomes of the supervisor. Each supervisor connects to its socket, and gets those files and the engines' links.
//!
//! A supervisor first shows its own binary. If that is another, the process executes it, and goes on with its mounts.

use std::convert::Infallible;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use dsec_cache::{Handover, Server};
use dsec_container::Containers;
use dsec_container::host::CACHE;
use dsec_linux::cgroup::Tree;
use dsec_linux::channel::Channel;
use dsec_linux::mount::{Attributes, Mount};
use dsec_linux::namespace::{self, Kinds};
use dsec_linux::{Context, Error, Result};
use serde::{Deserialize, Serialize};
use tracing::{error, info, warn};

use super::child::{Build, Child, is_readable_within};
use super::interim;

/// In the node's root.
const SOCKET: &str = "cache.sock";

/// How often a cache with no supervisor looks whether any sandbox is left.
const ORPHAN_PERIOD: Duration = Duration::from_millis(500);

/// The listening socket comes with it, and from an earlier build also its [`Handover`].
#[derive(Serialize, Deserialize)]
struct Setup {
    id: u64,
    containers: Containers,
    folder: PathBuf,
    limit_bytes: u64,
    has_sandboxes: bool,
    orphan_timeout_s: f64,
}

/// The mount of the FUSE files comes with it.
#[derive(Serialize, Deserialize)]
struct Greeting {
    id: u64,
}

/// Answered with one descriptor for each shard.
#[derive(Serialize, Deserialize)]
struct Links {
    shards: u16,
    limit_bytes: u64,
}

/// The supervisor's side. Dropping it ends the process, unless that is spared.
pub(super) struct Cache {
    channel: Channel,
    /// Random, and never 0.
    pub id: u64,
    limit_bytes: u64,
    cgroups: Tree,
    socket: PathBuf,
    pub is_spared: bool,
}

impl Cache {
    /// `has_sandboxes` says that some have outlived the last supervisor.
    pub fn find_or_start(
        containers: &Containers,
        folder: &Path,
        limit_bytes: u64,
        has_sandboxes: bool,
        orphan_timeout_s: f64,
    ) -> Result<Self> {
        let root = folder.parent().unwrap_or(folder);
        let build = Build::own()?;
        let greet = || {
            let channel = Channel::connect(root, SOCKET)?;
            channel.send_descriptors(&[build.as_fd()])?;
            std::io::Result::Ok((channel.receive()?, channel))
        };
        // It hangs up if it changes its build.
        let ((Greeting { id }, mut files), channel) = match greet().or_else(|_| greet()) {
            Ok(found) => found,
            Err(_) => {
                let listener = Channel::listen(root, SOCKET).step("make the cache's socket")?;
                let process = Child::start(&build, CACHE, containers.cgroups())?;
                let setup = Setup {
                    id: getrandom::u64().map_err(std::io::Error::other).step("name the cache")?.max(1),
                    containers: containers.clone(),
                    folder: folder.into(),
                    limit_bytes,
                    has_sandboxes,
                    orphan_timeout_s,
                };
                let sent = process.channel.send(&setup, &[listener.as_fd()]);
                drop(listener);
                sent.and_then(|()| greet())
                    .map_err(|_| Error::new("start the cache", "it exited; its reason is above"))?
            }
        };
        let cache = Self {
            channel,
            id,
            limit_bytes,
            cgroups: containers.cgroups().clone(),
            socket: root.join(SOCKET),
            is_spared: has_sandboxes,
        };
        let files = files.pop().ok_or_else(|| Error::new("reach the cache", "it sent no files"))?;
        Mount::from(files).attach(containers.lazy_files()).map(|()| cache)
    }

    /// For each shard of a new engine.
    pub fn links(&self, shards: u16) -> std::io::Result<Vec<OwnedFd>> {
        self.channel.send(&Links { shards, limit_bytes: self.limit_bytes }, &[])?;
        let links =
            (0..shards).map(|_| self.channel.receive_descriptors()).collect::<std::io::Result<Vec<_>>>()?;
        Ok(links.into_iter().flatten().collect())
    }

    /// It is readable only once the process has gone.
    pub fn hang_up(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    pub fn has_gone(&self) -> bool {
        is_readable_within(self.hang_up(), Duration::ZERO)
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        if !self.is_spared {
            let _ = std::fs::remove_file(&self.socket);
            self.cgroups.kill_role(CACHE).unwrap_or_else(|error| error!(%error, "cannot stop the cache"));
        }
    }
}

/// The cache's side.
pub fn run() -> Result<()> {
    rustix::thread::set_name(c"dsec-cache").step("name the cache")?;
    crate::interface::check()?;
    let received = Channel::from_stdin().and_then(|supervisor| supervisor.receive());
    let (mut setup, sent): (Setup, _) = received.step("hear from the supervisor")?;
    let mut sent = sent.into_iter();
    let listener = sent.next().ok_or_else(|| Error::new("start the cache", "it has too few descriptors"))?;
    let handover = sent.next().zip(sent.next()).map(Handover::from);
    if handover.is_none() {
        // It must hold no layer's mount: as it died, it would wait there for its own answers. It does hold the scratch disk.
        namespace::unshare(Kinds::NEWNS)?;
    }

    let _flush_on_exit = crate::logging::init_lossy();
    let (containers, orphan_timeout) =
        (setup.containers.clone(), Duration::from_secs_f64(setup.orphan_timeout_s));
    let lazy_files = containers.lazy_files();
    let mut server =
        Server::start(&setup.folder, setup.limit_bytes, &lazy_files, setup.has_sandboxes, handover)?;
    let watched = containers.clone();
    let watch = move || {
        let Err(error) = interim::watch_scratch(&watched, orphan_timeout);
        warn!(%error, "cannot watch the scratch disk between engines");
    };
    std::thread::Builder::new().name("scratch".into()).spawn(watch).step("start a thread")?;
    loop {
        let orphaned = Instant::now();
        while !is_readable_within(listener.as_fd(), ORPHAN_PERIOD) {
            let has_paused_vms = orphaned.elapsed() < orphan_timeout && containers.has_paused_vms();
            if !has_paused_vms && !containers.cgroups().has_sandboxes() {
                return Ok(());
            }
        }
        let files = Mount::bind(&lazy_files, Attributes::empty())?;
        // It ends when that supervisor has gone.
        let _ = serve(&listener, files, &mut setup, &mut server);
    }
}

fn serve(
    listener: &OwnedFd,
    files: Mount,
    setup: &mut Setup,
    server: &mut Server,
) -> std::io::Result<Infallible> {
    let supervisor = Channel::accept(listener)?;
    if let Some(build) =
        supervisor.receive_descriptors()?.pop().map(Build::from).filter(|build| !build.is_own())
    {
        info!("upgrading the cache");
        let Err(error) = upgrade(&build, listener, setup, server);
        warn!(%error, "the cache keeps its build");
    }
    supervisor.send(&Greeting { id: setup.id }, &[files.as_fd()])?;
    drop(files);
    loop {
        let (Links { shards, limit_bytes }, _) = supervisor.receive()?;
        (setup.limit_bytes, setup.has_sandboxes) = (limit_bytes, true);
        server.set_limit(limit_bytes);
        server.connect(shards)?.iter().try_for_each(|link| supervisor.send_descriptors(&[link.as_fd()]))?;
    }
}

fn upgrade(
    build: &Build,
    listener: &OwnedFd,
    setup: &Setup,
    server: &mut Server,
) -> std::io::Result<Infallible> {
    let ([device, layers], (mut command, channel)) =
        (server.hand_over()?, crate::interface::command(&build.path(), CACHE)?);
    channel.send(setup, &[listener.as_fd(), device.as_fd(), layers.as_fd()])?;
    Err(command.exec())
}
