//! A node that lasts for one command. That of `dsec run` shares the default root's store, and nothing else.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dsec_engine::config::Config;
use dsec_engine::supervisor::{self, Options};
use dsec_linux::process::SingleThreaded;
use dsec_proto::Endpoint;
use dsec_sdk::Client;
use rustix::process::{Pid, Signal};

use crate::options::{default_root, variable};
use crate::requirements;
use crate::scope::get_own_cgroup;
use crate::serve::store_in;

/// Long enough for a new engine. If the whole node is killed, no other will come to its root.
const ORPHAN_TIMEOUT_S: f64 = 2.0;

#[derive(Debug, clap::Args)]
pub struct Args {
    root: PathBuf,
    /// For a trial of microVMs, which has a store of its own.
    #[arg(long)]
    kernel: Option<PathBuf>,
    #[arg(long)]
    allow_emulation: bool,
}

/// Dropping it stops the node.
#[derive(Debug)]
pub struct Node {
    process: Child,
}

impl Node {
    pub async fn start() -> Result<(Self, Client)> {
        ensure!(
            rustix::process::geteuid().is_root(),
            "no node is running, and starting one needs root: use sudo, or set DSEC_ENDPOINT"
        );
        Self::start_with(&[]).await
    }

    pub async fn start_for_trial(kernel: &Path, allow_emulation: bool) -> Result<(Self, Client)> {
        ensure!(rustix::process::geteuid().is_root(), "a trial of microVMs needs root: use sudo");
        let kernel = kernel.canonicalize().with_context(|| format!("cannot find the kernel {kernel:?}"))?;
        let options = ["--kernel".as_ref(), kernel.as_os_str(), "--allow-emulation".as_ref()];
        Self::start_with(&options[..2 + usize::from(allow_emulation)]).await
    }

    async fn start_with(options: &[&OsStr]) -> Result<(Self, Client)> {
        let parent = default_root();
        let root = std::fs::create_dir_all(&parent)
            .and_then(|()| tempfile::Builder::new().prefix("run-").tempdir_in(&parent));
        let root = root.with_context(|| format!("cannot write in {parent:?}"))?.keep();
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["internal", "embedded"]).arg(&root).args(options).stdin(Stdio::null()).process_group(0);
        let mut node = Self {
            process: command.env("DSEC_LOG", variable("DSEC_LOG").as_deref().unwrap_or("warn")).spawn()?,
        };

        while !socket_in(&root).exists() {
            if node.process.try_wait()?.is_some() {
                bail!("the embedded node did not start");
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        let client = Client::connect(&Endpoint::Unix(socket_in(&root)).to_string(), None).await?;
        Ok((node, client))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Ok(None) = self.process.try_wait() {
            let _ = rustix::process::kill_process(Pid::from_child(&self.process), Signal::TERM);
            let _ = self.process.wait();
        }
    }
}

/// The node's side. It cleans up after itself even if `dsec run` is killed.
pub fn serve(alone: SingleThreaded, Args { root, kernel, allow_emulation }: &Args) -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?;
    let mut config = Config { orphan_timeout: ORPHAN_TIMEOUT_S, ..Config::default() };
    (config.microvm.kernel, config.microvm.allow_emulation) = (kernel.clone(), *allow_emulation);
    let options = Options {
        root: root.clone(),
        listen: vec![Endpoint::Unix(socket_in(root))],
        http: None,
        store: if kernel.is_some() { store_in(root) } else { store_in(&default_root()) },
        shards: Some(1),
        config,
    };
    let outcome = get_own_cgroup()
        .and_then(|()| requirements::ensure_met(alone, root))
        .and_then(|()| Ok(supervisor::serve(alone, options, |_, _| ()).map(drop)?));
    outcome.and(std::fs::remove_dir_all(root).with_context(|| format!("cannot remove {root:?}")))
}

fn socket_in(root: &Path) -> PathBuf {
    root.join("sock")
}
