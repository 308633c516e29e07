//! The messages that open a call.

use std::num::NonZeroU16;

use dsec_proto::Body;
use dsec_proto::message::{
    self, Action, AwaitMain, CloseSession, Condition, Connect, Create, Destination, Download, Exec, FnCall,
    Fork, Inspect, List, ListCheckpoints, MovePointer, NetworkRule, OpenSession, PackDiff, Pair, Pause,
    PauseMatching, PressKeys, ReadConsole, ReadFile, ReadLogs, ReadMarks, ReadTrajectory, RemoveCheckpoint,
    Resize, Resume, Rollback, Screenshot, SetNetworkRules, Signal, Stop, StopMain, StopMatching,
    TakeCheckpoint, TerminalSize, TypeText, Upload, WriteConsole, WriteFile,
};
use pyo3::prelude::*;

use crate::argument::{Argument, FromPython, attribute};
use crate::search::{self, Found};
use crate::{exception, options};

type Seconds<'py> = Argument<'py, Option<f64>>;

/// Sent again, as it is, after a lost connection.
#[pyclass(module = "libdsec._native")]
#[derive(Debug)]
pub struct Request(Body);

impl Request {
    pub fn new(message: impl Into<Body>) -> Self {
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

#[pymethods]
impl Request {
    #[staticmethod]
    fn create(args: &Bound<PyAny>, timeout: Seconds) -> PyResult<Self> {
        Ok(Self::new(Create { timeout_s: timeout.read("timeout")?, ..options::create(args)? }))
    }

    #[staticmethod]
    fn screenshot(sandbox: String) -> Self {
        Self::new(Screenshot { sandbox })
    }

    #[staticmethod]
    fn type_text(sandbox: String, text: Argument<String>) -> PyResult<Self> {
        Ok(Self::new(TypeText { sandbox, text: text.read("text")? }))
    }

    #[staticmethod]
    fn press_keys(sandbox: String, keys: Argument<Vec<String>>) -> PyResult<Self> {
        Ok(Self::new(PressKeys { sandbox, keys: keys.read("keys")? }))
    }

    #[staticmethod]
    fn move_pointer(
        sandbox: String,
        x: Argument<u32>,
        y: Argument<u32>,
        holding: Argument<Vec<String>>,
    ) -> PyResult<Self> {
        Ok(Self::new(MovePointer {
            sandbox,
            x: x.read("x")?,
            y: y.read("y")?,
            buttons: holding.read("holding")?,
        }))
    }

    #[staticmethod]
    fn read_console(
        sandbox: String,
        offset: Argument<u64>,
        until: Option<Vec<u8>>,
        timeout: Seconds,
    ) -> PyResult<Self> {
        Ok(Self::new(ReadConsole {
            sandbox,
            offset: offset.read("offset")?,
            until,
            timeout_s: timeout.read("timeout")?,
        }))
    }

    #[staticmethod]
    fn write_console(sandbox: String, data: &[u8]) -> Self {
        Self::new(WriteConsole { sandbox, data: data.into() })
    }

    #[staticmethod]
    fn fork(sandbox: String, count: u32, processes: Argument<bool>, timeout: Seconds) -> PyResult<Self> {
        let (processes, timeout_s) = (processes.read("processes")?, timeout.read("timeout")?);
        Ok(Self::new(Fork { sandbox, count, timeout_s, attempt: None, processes }))
    }

    #[staticmethod]
    fn take_checkpoint(sandbox: String, durable: Argument<bool>, ttl: Seconds) -> PyResult<Self> {
        let (is_durable, ttl_s) = (durable.read("durable")?, ttl.read("ttl")?);
        Ok(Self::new(TakeCheckpoint { sandbox, is_durable, ttl_s, ..TakeCheckpoint::default() }))
    }

    #[staticmethod]
    fn rollback(sandbox: String, checkpoint: String) -> Self {
        Self::new(Rollback { sandbox, checkpoint, attempt: 0 })
    }

    #[staticmethod]
    fn restore(checkpoint: String, timeout: Seconds) -> PyResult<Self> {
        Ok(Self::new(Create {
            checkpoint: Some(checkpoint),
            timeout_s: timeout.read("timeout")?,
            ..Create::default()
        }))
    }

    #[staticmethod]
    fn remove_checkpoint(checkpoint: String) -> Self {
        Self::new(RemoveCheckpoint { checkpoint })
    }

    #[staticmethod]
    fn list_checkpoints(sandbox: Option<String>) -> Self {
        Self::new(ListCheckpoints { sandbox })
    }

    #[staticmethod]
    fn read_marks(id: Argument<String>) -> PyResult<Self> {
        Ok(Self::new(ReadMarks { sandbox: id.read("id")? }))
    }

    /// Lets the node know a repeat: by the user's key, or else by `random`.
    fn identify(&mut self, key: Argument<Option<String>>, random: u128) -> PyResult<()> {
        let (made_up, number) = (format!("{random:032x}"), u64::try_from(random >> 64).expect("it fits"));
        match (&mut self.0, key.read("key")?) {
            (Body::Create(create), None) => create.attempt = Some(made_up),
            (Body::Create(create), key) => create.key = key,
            (Body::Fork(fork), _) => fork.attempt = Some(made_up),
            (Body::TakeCheckpoint(take), _) => take.attempt = number,
            (Body::Rollback(rollback), _) => rollback.attempt = number,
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

    #[getter]
    fn is_restore(&self) -> bool {
        self.0.as_create().is_some_and(|create| create.checkpoint.is_some())
    }

    /// Turns a write or an upload into the command that does the same, and so can have a key.
    fn as_command(&self) -> Self {
        let (sandbox, user, to) = match self.0.clone() {
            Body::WriteFile(write) => (
                write.sandbox,
                write.user,
                Destination { path: write.path, mode: write.mode, is_archive: false },
            ),
            Body::Upload(upload) => {
                (upload.sandbox, upload.user, Destination { path: upload.path, mode: None, is_archive: true })
            }
            _ => unreachable!("no other request writes"),
        };
        Self::new(Exec { sandbox, user, destination: Some(to.into()), stdin: true, ..Exec::default() })
    }

    fn digest_stdin(&mut self, data: &[u8]) {
        self.as_exec().stdin_digest = Some(blake3::hash(data).as_bytes().to_vec());
    }

    #[staticmethod]
    fn inspect(id: Argument<String>) -> PyResult<Self> {
        Ok(Self::new(Inspect { sandbox: id.read("id")? }))
    }

    #[staticmethod]
    fn stop(sandbox: String) -> Self {
        Self::new(Stop { sandbox })
    }

    #[staticmethod]
    fn read_logs(sandbox: String) -> Self {
        Self::new(ReadLogs { sandbox })
    }

    #[staticmethod]
    fn await_main(sandbox: String, until_healthy: bool, timeout: Seconds) -> PyResult<Self> {
        let condition = if until_healthy { Condition::Healthy } else { Condition::Completed };
        Ok(Self::new(AwaitMain { sandbox, condition, timeout_s: timeout.read("timeout")? }))
    }

    #[staticmethod]
    fn stop_processes(sandbox: String) -> Self {
        Self::new(StopMain { sandbox, kills_all: true })
    }

    #[staticmethod]
    fn list(labels: Argument<Vec<Pair>>) -> PyResult<Self> {
        Ok(Self::new(List { labels: labels.read("labels")? }))
    }

    /// For the page that follows `after`.
    #[staticmethod]
    fn search(filters: &Bound<PyAny>, limit: u32, after: Option<&Bound<Found>>) -> PyResult<Self> {
        let mut request = message::Search { limit, ..search::request(filters)? };
        after.into_iter().for_each(|last| request.continue_after(&last.get().0.info));
        Ok(Self::new(request))
    }

    #[staticmethod]
    fn summarize(id: Argument<String>) -> PyResult<Self> {
        Ok(Self::new(message::Summarize { sandbox: id.read("id")? }))
    }

    #[staticmethod]
    fn list_changes(id: Argument<String>) -> PyResult<Self> {
        Ok(Self::new(message::ListChanges { sandbox: id.read("id")? }))
    }

    #[staticmethod]
    fn stop_matching(labels: Argument<Vec<Pair>>) -> PyResult<Self> {
        Ok(Self::new(StopMatching { labels: labels.read("labels")? }))
    }

    #[staticmethod]
    fn pause(sandbox: String) -> Self {
        Self::new(Pause { sandbox })
    }

    #[staticmethod]
    fn pause_matching(labels: Argument<Vec<Pair>>) -> PyResult<Self> {
        Ok(Self::new(PauseMatching { labels: labels.read("labels")? }))
    }

    #[staticmethod]
    fn resume(sandbox: String) -> Self {
        Self::new(Resume { sandbox })
    }

    #[staticmethod]
    fn set_network_rules(sandbox: String, rules: Argument<Vec<NetworkRule>>) -> PyResult<Self> {
        Ok(Self::new(SetNetworkRules { sandbox, rules: rules.read("rules")?, address: None }))
    }

    #[staticmethod]
    fn read_trajectory(id: Argument<String>) -> PyResult<Self> {
        Ok(Self::new(ReadTrajectory { sandbox: id.read("id")?, ..ReadTrajectory::default() }))
    }

    #[staticmethod]
    #[expect(clippy::too_many_arguments, reason = "one for each field of the message")]
    fn exec(
        sandbox: String,
        command: &Bound<PyAny>,
        timeout: Seconds,
        cwd: Argument<Option<String>>,
        env: Argument<Vec<Pair>>,
        user: Argument<Option<String>>,
        max_output_bytes: Argument<i64>,
        shell: bool,
        stdin: bool,
    ) -> PyResult<Self> {
        let exec = Exec {
            sandbox,
            argv: (!shell).then(|| Vec::read(command, "argv")).transpose()?,
            script: shell.then(|| String::read(command, "script")).transpose()?,
            env: env.read("env")?,
            cwd: cwd.read("cwd")?,
            user: user.read("user")?,
            timeout_s: timeout.read("timeout")?,
            stdin,
            max_output_bytes: Some(max_output_bytes.read("max_output_bytes")?),
            ..Exec::default()
        };
        // Checked here too, because the client sizes its own buffers by it.
        exec.output_cap_bytes().map_err(exception)?;
        Ok(Self::new(exec))
    }

    fn streamed(&mut self) {
        self.as_exec().streamed = true;
    }

    fn on_terminal(&mut self, size: Argument<TerminalSize>) -> PyResult<()> {
        self.as_exec().terminal = Some(Box::new(size.read("pty")?));
        Ok(())
    }

    fn merge_output(&mut self, merged: Argument<bool>) -> PyResult<()> {
        self.as_exec().merge_output = merged.read("merge_output")?;
        Ok(())
    }

    /// Turns a session's command into a call on an interactive one. Only `interact` and `send` keep the script.
    fn act(&mut self, action: &str) {
        let exec = self.as_exec();
        exec.action = *Action::ENUM_VALUES.iter().find(|it| it.label() == action).expect("it is an action");
        exec.script.take_if(|_| !matches!(exec.action, Action::Interact | Action::Send));
    }

    fn in_session(&mut self, number: u64) {
        self.as_exec().session = Some(number);
    }

    #[staticmethod]
    fn resize(sandbox: String, job: u64, rows: Argument<u16>, columns: Argument<u16>) -> PyResult<Self> {
        let size = TerminalSize { rows: rows.read("rows")?, columns: columns.read("columns")? };
        Ok(Self::new(Resize { sandbox, job, size: Box::new(size) }))
    }

    #[staticmethod]
    fn open_session(
        sandbox: String,
        cwd: Argument<Option<String>>,
        env: Argument<Vec<Pair>>,
        user: Argument<Option<String>>,
    ) -> PyResult<Self> {
        let (cwd, user) = (cwd.read("cwd")?, user.read("user")?);
        Ok(Self::new(OpenSession { sandbox, env: env.read("env")?, cwd, user, key: None }))
    }

    #[staticmethod]
    fn close_session(sandbox: String, session: u64) -> Self {
        Self::new(CloseSession { sandbox, session })
    }

    #[staticmethod]
    fn connect(sandbox: String, port: Argument<NonZeroU16>, timeout: Seconds) -> PyResult<Self> {
        let connect =
            Connect { sandbox, port: port.read("port")?.get(), timeout_s: timeout.read("timeout")? };
        connect.timeout().map_err(exception)?;
        Ok(Self::new(connect))
    }

    #[staticmethod]
    fn fncall(args: &Bound<PyAny>, timeout: Seconds) -> PyResult<Self> {
        let max_output_bytes = Some(attribute(args, "max_output_bytes")?);
        message::output_cap_bytes(max_output_bytes).map_err(exception)?;
        Ok(Self::new(FnCall {
            image: attribute(args, "container_image")?,
            language: attribute(args, "language")?,
            code: attribute(args, "code")?,
            fetch_files: attribute::<Option<_>>(args, "fetch_files")?.unwrap_or_default(),
            queue_timeout_s: attribute(args, "queue_timeout")?,
            compile_timeout_s: attribute(args, "compile_timeout")?,
            run_timeout_s: timeout.read("timeout")?,
            compile_memory_limit_mb: attribute(args, "compile_memory_limit_mb")?,
            memory_limit_mb: attribute(args, "memory_limit_mb")?,
            cpu_cores_limit: attribute(args, "cpu_cores_limit")?,
            pids_limit: attribute(args, "pids_limit")?,
            max_output_bytes,
            gpus: attribute(args, "gpus")?,
            gpu_exclusive: attribute(args, "gpu_exclusive")?,
        }))
    }

    #[staticmethod]
    fn pack_diff(
        sandbox: String,
        name: Argument<String>,
        paths: Argument<Option<Vec<String>>>,
        ttl: Seconds,
        labels: Argument<Vec<Pair>>,
    ) -> PyResult<Self> {
        let (name, paths, ttl_s) = (name.read("name")?, paths.read("paths")?, ttl.read("ttl")?);
        Ok(Self::new(PackDiff {
            sandbox,
            name,
            paths,
            ttl_s,
            labels: Some(labels.read("labels")?),
            config: None,
        }))
    }

    #[staticmethod]
    fn list_images() -> Self {
        Self::new(message::ListImages {})
    }

    #[staticmethod]
    fn remove_image(name: Argument<String>) -> PyResult<Self> {
        Ok(Self::new(message::RemoveImage { name: name.read("name")? }))
    }

    #[staticmethod]
    fn tag_image(name: Argument<String>, new: Argument<String>) -> PyResult<Self> {
        Ok(Self::new(message::TagImage { source: name.read("name")?, name: new.read("new")?, config: None }))
    }

    #[staticmethod]
    fn prune_images(
        unused_for: Seconds,
        prefix: Argument<Option<String>>,
        labels: Argument<Vec<Pair>>,
        dry_run: Argument<bool>,
    ) -> PyResult<Self> {
        Ok(Self::new(message::PruneImages {
            unused_s: unused_for.read("unused_for")?,
            prefix: prefix.read("prefix")?,
            labels: Some(labels.read("labels")?),
            is_dry_run: dry_run.read("dry_run")?,
        }))
    }

    #[staticmethod]
    fn signal(sandbox: String, job: u64, number: Argument<i32>) -> PyResult<Self> {
        Ok(Self::new(Signal { sandbox, job, number: number.read("number")?, alone: false }))
    }

    #[staticmethod]
    fn read_file(sandbox: String, path: Argument<String>, user: Argument<Option<String>>) -> PyResult<Self> {
        Ok(Self::new(ReadFile { sandbox, path: path.read("path")?, user: user.read("user")? }))
    }

    #[staticmethod]
    fn write_file(
        sandbox: String,
        path: Argument<String>,
        user: Argument<Option<String>>,
        mode: Argument<Option<u32>>,
    ) -> PyResult<Self> {
        let (path, user) = (path.read("path")?, user.read("user")?);
        Ok(Self::new(WriteFile { sandbox, path, user, mode: mode.read("mode")?, ..WriteFile::default() }))
    }

    #[staticmethod]
    fn download(sandbox: String, path: Argument<String>, user: Argument<Option<String>>) -> PyResult<Self> {
        Ok(Self::new(Download {
            sandbox,
            path: path.read("path")?,
            user: user.read("user")?,
            ..Download::default()
        }))
    }

    #[staticmethod]
    fn upload(sandbox: String, path: Argument<String>, user: Argument<Option<String>>) -> PyResult<Self> {
        let (path, user) = (path.read("path")?, user.read("user")?);
        Ok(Self::new(Upload {
            sandbox,
            path,
            user,
            into_folder: false,
            keep_owners: false,
            ..Upload::default()
        }))
    }
}
