//! The messages that open a call.

use std::num::NonZeroU16;

use dsec_proto::Body;
use dsec_proto::message::{
    self, Backend, Boot, CloseSession, Connect, Create, Download, Exec, FnCall, Fork, Inspect, List,
    MovePointer, OpenSession, PackDiff, Pause, PauseMatching, PressKeys, ReadConsole, ReadFile,
    ReadTrajectory, Resize, Resume, Screenshot, SetNetworkRules, Signal, Stop, StopMatching, TerminalSize,
    TypeText, Upload, WriteConsole, WriteFile,
};
use pyo3::prelude::*;

use crate::argument::Argument;
use crate::exception;

/// Sent again, as it is, after a lost connection.
#[pyclass(module = "libdsec._native")]
#[derive(Debug)]
pub struct Request(Body);

impl Request {
    fn new(message: impl Into<Body>) -> Self {
        Self(message.into())
    }

    pub fn next_sending(&mut self) -> Body {
        let body = self.0.clone();
        if let Some(create) = self.0.as_create_mut() {
            create.is_repeat = create.attempt.is_some();
        }
        body
    }

    fn as_exec(&mut self) -> &mut Exec {
        self.0.as_exec_mut().expect("the request is a command")
    }
}

/// What every backend takes.
fn any_create(args: &Argument, timeout: &Argument) -> PyResult<Create> {
    Ok(Create {
        timeout_s: timeout.number("timeout")?,
        memory_limit_mb: args.field("memory_limit_mb", Argument::integer)?,
        cpu_cores_limit: args.field("cpu_cores_limit", Argument::number)?,
        pids_limit: args.field("pids_limit", Argument::integer)?,
        disk_limit_mb: args.field("disk_limit_mb", Argument::integer)?,
        ttl_running_stop_s: args.field("ttl_running_stop", Argument::number)?,
        user: args.field("init_user", Argument::optional_text)?,
        workdir: args.field("workdir", Argument::optional_text)?,
        env: args.field("env", Argument::pairs)?,
        labels: args.field("labels", Argument::pairs)?,
        network_rules: args.field("network_rules", Argument::rules)?,
        ttl_paused_stop_s: args.field("ttl_paused_stop", Argument::number)?,
        latency_sensitive: args.field("latency_sensitive", Argument::flag)?,
        ..Create::default()
    })
}

#[pymethods]
impl Request {
    #[staticmethod]
    fn create(args: Argument, timeout: Argument) -> PyResult<Self> {
        Ok(Self::new(Create {
            image: args.field("container_image", Argument::text)?,
            workspace: args.field("workspace", Argument::optional_text)?,
            toolkits: args.field("toolkits", Argument::optional_texts)?,
            protected_paths: args.field("protected_paths", Argument::protected_paths)?,
            worker: args.field("worker", Argument::flag)?,
            ..any_create(&args, &timeout)?
        }))
    }

    #[staticmethod]
    fn create_microvm(args: Argument, timeout: Argument) -> PyResult<Self> {
        let mut request = Self::create(args, timeout)?;
        request.0.as_create_mut().expect("the request is a create").backend = Backend::MicroVm;
        Ok(request)
    }

    #[staticmethod]
    fn create_fullvm(args: Argument, timeout: Argument) -> PyResult<Self> {
        let boot = Boot {
            without_agent: !args.field("agent", Argument::flag)?,
            uefi: args.field("uefi", Argument::flag)?,
            ready_port: args.field("ready_port", Argument::integer)?,
            ready_text: args.field("ready_text", Argument::optional_text)?,
        };
        let (image, boot) = (args.field("vm_image", Argument::text)?, Some(boot.into()));
        Ok(Self::new(Create { image, backend: Backend::FullVm, boot, ..any_create(&args, &timeout)? }))
    }

    #[staticmethod]
    fn screenshot(sandbox: String) -> Self {
        Self::new(Screenshot { sandbox })
    }

    #[staticmethod]
    fn type_text(sandbox: String, text: Argument) -> PyResult<Self> {
        Ok(Self::new(TypeText { sandbox, text: text.text("text")? }))
    }

    #[staticmethod]
    fn press_keys(sandbox: String, keys: Argument) -> PyResult<Self> {
        Ok(Self::new(PressKeys { sandbox, keys: keys.texts("keys")? }))
    }

