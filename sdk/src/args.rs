//! Requests, as builders so that they can gain options. What is not set takes the node's default.

use std::time::Duration;

use dsec_proto::message::{self, Create, Exec, ImportImage, NetworkRule, OpenSession, Pair, TerminalSize};

use crate::Protection;

/// The three defaults of a command, which an image, a sandbox and the command itself can each set.
macro_rules! context_setters {
    ($directory:ident) => {
        pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
            self.request.env.push(Pair::new(name, value));
            self
        }

        pub fn $directory(mut self, path: impl Into<String>) -> Self {
            self.request.$directory = Some(path.into());
            self
        }

        /// `user` or `user:group`, each a name or a number.
        pub fn user(mut self, user: impl Into<String>) -> Self {
            self.request.user = Some(user.into());
            self
        }
    };
}

#[derive(Clone, Debug)]
#[must_use]
pub struct ContainerArgs {
    pub(crate) request: Create,
}

impl ContainerArgs {
    pub fn new(image: impl Into<String>) -> Self {
        Self { request: Create { image: image.into(), ..Create::default() } }
    }

    context_setters!(workdir);

    /// An image whose layers go over those of the base.
    pub fn workspace(mut self, image: impl Into<String>) -> Self {
        self.request.workspace = Some(image.into());
        self
    }

    /// An image whose layers go over those of the workspace and of earlier toolkits.
    pub fn toolkit(mut self, image: impl Into<String>) -> Self {
        self.request.toolkits.get_or_insert_default().push(image.into());
        self
    }

    /// How long the create may take, its wait for room on the node included.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.request.timeout_s = Some(timeout.as_secs_f64());
        self
    }

    pub fn memory_limit_mb(mut self, limit: u32) -> Self {
        self.request.memory_limit_mb = Some(limit.into());
        self
    }

    pub fn cpu_cores_limit(mut self, limit: f64) -> Self {
        self.request.cpu_cores_limit = Some(limit);
        self
    }

    pub fn pids_limit(mut self, limit: u32) -> Self {
        self.request.pids_limit = Some(limit.into());
        self
    }

    pub fn disk_limit_mb(mut self, limit: u32) -> Self {
        self.request.disk_limit_mb = Some(limit.into());
        self
    }

    /// The sandbox is stopped once no call has been under way in it for this long.
    pub fn ttl_running_stop(mut self, idle: Duration) -> Self {
        self.request.ttl_running_stop_s = Some(idle.as_secs_f64());
        self
    }

    /// The sandbox is stopped once it has been paused for this long.
    pub fn ttl_paused_stop(mut self, paused: Duration) -> Self {
        self.request.ttl_paused_stop_s = Some(paused.as_secs_f64());
        self
    }

    /// Its processes run ahead of those of other sandboxes, which are best effort.
    pub fn latency_sensitive(mut self, is_sensitive: bool) -> Self {
        self.request.latency_sensitive = is_sensitive;
        self
    }

    /// Gives it a socket to the node, in its `DSEC_ENDPOINT`, that reaches only the sandboxes labelled
    /// `dsec.worker=<its id>`. Those that it creates get that label.
    pub fn worker(mut self, is_worker: bool) -> Self {
        self.request.worker = is_worker;
        self
    }

    /// Keeps every command, root's too, from changing `path` or from reading it. Calls on files still reach it.
    pub fn protected_path(mut self, path: impl Into<String>, protection: Protection) -> Self {
        let protection = match protection {
            Protection::ReadOnly => message::Protection::ReadOnly,
            Protection::Unreadable => message::Protection::Unreadable,
        };
        self.request
            .protected_paths
            .get_or_insert_default()
            .push(message::ProtectedPath { path: path.into(), protection });
        self
    }

    /// A later create with this key gives the same sandbox, even if that has ended.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.request.key = Some(key.into());
        self
    }

    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.labels.push(Pair::new(name, value));
        self
    }

    /// Allows or denies a service, a domain or a range of addresses. All else is denied.
    /// A rule that is not in force is named in [`SandboxInfo::warnings`](crate::SandboxInfo::warnings).
    pub fn network_rule(mut self, target: impl Into<String>, allow: bool) -> Self {
        self.request.network_rules.push(NetworkRule { target: target.into(), allow });
        self
    }
}

#[derive(Clone, Debug)]
#[must_use]
pub struct Command {
    pub(crate) request: Exec,
    pub(crate) stdin: Vec<u8>,
}

impl Command {
    /// A program and its arguments, with no shell.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let argv = Some(argv.into_iter().map(Into::into).collect());
        Self { request: Exec { argv, ..Exec::default() }, stdin: Vec::new() }
    }

    /// A script for a fresh `bash`, or `sh` if the image has none.
    pub fn shell(script: impl Into<String>) -> Self {
        Self { request: Exec { script: Some(script.into()), ..Exec::default() }, stdin: Vec::new() }
    }

    context_setters!(cwd);

    /// When it runs out, the command and all that it started are killed.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.request.timeout_s = Some(timeout.as_secs_f64());
        self
    }

    /// [`Sandbox::run`](crate::Sandbox::run) runs one command for each key of a sandbox. A repeat joins it, or
    /// gets its saved result, and another command is a [`KeyConflict`](crate::ErrorKind::KeyConflict).
    /// The command runs on if this process dies.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.request.key = Some(key.into());
        self
    }

    /// The whole input, for [`Sandbox::run`](crate::Sandbox::run).
    pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        (self.request.stdin, self.stdin) = (true, bytes.into());
        self
    }

    /// How much of each output stream [`Sandbox::run`](crate::Sandbox::run) keeps, half from each end.
    pub fn max_output_bytes(mut self, bytes: u32) -> Self {
        self.request.max_output_bytes = Some(bytes.into());
        self
    }

    /// Gives the command a terminal, for [`Sandbox::start`](crate::Sandbox::start). All its output is then
    /// [`Event::Stdout`](crate::Event::Stdout).
    pub fn terminal(mut self, rows: u16, columns: u16) -> Self {
        self.request.terminal = Some(Box::new(TerminalSize { rows, columns }));
        self
    }
}

/// How a persistent shell starts.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SessionArgs {
    pub(crate) request: OpenSession,
}

impl SessionArgs {
    pub fn new() -> Self {
        Self::default()
    }

    context_setters!(cwd);

    /// A later session with this key is the same shell.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.request.key = Some(key.into());
        self
    }
}

#[derive(Clone, Debug)]
#[must_use]
pub struct ImageArgs {
    pub(crate) request: ImportImage,
}

impl ImageArgs {
    pub fn new(name: impl Into<String>) -> Self {
        Self { request: ImportImage { name: name.into(), ..ImportImage::default() } }
    }

    context_setters!(workdir);
}
