//! `dsec docker`.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use dsec_sdk::Client;
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The socket to make, which is what DOCKER_HOST is then set to
    #[arg(long, value_name = "unix://PATH", value_parser = socket_path)]
    listen: PathBuf,
    /// Containers, networks and volumes belong to this name, and outlast the daemon. By default it is the host's, with the socket's path
    #[arg(long)]
    name: Option<String>,
}

fn socket_path(text: &str) -> Result<PathBuf> {
    // Whoever reaches it can read and write all of the user's files, through a bind.
    Ok(std::path::absolute(
        text.strip_prefix("unix://").context("expected unix://PATH, which only you can use")?,
    )?)
}

pub async fn run(Args { listen, name }: Args) -> Result<()> {
    let _logs = dsec_engine::logging::init_lossy();
    let name = name.unwrap_or_else(|| {
        format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), listen.display())
    });
    // Each connection, port and open file of a bind takes one.
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;

    let (client, mut terminate) = (Client::from_env().await?, signal(SignalKind::terminate())?);
    let (listener, _lock) =
        bind(&listen).with_context(|| format!("cannot listen on {}", listen.display()))?;
    info!(endpoint = format!("unix://{}", listen.display()), "listening");
    let outcome = tokio::select! {
        served = dsec_docker::serve(listener, client, name) => served,
        interrupted = tokio::signal::ctrl_c() => interrupted,
        _ = terminate.recv() => Ok(()),
    };
    Ok(outcome.and(std::fs::remove_file(listen))?)
}

/// The lock tells the socket of a daemon that was killed from one that is in use.
fn bind(path: &Path) -> Result<(UnixListener, File)> {
    let umask = rustix::process::umask(Mode::from_raw_mode(0o077));
    let bind = || {
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        let lock = File::create(path.with_added_extension("lock"))?;
        if lock.try_lock().is_err() || std::os::unix::net::UnixStream::connect(path).is_ok() {
            bail!("another daemon is there");
        }
        if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
            std::fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(path)?;
        std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        listener.set_nonblocking(true)?;
        Ok((listener, lock))
    };
    let bound = bind();
    rustix::process::umask(umask);
    bound
}