    #[staticmethod]
    fn move_pointer(sandbox: String, x: Argument, y: Argument, holding: Argument) -> PyResult<Self> {
        Ok(Self::new(MovePointer {
            sandbox,
            x: x.integer("x")?,
            y: y.integer("y")?,
            buttons: holding.texts("holding")?,
        }))
    }

    #[staticmethod]
    fn read_console(
        sandbox: String,
        offset: Argument,
        until: Option<Vec<u8>>,
        timeout: Argument,
    ) -> PyResult<Self> {
        Ok(Self::new(ReadConsole {
            sandbox,
            offset: offset.integer("offset")?,
            until,
            timeout_s: timeout.number("timeout")?,
        }))
    }

    #[staticmethod]
    fn write_console(sandbox: String, data: &[u8]) -> Self {
        Self::new(WriteConsole { sandbox, data: data.into() })
    }

    #[staticmethod]
    fn fork(sandbox: String, count: u32, timeout: Argument) -> PyResult<Self> {
        Ok(Self::new(Fork { sandbox, count, timeout_s: timeout.number("timeout")?, attempt: None }))
    }

    /// Lets the node know a repeat of a create, a fork, a command or a session: by the user's key, or else by `made_up`.
    fn identify(&mut self, key: Argument, made_up: String) -> PyResult<()> {
        match (&mut self.0, key.optional_text("key")?) {
            (Body::Create(create), None) => create.attempt = Some(made_up),
            (Body::Create(create), key) => create.key = key,
            (Body::Fork(fork), _) => fork.attempt = Some(made_up),
            (Body::Exec(exec), None) => (exec.key, exec.key_is_transient) = (Some(made_up), true),
            (Body::Exec(exec), key) => exec.key = key,
            (Body::OpenSession(session), key) => session.key = key.or(Some(made_up)),
            _ => unreachable!("no other request takes a key"),
        }
        Ok(())
    }

    /// Whether it has a key of the user's, by which another client may ask for its outcome.
    #[getter]
    fn outlives_client(&self) -> bool {
        match &self.0 {
            Body::Create(create) => create.key.is_some(),
            Body::Exec(exec) => exec.key.is_some() && !exec.key_is_transient,
            _ => false,
        }
    }

    fn digest_stdin(&mut self, data: &[u8]) {
        self.as_exec().stdin_digest = Some(blake3::hash(data).as_bytes().to_vec());
    }

    #[staticmethod]
    fn inspect(id: Argument) -> PyResult<Self> {
        Ok(Self::new(Inspect { sandbox: id.text("id")? }))
    }

    #[staticmethod]
    fn stop(sandbox: String) -> Self {
        Self::new(Stop { sandbox })
    }

    #[staticmethod]
    fn list(labels: Argument) -> PyResult<Self> {
        Ok(Self::new(List { labels: labels.pairs("labels")? }))
    }

    #[staticmethod]
    fn stop_matching(labels: Argument) -> PyResult<Self> {
        Ok(Self::new(StopMatching { labels: labels.pairs("labels")? }))
    }

    #[staticmethod]
    fn pause(sandbox: String) -> Self {
        Self::new(Pause { sandbox })
    }

    #[staticmethod]
    fn pause_matching(labels: Argument) -> PyResult<Self> {
        Ok(Self::new(PauseMatching { labels: labels.pairs("labels")? }))
    }

    #[staticmethod]
    fn resume(sandbox: String) -> Self {
        Self::new(Resume { sandbox })
    }

    #[staticmethod]
    fn set_network_rules(sandbox: String, rules: Argument) -> PyResult<Self> {
        Ok(Self::new(SetNetworkRules { sandbox, rules: rules.rules("rules")?, address: None }))
    }

    #[staticmethod]
    fn read_trajectory(id: Argument) -> PyResult<Self> {
        Ok(Self::new(ReadTrajectory { sandbox: id.text("id")? }))
    }

    #[staticmethod]
    #[expect(clippy::too_many_arguments, reason = "one for each field of the message")]
    fn exec(
        sandbox: String,
        command: Argument,
        timeout: Argument,
        cwd: Argument,
        env: Argument,
        user: Argument,
        max_output_bytes: Argument,
        shell: bool,
        stdin: bool,
    ) -> PyResult<Self> {
        let exec = Exec {
            sandbox,
            argv: (!shell).then(|| command.texts("argv")).transpose()?,
            script: shell.then(|| command.text("script")).transpose()?,
            env: env.pairs("env")?,
            cwd: cwd.optional_text("cwd")?,
            user: user.optional_text("user")?,
            timeout_s: timeout.number("timeout")?,
            stdin,
            max_output_bytes: Some(max_output_bytes.integer("max_output_bytes")?),
            ..Exec::default()
        };
        // Checked here too, because the client sizes its own buffers by it.
        exec.output_cap_bytes().map_err(exception)?;
        Ok(Self::new(exec))
    }

