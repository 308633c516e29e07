//! Requests, as builders so that they can gain options. What is not set takes the node's default.

use std::time::Duration;

use dsec_proto::message::{Action, Exec, ImportImage, OpenSession, Pair, TerminalSize};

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

    /// Sends its errors to its standard output too, in the order written.
    pub fn merge_output(mut self, merged: bool) -> Self {
        self.request.merge_output = merged;
        self
    }

    /// Gives the command a terminal, for [`Sandbox::start`](crate::Sandbox::start). All its output is then
    /// [`Event::Stdout`](crate::Event::Stdout).
    pub fn terminal(mut self, rows: u16, columns: u16) -> Self {
        self.request.terminal = Some(Box::new(TerminalSize { rows, columns }));
        self
    }
}

/// What to do to a session's interactive command, for [`Session::reply`](crate::Session::reply).
#[derive(Clone, Debug)]
#[must_use]
pub struct Reply(pub(crate) Command);

impl Reply {
    /// Types `text`, with a newline after it. Of several lines, each is typed when the command waits for it.
    pub fn line(text: impl Into<String>) -> Self {
        Self::text(text.into() + "\n")
    }

    /// Types just `text`.
    pub fn text(text: impl Into<String>) -> Self {
        Self::of(Action::Send, Some(text.into()))
    }

    /// As Ctrl-D.
    pub fn eof() -> Self {
        Self::of(Action::SendEof, None)
    }

    /// As Ctrl-C.
    pub fn interrupt() -> Self {
        Self::of(Action::Interrupt, None)
    }

    /// Does nothing, for a command that is still [running](crate::Status::Running).
    pub fn wait() -> Self {
        Self::of(Action::Wait, None)
    }

    /// Kills it and all that it started, and keeps the shell. That there is none is no error.
    pub fn kill() -> Self {
        Self::of(Action::Kill, None)
    }

    /// When it runs out, the call returns and the command runs on.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(self.0.timeout(timeout))
    }

    /// As [`Command::key`].
    pub fn key(self, key: impl Into<String>) -> Self {
        Self(self.0.key(key))
    }

    /// As [`Command::max_output_bytes`].
    pub fn max_output_bytes(self, bytes: u32) -> Self {
        Self(self.0.max_output_bytes(bytes))
    }

    fn of(action: Action, script: Option<String>) -> Self {
        Self(Command { request: Exec { action, script, ..Exec::default() }, stdin: Vec::new() })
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
