//! The node's messages as Python objects.

use std::collections::BTreeMap;

use dsec_proto::message::{self, Pair, SandboxInfo, Step, Stream};
use dsec_proto::{Body, Fault};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyTuple};

use crate::exception;
use crate::part::Part;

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
    truncated: bool,
    shell_replaced: bool,
    pids_limit_reached: bool,
}

impl Exit {
    fn new(exit: &message::Exit) -> PyResult<Self> {
        Ok(Self {
            status: exit.status.label().map_err(exception)?,
            exit_code: exit.exit_code,
            duration_s: exit.duration_s,
            truncated: exit.stdout_dropped_bytes > 0 || exit.stderr_dropped_bytes > 0,
            shell_replaced: exit.shell_replaced,
            pids_limit_reached: exit.pids_limit_reached,
        })
    }
}

#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Image {
    name: String,
}

/// The keywords that make a `libdsec.SandboxInfo`.
#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Info {
    fields: Py<PyDict>,
    /// Of a full VM: `agent`, `uefi`, `ready_port` and `ready_text`.
    boot: Option<(bool, bool, Option<u16>, Option<String>)>,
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
    fields: Py<PyDict>,
    refusals: Vec<(&'static str, String, u64, f64)>,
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
        Body::Connected(_) => Connected.into_py_any(py),
        Body::ConsoleOutput(output) => {
            Console { data: PyBytes::new(py, &output.data).unbind(), end: output.end }.into_py_any(py)
        }
        Body::Done(_) => Done.into_py_any(py),
        Body::EndOfInput(_) => EndOfInput.into_py_any(py),
        Body::Exit(exit) => {
            Exit::new(&exit).map_or_else(|error| error.into_py_any(py), |exit| exit.into_py_any(py))
        }
        Body::ImageInfo(image) => Image { name: image.name }.into_py_any(py),
        Body::SandboxInfo(mut info) => {
            let boot = info
                .boot
                .take()
                .map(|boot| (!boot.without_agent, boot.uefi, boot.ready_port, boot.ready_text));
            Info { fields: info_fields(py, *info)?.unbind(), boot }.into_py_any(py)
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

fn info_fields(py: Python, info: SandboxInfo) -> PyResult<Bound<PyDict>> {
    let fields = PyDict::new(py);
    fields.set_item("id", info.id)?;
    fields.set_item("project", info.project)?;
    fields.set_item("backend", info.backend)?;
    fields.set_item("emulated", info.emulated)?;
    fields.set_item("image", info.image)?;
    fields.set_item("workspace", info.workspace)?;
    fields.set_item("toolkits", PyTuple::new(py, info.toolkits.unwrap_or_default())?)?;
    fields.set_item("state", info.state)?;
    fields.set_item("labels", mapping(info.labels))?;
    fields.set_item("created_at", info.created_unix_s)?;
    fields.set_item("memory_limit_mb", info.memory_limit_mb)?;
    fields.set_item("cpu_cores_limit", info.cpu_cores_limit)?;
    fields.set_item("pids_limit", info.pids_limit)?;
    fields.set_item("disk_limit_mb", info.disk_limit_mb)?;
    fields.set_item("ttl_running_stop", info.ttl_running_stop_s)?;
    fields.set_item("ttl_paused_stop", info.ttl_paused_stop_s)?;
    fields.set_item("latency_sensitive", info.latency_sensitive)?;
    fields.set_item("worker", info.worker)?;
    let rules = info.network_rules.into_iter().flatten().map(|rule| (rule.target, rule.allow));
    fields.set_item("network_rules", rules.collect::<BTreeMap<_, _>>())?;
    fields.set_item("address", info.address)?;
    let protected = info.protected_paths.into_iter().flatten().map(|wanted| {
        (
            wanted.path,
            if wanted.protection == message::Protection::ReadOnly { "read_only" } else { "unreadable" },
        )
    });
    fields.set_item("protected_paths", protected.collect::<BTreeMap<_, _>>())?;
    fields.set_item("running_calls", info.running_calls)?;
    fields.set_item("warnings", PyTuple::new(py, info.warnings)?)?;
    Ok(fields)
}

fn stepped(py: Python, step: Step) -> PyResult<Stepped> {
    let command = *step.command;
    let max_output_bytes = command.output_cap_bytes().map_err(exception)?;
    let fields = PyDict::new(py);
    fields.set_item("number", step.number)?;
    fields.set_item("started_at", step.started_unix_s)?;
    fields.set_item("key", command.key.filter(|_| !command.key_is_transient))?;
    fields.set_item("script", command.script)?;
    fields.set_item("argv", command.argv.map(|argv| PyTuple::new(py, argv)).transpose()?)?;
    fields.set_item("cwd", command.cwd)?;
    fields.set_item("env", mapping(command.env))?;
    fields.set_item("user", command.user)?;
    fields.set_item("session", command.session)?;
    fields.set_item("timeout", command.timeout_s)?;
    fields.set_item("error", step.fault.map(|fault| exception(*fault)))?;
    fields.set_item("incomplete", step.incomplete)?;
    let refusals = step.refusals.unwrap_or_default().into_iter();
    let refusals = refusals.map(|each| (each.kind.label(), each.target, each.count, each.unix_s)).collect();
    let exit = step.exit.map(|exit| Py::new(py, Exit::new(&exit)?)).transpose()?;
    Ok(Stepped { fields: fields.unbind(), refusals, exit, max_output_bytes })
}

fn mapping(pairs: Vec<Pair>) -> BTreeMap<String, String> {
    pairs.into_iter().map(|pair| (pair.name, pair.value)).collect()
}
