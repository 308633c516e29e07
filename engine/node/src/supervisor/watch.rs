//! The supervisor's loop, which keeps an engine running, and the HTTP server and the router if they are wanted.
//!
//! ```text
//!    ┌────────── it dies, or SIGUSR2 stops it ──────────┐
//!    ▼                    │                             │
//!  Down ──a pause──▶ Starting ──it says it is ready──▶ Serving
//! ```
//!
//! `SIGUSR2` also puts a new build on trial. That takes the place of the proven one when its engine is ready.
//! `SIGUSR1` ends the loop, so that the supervisor itself can start over.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use dsec_linux::signal::Signals;
use dsec_linux::{Context, Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Signal, WaitOptions};
use tracing::{error, info};

use super::cache::Cache;
use super::child::{Build, Child};
use super::http::HttpServer;
use super::listener::Listener;
use super::router::Router;
use crate::config::Settings;
use crate::interface::Shutdown;

/// Those that ask for something other than a stop.
pub const SIGNALS: [Signal; 4] = [Signal::CHILD, Signal::ALARM, Signal::USR1, Signal::USR2];

/// An engine that has served for this long is replaced at once. After one that has not, the pause doubles.
const SETTLED: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// How long a new build has to adopt the sandboxes.
const TRIAL: Duration = Duration::from_secs(120);

/// How often the scratch disk is looked at.
const SCRATCH_PERIOD: Duration = Duration::from_secs(2);

/// Why a node has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Signalled,
    /// Its sandboxes' files are lost. It has made room for a new node, which the caller should become.
    ScratchFailed,
    /// Its sandboxes run on, for the new node that the caller should become.
    Restart,
}

enum Engine {
    Down { until: Instant },
    Starting { process: Child, since: Instant },
    Serving { process: Child, since: Instant },
}

/// All that outlives an engine.
pub struct Lasting<'a> {
    pub settings: Settings,
    pub cache: &'a Cache,
    pub listeners: Vec<Listener>,
    pub http_server: Option<HttpServer>,
    pub router: Router,
    /// Whether sandboxes may be waiting for an engine. Until then, one that fails to start ends the node.
    pub has_sandboxes: bool,
}

pub struct Watch<'a> {
    lasting: Lasting<'a>,
    engine: Engine,
    pause: Duration,
    has_served: bool,
    /// Where an upgrade finds its build.
    path: PathBuf,
    proven: Build,
    on_trial: Option<Build>,
}

impl<'a> Watch<'a> {
    pub fn new(lasting: Lasting<'a>) -> Result<Self> {
        Ok(Self {
            lasting,
            engine: Engine::Down { until: Instant::now() },
            pause: Duration::ZERO,
            has_served: false,
            path: dsec_linux::process::started_as()?,
            proven: Build::own()?,
            on_trial: None,
        })
    }

    pub fn run(mut self, signals: &Signals) -> Result<End> {
        loop {
            let (is_signalled, has_spoken) = self.wait(signals)?;
            if has_spoken {
                self.hear_engine()?;
            } else if is_signalled {
                match signals.wait().step("wait for a signal")? {
                    Some(Signal::CHILD) => self.reap()?,
                    Some(Signal::USR2) => self.upgrade()?,
                    Some(Signal::USR1) if self.can_restart() => return self.stop(End::Restart),
                    Some(Signal::USR1 | Signal::ALARM) => {}
                    _ => return self.stop(End::Signalled),
                }
            }
            if self.lasting.cache.has_gone() {
                error!("the cache died, and the sandboxes on lazy layers are lost; starting over");
                return self.stop(End::Restart);
            }
            if self.lasting.settings.containers.needs_new_scratch() {
                error!("the scratch disk has failed, and all sandboxes are lost; starting over");
                return self.stop(End::ScratchFailed);
            }
            if self.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
                match self.engine {
                    Engine::Down { .. } => self.start_engine()?,
                    _ => self.give_up(Error::new("start the engine", format!("it took over {TRIAL:?}")))?,
                }
            }
            self.lasting.router.start_if_wanted(&self.proven, self.lasting.settings.containers.cgroups());
            if let Some(http_server) = self.lasting.http_server.as_mut().filter(|_| self.has_served) {
                http_server.keep_running(&self.proven, self.lasting.settings.containers.cgroups());
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        match self.engine {
            Engine::Down { until } => Some(until),
            Engine::Starting { since, .. } if self.on_trial.is_some() => Some(since + TRIAL),
            _ => None,
        }
    }

    /// Until the deadline at most. Says whether there is a signal, and whether a starting engine has news.
    fn wait(&self, signals: &Signals) -> Result<(bool, bool)> {
        let mut sources = vec![PollFd::new(signals, PollFlags::IN)];
        if let Engine::Starting { process, .. } = &self.engine {
            sources.push(PollFd::new(&process.channel, PollFlags::IN));
        }
        let is_starting = sources.len() > 1;
        sources.push(PollFd::from_borrowed_fd(self.lasting.cache.hang_up(), PollFlags::IN));
        let (knock, router_due) = self.lasting.router.wake_on();
        sources.extend(knock.map(|listener| PollFd::from_borrowed_fd(listener, PollFlags::IN)));
        let deadline = self.deadline().into_iter().chain(router_due).min();
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let left = left.unwrap_or(Duration::MAX).min(SCRATCH_PERIOD);
        match rustix::event::poll(&mut sources, Timespec::try_from(left).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno).step("wait for a signal"),
        }
        let is_ready = |index: usize| sources.get(index).is_some_and(|source| !source.revents().is_empty());
        Ok((is_ready(0), is_starting && is_ready(1)))
    }

