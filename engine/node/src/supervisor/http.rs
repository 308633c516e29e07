//! The HTTP server's process. It parses what strangers send, so it runs apart and without root, and its death
//! costs only the requests under way. The supervisor holds its socket, where new ones wait meanwhile.

use std::fs::{self, Permissions};
use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use dsec_linux::cgroup::Tree;
use dsec_linux::channel::Channel;
use dsec_linux::{Context, Error, Result};
use dsec_proto::Endpoint;
use nix::unistd::{self, Gid, Uid};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, WaitStatus};
use serde::{Deserialize, Serialize};
use tracing::{error, info};
use tracing_appender::non_blocking::WorkerGuard;

use super::child::{Build, Child};
use super::{listener, private_directory};
use crate::config::Config;

const NOBODY: u32 = 65_534;

/// An HTTP server that keeps dying is started no more often than this.
const RESTART_PERIOD_S: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
struct Settings {
    token: Option<String>,
    image: Option<String>,
}

/// The supervisor's side.
pub(super) struct HttpServer {
    settings: Settings,
    listener: TcpListener,
    /// The HTTP server's own way to the engine, whatever else the node listens on.
    engine_socket: UnixListener,
    engine_file: OwnedFd,
    process: Option<Child>,
    started: Option<Instant>,
}

/// Resolves `--http`, and refuses to open the node to a network with no token.
pub fn resolve(address: &str, has_token: bool) -> Result<Vec<SocketAddr>> {
    let step = format!("serve HTTP on '{address}'");
    let addresses: Vec<_> = address.to_socket_addrs().step(format_args!("{step} as HOST:PORT"))?.collect();
    if !has_token && !addresses.iter().all(|address| address.ip().to_canonical().is_loopback()) {
        let problem = "beyond loopback that needs a token: set DSEC_TOKEN, or `token` in the configuration";
        return Err(Error::new(step, problem));
    }
    Ok(addresses)
}

impl HttpServer {
    pub fn bind(addresses: &[SocketAddr], root: &Path, config: &Config) -> Result<Self> {
        let listener = TcpListener::bind(addresses).and_then(listener::prepare);
        let listener = listener.step(format_args!("serve HTTP on {addresses:?}"))?;
        let (engine_socket, engine_file) = bind_nameless(&private_directory(&root.join("front"))?)
            .step("make a socket for the HTTP server")?;
        let settings = Settings { token: config.token.clone(), image: config.http.image.clone() };
        Ok(Self { settings, listener, engine_socket, engine_file, process: None, started: None })
    }

    pub fn engine_socket(&self) -> BorrowedFd<'_> {
        self.engine_socket.as_fd()
    }

    /// Starts the process unless it runs. If that must wait, `SIGALRM` says when to call again.
    pub fn keep_running(&mut self, build: &Build, cgroups: &Tree) {
        if self.process.is_some() {
            return;
        }
        if self.started.is_none_or(|time| time.elapsed() >= Duration::from_secs(RESTART_PERIOD_S.into())) {
            self.started = Some(Instant::now());
            self.process = self
                .start(build, cgroups)
                .inspect_err(|error| error!(%error, "cannot start the HTTP server"))
                .ok();
        }
        if self.process.is_none() {
            unistd::alarm::set(RESTART_PERIOD_S);
        }
    }

    /// Hears that one of the supervisor's children has ended.
    pub fn reaped(&mut self, pid: Pid, status: WaitStatus) {
        if self.process.take_if(|process| process.pid == pid).is_some() {
            let (code, signal) = (status.exit_status(), status.terminating_signal());
            error!(code, signal, "the HTTP server died; starting another");
        }
    }

    pub fn stop(&mut self) -> Result<()> {
        self.started = None;
        self.process.take().map_or(Ok(()), Child::stop)
    }

    fn start(&self, build: &Build, cgroups: &Tree) -> Result<Child> {
        let process = Child::start(build, "http", cgroups)?;
        let sockets = [self.listener.as_fd(), self.engine_file.as_fd()];
        let address =
            process.channel.send(&self.settings, &sockets).and_then(|()| self.listener.local_addr());
        let address = address.step("hand the HTTP server its sockets")?;
        info!(endpoint = format!("http://{address}"), "listening");
        Ok(process)
    }
}

/// The HTTP server's side: all that the supervisor gives it. Its standard input ends when it is to stop.
#[derive(Debug)]
pub struct Handover {
    pub listener: TcpListener,
    /// Where the engine listens, for as long as this value lives.
    pub endpoint: Endpoint,
    pub token: Option<String>,
    pub image: Option<String>,
    _engine_file: OwnedFd,
    _flush_on_exit: WorkerGuard,
}

impl Handover {
    /// Also gives up root.
    pub fn receive() -> Result<Self> {
        crate::interface::check()?;
        let received = Channel::from_stdin().and_then(|supervisor| supervisor.receive());
        let (Settings { token, image }, descriptors) = received.step("hear from the supervisor")?;
        let Ok([listener, engine_file]) = <[OwnedFd; 2]>::try_from(descriptors) else {
            return Err(Error::new("start the HTTP server", "it has too few descriptors"));
        };
        let become_nobody = || -> io::Result<()> {
            unistd::setgroups(&[])?;
            unistd::setgid(Gid::from_raw(NOBODY))?;
            Ok(unistd::setuid(Uid::from_raw(NOBODY))?)
        };
        become_nobody().step("give up root")?;
        Ok(Self {
            listener: listener.into(),
            endpoint: Endpoint::Unix(path_of(&engine_file)),
            token,
            image,
            _engine_file: engine_file,
            _flush_on_exit: crate::logging::init_lossy(),
        })
    }
}

/// Binds a socket in `folder`, which it then removes. Only the descriptor that it gives leads to the socket.
pub fn bind_nameless(folder: &Path) -> io::Result<(UnixListener, OwnedFd)> {
    // By descriptor, since a socket's path must be short and the folder's need not be.
    let opened = open_path(folder)?;
    let path = path_of(&opened).join("socket");
    // A node that was killed just here has left one.
    let _ = fs::remove_file(&path);
    let socket = listener::prepare(UnixListener::bind(&path)?)?;
    fs::set_permissions(&path, Permissions::from_mode(0o666))?;
    let file = open_path(&path)?;
    fs::remove_dir_all(folder).map(|()| (socket, file))
}

fn open_path(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

pub fn path_of(descriptor: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd()).into()
}