    fn streamed(&mut self) {
        self.as_exec().streamed = true;
    }

    fn on_terminal(&mut self, size: Argument) -> PyResult<()> {
        self.as_exec().terminal = Some(Box::new(size.terminal("pty")?));
        Ok(())
    }

    fn in_session(&mut self, number: u64) {
        self.as_exec().session = Some(number);
    }

    #[staticmethod]
    fn resize(sandbox: String, job: u64, rows: Argument, columns: Argument) -> PyResult<Self> {
        let size = TerminalSize { rows: rows.integer("rows")?, columns: columns.integer("columns")? };
        Ok(Self::new(Resize { sandbox, job, size: Box::new(size) }))
    }

    #[staticmethod]
    fn open_session(sandbox: String, cwd: Argument, env: Argument, user: Argument) -> PyResult<Self> {
        let (cwd, user) = (cwd.optional_text("cwd")?, user.optional_text("user")?);
        Ok(Self::new(OpenSession { sandbox, env: env.pairs("env")?, cwd, user, key: None }))
    }

    #[staticmethod]
    fn close_session(sandbox: String, session: u64) -> Self {
        Self::new(CloseSession { sandbox, session })
    }

    #[staticmethod]
    fn connect(sandbox: String, port: Argument) -> PyResult<Self> {
        Ok(Self::new(Connect { sandbox, port: port.integer::<NonZeroU16>("port")?.get() }))
    }

    #[staticmethod]
    fn fncall(args: Argument, timeout: Argument) -> PyResult<Self> {
        let max_output_bytes = Some(args.field("max_output_bytes", Argument::integer)?);
        message::output_cap_bytes(max_output_bytes).map_err(exception)?;
        Ok(Self::new(FnCall {
            image: args.field("container_image", Argument::text)?,
            language: args.field("language", Argument::text)?,
            code: args.field("code", Argument::text)?,
            fetch_files: args.field("fetch_files", Argument::optional_texts)?.unwrap_or_default(),
            queue_timeout_s: args.field("queue_timeout", Argument::number)?,
            compile_timeout_s: args.field("compile_timeout", Argument::number)?,
            run_timeout_s: timeout.number("timeout")?,
            compile_memory_limit_mb: args.field("compile_memory_limit_mb", Argument::integer)?,
            memory_limit_mb: args.field("memory_limit_mb", Argument::integer)?,
            cpu_cores_limit: args.field("cpu_cores_limit", Argument::number)?,
            pids_limit: args.field("pids_limit", Argument::integer)?,
            max_output_bytes,
        }))
    }

    #[staticmethod]
    fn pack_diff(sandbox: String, name: Argument, paths: Argument) -> PyResult<Self> {
        let (name, paths) = (name.text("name")?, paths.optional_texts("paths")?);
        Ok(Self::new(PackDiff { sandbox, name, paths, config: None }))
    }

    #[staticmethod]
    fn signal(sandbox: String, job: u64, number: Argument) -> PyResult<Self> {
        Ok(Self::new(Signal { sandbox, job, number: number.integer("number")? }))
    }

    #[staticmethod]
    fn read_file(sandbox: String, path: Argument, user: Argument) -> PyResult<Self> {
        Ok(Self::new(ReadFile { sandbox, path: path.text("path")?, user: user.optional_text("user")? }))
    }

    #[staticmethod]
    fn write_file(sandbox: String, path: Argument, user: Argument, mode: Argument) -> PyResult<Self> {
        let (path, user) = (path.text("path")?, user.optional_text("user")?);
        Ok(Self::new(WriteFile { sandbox, path, user, mode: mode.integer("mode")? }))
    }

    #[staticmethod]
    fn download(sandbox: String, path: Argument, user: Argument) -> PyResult<Self> {
        Ok(Self::new(Download { sandbox, path: path.text("path")?, user: user.optional_text("user")? }))
    }

    #[staticmethod]
    fn upload(sandbox: String, path: Argument, user: Argument) -> PyResult<Self> {
        let (path, user) = (path.text("path")?, user.optional_text("user")?);
        Ok(Self::new(Upload { sandbox, path, user, into_folder: false, keep_owners: false }))
    }
}
