//! The node's messages as Python objects.

use dsec_proto::message::{self, Action, SandboxInfo, Step, Stream};
use dsec_proto::{Body, Fault};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::exception;
use crate::image::{Collected, Image};
use crate::options::{Keywords, ToKeywords, ToPython};
use crate::part::Part;
use crate::search::{Changed, Found};

#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Chunk {
    is_stderr: bool,
    data: Py<PyBytes>,
}

#[pyclass(frozen, module = "libdsec._native")]
#[derive(Debug)]
pub struct Connected;

/// The schema's `ConsoleOutput`, a name that Python has for the public value.
#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Console {
    data: Py<PyBytes>,
    end: u64,
}

#[pyclass(frozen, module = "libdsec._native")]
#[derive(Debug)]
pub struct Done;

#[pyclass(frozen, module = "libdsec._native")]
#[derive(Debug)]
pub struct EndOfInput;

#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Exit {
    status: &'static str,
    exit_code: i32,
    duration_s: f64,
    cpu_s: f64,
    stalled_s: f64,
    max_rss_bytes: u64,
    truncated: bool,
    shell_replaced: bool,
    pids_limit_reached: bool,
    shared_gpu: bool,
}

impl Exit {
    fn new(exit: &message::Exit) -> PyResult<Self> {
        Ok(Self {
            status: exit.status.label().map_err(exception)?,
            exit_code: exit.exit_code,
            duration_s: exit.duration_s,
            cpu_s: exit.cpu_s,
            stalled_s: exit.stalled_s,
            max_rss_bytes: exit.max_rss_bytes,
            truncated: exit.stdout_dropped_bytes > 0 || exit.stderr_dropped_bytes > 0,
            shell_replaced: exit.shell_replaced,
            pids_limit_reached: exit.pids_limit_reached,
            shared_gpu: exit.shared_gpu,
        })
    }
}

/// The schema's `SandboxInfo`, a name that Python has for the public value.
#[pyclass(frozen, module = "libdsec._native")]
#[derive(Debug)]
pub struct Info(Box<SandboxInfo>);

#[pymethods]
impl Info {
    #[getter]
    fn id(&self) -> &str {
        &self.0.id
    }

    #[getter]
    fn is_fullvm(&self) -> bool {
        self.0.boot.is_some()
    }

    #[getter]
    fn warnings(&self) -> Vec<String> {
        self.0.warnings.clone()
    }

    #[getter]
    fn group(&self) -> Option<&str> {
        self.0.group.as_deref()
    }

    /// Of a group: each one's name and id, in the order that they start in.
    #[getter]
    fn services(&self) -> Vec<(&str, &str)> {
        self.0.services().iter().filter_map(|it| Some((it.name.as_str(), it.sandbox.as_deref()?))).collect()
    }

    /// Every field, under its name in the schema.
    fn fields(&self, py: Python) -> PyResult<Keywords> {
        self.0.to_keywords(py)
    }
}

#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct MainState {
    exit_code: Option<i32>,
    is_healthy: bool,
}

/// The schema's `Mark`: the keywords that make a `libdsec.Mark`.
#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Marked {
    fields: Keywords,
}

impl Marked {
    fn new(py: Python, mark: message::Mark) -> PyResult<Self> {
        let fields = Keywords::from([
            ("kind", mark.kind.label().to_python(py)?),
            ("after_step", mark.after_step.to_python(py)?),
            ("at", mark.unix_s.to_python(py)?),
            ("checkpoint", mark.checkpoint.to_python(py)?),
            ("parent", mark.parent.to_python(py)?),
            ("node", mark.node.map(|node| format!("{node:08x}")).to_python(py)?),
        ]);
        Ok(Self { fields })
    }
}

/// The schema's `Checkpoint`: the keywords that make a `libdsec.Checkpoint`.
#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Saved {
    fields: Keywords,
}

impl Saved {
    fn new(py: Python, checkpoint: message::Checkpoint) -> PyResult<Self> {
        let fields = Keywords::from([
            ("id", checkpoint.id.to_python(py)?),
            ("sandbox", checkpoint.sandboxes.into_iter().next().unwrap_or_default().id.to_python(py)?),
            ("parent", checkpoint.parent.to_python(py)?),
            ("created_at", checkpoint.created_unix_s.to_python(py)?),
            ("has_processes", checkpoint.has_processes.to_python(py)?),
            ("expires_at", checkpoint.expires_unix_s.to_python(py)?),
            ("stored_bytes", checkpoint.stored_bytes.to_python(py)?),
        ]);
        Ok(Self { fields })
    }
}

/// The schema's `Session`, a name that Python has for the handle.
#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Opened {
    number: u64,
}

/// The schema's `Paused`, a name that Python has for the public value.
#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Pausing {
    count: u32,
    reclaimed_bytes: u64,
    resident_bytes: u64,
    has_swap: bool,
}