    fn start_engine(&mut self) -> Result<()> {
        let Lasting { settings, cache, listeners, http_server, router, .. } = &mut self.lasting;
        settings.has_router = router.is_running();
        let start = || {
            let build = self.on_trial.as_ref().unwrap_or(&self.proven);
            let process = Child::start(build, "engine", settings.containers.cgroups())?;
            let links = cache.links(settings.shards).step("link the cache to the engine")?;
            let sockets =
                listeners.iter().map(AsFd::as_fd).chain(http_server.as_ref().map(HttpServer::engine_socket));
            let channel = &process.channel;
            channel
                .send(settings, &sockets.collect::<Vec<_>>())
                .and_then(|()| links.iter().try_for_each(|link| channel.send_descriptors(&[link.as_fd()])))
                .map_err(|_| exited())?;
            Ok(process)
        };
        match start() {
            Ok(process) => self.engine = Engine::Starting { process, since: Instant::now() },
            Err(error) => self.give_up(error)?,
        }
        Ok(())
    }

    fn hear_engine(&mut self) -> Result<()> {
        let Some(process) = self.take_engine() else { return Ok(()) };
        if process.channel.receive::<serde::de::IgnoredAny>().is_err() {
            return self.give_up(exited());
        }
        self.engine = Engine::Serving { process, since: Instant::now() };
        let Lasting { settings, listeners, http_server, has_sandboxes, .. } = &mut self.lasting;
        if let Some(build) = self.on_trial.take() {
            self.proven = build;
            http_server.iter_mut().try_for_each(HttpServer::stop)?;
            info!(path = ?self.path, "upgraded");
        }
        *has_sandboxes = true;
        if !std::mem::replace(&mut self.has_served, true) {
            http_server.iter_mut().for_each(|http_server| {
                http_server.keep_running(&self.proven, settings.containers.cgroups())
            });
            let (shards, scratch_size_mb) = (settings.shards, settings.containers.scratch_bytes >> 20);
            for listener in listeners {
                let endpoint = listener.publish()?;
                info!(%endpoint, shards, max_sandboxes = settings.max_sandboxes, scratch_size_mb, "listening");
            }
        }
        Ok(())
    }

    /// On an engine that never became ready. The next start ends what is left of it.
    fn give_up(&mut self, error: Error) -> Result<()> {
        if self.on_trial.take().is_some() {
            error!(%error, "the upgrade failed; going back to the last build");
        } else if self.lasting.has_sandboxes {
            error!(%error, "the engine did not start; trying again");
        } else {
            return Err(error);
        }
        self.back_off();
        Ok(())
    }

    fn back_off(&mut self) {
        self.engine = Engine::Down { until: Instant::now() + self.pause };
        self.pause = (2 * self.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
    }

    /// Also the agents and launchers that an engine has left to us.
    fn reap(&mut self) -> Result<()> {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            match &self.engine {
                Engine::Serving { process, since } if process.pid == pid => {
                    let (code, signal) = (status.exit_status(), status.terminating_signal());
                    error!(code, signal, "the engine died; starting another");
                    self.lasting.settings.engine_ended = Some(SystemTime::now());
                    if since.elapsed() >= SETTLED {
                        self.pause = Duration::ZERO;
                    }
                    self.back_off();
                }
                Engine::Starting { process, .. } if process.pid == pid => self.give_up(exited())?,
                _ if self.lasting.router.reaped(pid, status) => {
                    self.lasting.settings.router_ended = Some(SystemTime::now());
                }
                _ => self
                    .lasting
                    .http_server
                    .iter_mut()
                    .for_each(|http_server| http_server.reaped(pid, status)),
            }
        }
        Ok(())
    }

    fn upgrade(&mut self) -> Result<()> {
        let Ok(build) = Build::open(&self.path).inspect_err(|error| error!(%error, "the upgrade failed"))
        else {
            return Ok(());
        };
        info!(path = ?self.path, "upgrading");
        if matches!(self.engine, Engine::Serving { .. }) {
            self.lasting.settings.engine_ended = Some(SystemTime::now());
        }
        (self.on_trial, self.pause) = (Some(build), Duration::ZERO);
        self.take_engine().map_or(Ok(()), Child::stop)
    }

    /// Asks the build at the node's path whether it would take the options and the configuration as they are now.
    fn can_restart(&self) -> bool {
        let checked = Command::new(&self.path).args(std::env::args_os().skip(1)).arg("--check").output();
        let reason = match checked {
            Ok(output) if output.status.success() => {
                info!(path = ?self.path, "restarting");
                return true;
            }
            Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
            Err(error) => error.to_string(),
        };
        error!(reason, "the restart was refused");
        false
    }

    fn stop(mut self, end: End) -> Result<End> {
        let http_server = self.lasting.http_server.iter_mut().try_for_each(HttpServer::stop);
        let engine = self.take_engine();
        engine
            .iter()
            .filter(|_| end != End::Restart)
            .for_each(|engine| _ = engine.channel.send(&Shutdown {}, &[]));
        http_server.and(engine.map_or(Ok(()), Child::stop)).and(self.lasting.router.stop()).map(|()| end)
    }

    /// Leaves the next one due at once.
    fn take_engine(&mut self) -> Option<Child> {
        match std::mem::replace(&mut self.engine, Engine::Down { until: Instant::now() }) {
            Engine::Down { .. } => None,
            Engine::Starting { process, .. } | Engine::Serving { process, .. } => Some(process),
        }
    }
}

fn exited() -> Error {
    Error::new("start the engine", "it exited; its reason is above")
}
