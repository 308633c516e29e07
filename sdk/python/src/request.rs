//! The messages that open a call.

use dsec_proto::Body;
use dsec_proto::message::{
    Create, Download, Exec, Inspect, List, PackDiff, ReadFile, RemoveImage, Signal, Stop, StopMatching,
    Upload, WriteFile,
};
use pyo3::prelude::*;

use crate::argument::Argument;
use crate::exception;

/// Good for one call, which takes the body without copying it.
#[pyclass(module = "libdsec._native")]
#[derive(Debug)]
pub struct Request(pub Body);

impl Request {
    fn new(message: impl Into<Body>) -> Self {
        Self(message.into())
    }
}

#[pymethods]
impl Request {
    #[staticmethod]
    fn create(args: Argument, timeout: Argument) -> PyResult<Self> {
        Ok(Self::new(Create {
            image: args.field("container_image", Argument::text)?,
            workspace: args.field("workspace", Argument::optional_text)?,
            toolkits: args.field("toolkits", Argument::optional_texts)?,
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
        }))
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
        streamed: bool,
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
            streamed,
            max_output_bytes: Some(max_output_bytes.integer("max_output_bytes")?),
            ..Exec::default()
        };
        // Checked here too, because the client sizes its own buffers by it.
        exec.output_cap_bytes().map_err(exception)?;
        Ok(Self::new(exec))
    }

    #[staticmethod]
    fn pack_diff(sandbox: String, name: Argument, paths: Argument) -> PyResult<Self> {
        let (name, paths) = (name.text("name")?, paths.optional_texts("paths")?);
        Ok(Self::new(PackDiff { sandbox, name, paths, config: None }))
    }

    #[staticmethod]
    fn remove_image(name: String) -> Self {
        Self::new(RemoveImage { name })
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