#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Started {
    job: u64,
}

/// The schema's `Step`: the keywords that make a `libdsec.Step`, but for the result, whose output follows.
#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Stepped {
    fields: Keywords,
    refusals: Vec<Keywords>,
    exit: Option<Py<Exit>>,
    max_output_bytes: usize,
}

#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Stopped {
    count: u32,
}

/// A fault, or a message that no client expects, becomes the exception to raise.
pub fn to_python(py: Python, body: Body) -> PyResult<Py<PyAny>> {
    match body {
        Body::Chunk(chunk) => {
            let data = PyBytes::new(py, &chunk.data).unbind();
            Chunk { is_stderr: chunk.stream == Stream::Stderr, data }.into_py_any(py)
        }
        Body::Checkpoint(checkpoint) => Saved::new(py, *checkpoint)?.into_py_any(py),
        Body::Mark(mark) => Marked::new(py, *mark)?.into_py_any(py),
        Body::Summary(summary) => Found(summary).into_py_any(py),
        Body::ChangedFiles(files) => Changed::new(py, *files)?.into_py_any(py),
        Body::Connected(_) => Connected.into_py_any(py),
        Body::ConsoleOutput(output) => {
            Console { data: PyBytes::new(py, &output.data).unbind(), end: output.end }.into_py_any(py)
        }
        Body::Done(_) => Done.into_py_any(py),
        Body::EndOfInput(_) => EndOfInput.into_py_any(py),
        Body::Exit(exit) => {
            Exit::new(&exit).map_or_else(|error| error.into_py_any(py), |exit| exit.into_py_any(py))
        }
        Body::ImageInfo(image) => Image::new(py, *image)?.into_py_any(py),
        Body::Collected(freed) => Collected { stored_bytes: freed.stored_bytes }.into_py_any(py),
        Body::SandboxInfo(info) => Info(info).into_py_any(py),
        Body::MainState(state) => {
            MainState { exit_code: state.exit_code, is_healthy: state.is_healthy }.into_py_any(py)
        }
        Body::Part(part) => Part(*part).into_py_any(py),
        Body::Paused(paused) => {
            let message::Paused { count, reclaimed_bytes, resident_bytes, has_swap } = *paused;
            Pausing { count, reclaimed_bytes, resident_bytes, has_swap }.into_py_any(py)
        }
        Body::Step(step) => {
            stepped(py, *step).map_or_else(|error| error.into_py_any(py), |step| step.into_py_any(py))
        }
        Body::Session(session) => Opened { number: session.number }.into_py_any(py),
        Body::Started(started) => Started { job: started.job }.into_py_any(py),
        Body::Stopped(stopped) => Stopped { count: stopped.count }.into_py_any(py),
        Body::Fault(fault) => failure(py, *fault),
        other => failure(py, other.unexpected()),
    }
}

fn failure(py: Python, fault: Fault) -> PyResult<Py<PyAny>> {
    exception(fault).into_py_any(py)
}

fn stepped(py: Python, step: Step) -> PyResult<Stepped> {
    let command = *step.command;
    let max_output_bytes = command.output_cap_bytes().map_err(exception)?;
    let (script, input) =
        if command.action == Action::Send { (None, command.script) } else { (command.script, None) };
    let fields = Keywords::from([
        ("number", step.number.to_python(py)?),
        ("started_at", step.started_unix_s.to_python(py)?),
        ("key", command.key.filter(|_| !command.key_is_transient).to_python(py)?),
        ("script", script.to_python(py)?),
        ("input", input.to_python(py)?),
        ("action", command.action.label().into_py_any(py)?),
        ("merge_output", command.merge_output.to_python(py)?),
        ("argv", command.argv.map(|argv| argv.to_python(py)).transpose()?.into_py_any(py)?),
        ("path", command.destination.map(|to| to.path).to_python(py)?),
        ("cwd", command.cwd.to_python(py)?),
        ("env", command.env.to_python(py)?),
        ("user", command.user.to_python(py)?),
        ("session", command.session.to_python(py)?),
        ("timeout", command.timeout_s.to_python(py)?),
        ("error", step.fault.map(|fault| exception(*fault)).into_py_any(py)?),
        ("incomplete", step.incomplete.to_python(py)?),
    ]);
    let refusal = |refusal: message::Refusal| {
        Ok(Keywords::from([
            ("kind", refusal.kind.label().into_py_any(py)?),
            ("target", refusal.target.to_python(py)?),
            ("count", refusal.count.to_python(py)?),
            ("at", refusal.unix_s.to_python(py)?),
        ]))
    };
    let refusals = step.refusals.into_iter().flatten().map(refusal).collect::<PyResult<_>>()?;
    let exit = step.exit.map(|exit| Py::new(py, Exit::new(&exit)?)).transpose()?;
    Ok(Stepped { fields, refusals, exit, max_output_bytes })
}
