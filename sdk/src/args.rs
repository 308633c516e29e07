//! Requests, as builders so that they can gain options. What is not set takes the node's default.

use std::time::Duration;

use dsec_proto::message::{Exec, ImportImage, OpenSession, Pair, TerminalSize};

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
pub(crate) use context_setters;

/// What a sandbox and a group both have.
macro_rules! create_setters {
    () => {
        /// How long the create may take, its wait for room on the node included. A group has 600 s by default to get
        /// healthy, once its images are there.
        pub fn timeout(mut self, timeout: Duration) -> Self {
            self.request.timeout_s = Some(timeout.as_secs_f64());
            self
        }

        /// It is stopped once no call has been under way in it for this long.
        pub fn ttl_running_stop(mut self, idle: Duration) -> Self {
            self.request.ttl_running_stop_s = Some(idle.as_secs_f64());
            self
        }

        /// It is stopped once it has been paused for this long.
        pub fn ttl_paused_stop(mut self, paused: Duration) -> Self {
            self.request.ttl_paused_stop_s = Some(paused.as_secs_f64());
            self
        }

        /// A later create with this key gives the same one, even if that has ended.
        pub fn key(mut self, key: impl Into<String>) -> Self {
            self.request.key = Some(key.into());
            self
        }

        /// A group's services get its labels too.
        pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
            self.request.labels.push(Pair::new(name, value));
            self
        }

        /// Allows or denies a service, a domain or a range of addresses outside. All else is denied.
        /// A rule that is not in force is named in [`SandboxInfo::warnings`](crate::SandboxInfo::warnings).
        pub fn network_rule(mut self, target: impl Into<String>, allow: bool) -> Self {
            self.request.network_rules.push(NetworkRule { target: target.into(), allow });
            self
        }
    };
}
pub(crate) use create_setters;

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
