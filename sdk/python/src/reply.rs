//! The node's messages as Python objects.

use std::collections::BTreeMap;

use dsec_proto::message::{SandboxInfo, Stream};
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
}

/// The schema's `Session`, a name that Python has for the handle.
#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Opened {
    number: u64,
}

#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Started {
    job: u64,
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
        Body::Done(_) => Done.into_py_any(py),
        Body::EndOfInput(_) => EndOfInput.into_py_any(py),
        Body::Exit(exit) => match exit.status.label() {
            Ok(status) => {
                let truncated = exit.stdout_dropped_bytes > 0 || exit.stderr_dropped_bytes > 0;
                Exit {
                    status,
                    exit_code: exit.exit_code,
                    duration_s: exit.duration_s,
                    truncated,
                    shell_replaced: exit.shell_replaced,
                    pids_limit_reached: exit.pids_limit_reached,
                }
                .into_py_any(py)
            }
            Err(fault) => failure(py, fault),
        },
        Body::ImageInfo(image) => Image { name: image.name }.into_py_any(py),
        Body::SandboxInfo(info) => Info { fields: info_fields(py, *info)?.unbind() }.into_py_any(py),
        Body::Part(part) => Part(*part).into_py_any(py),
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
    let labels: BTreeMap<_, _> = info.labels.into_iter().map(|label| (label.name, label.value)).collect();
    let fields = PyDict::new(py);
    fields.set_item("id", info.id)?;
    fields.set_item("backend", info.backend)?;
    fields.set_item("image", info.image)?;
    fields.set_item("workspace", info.workspace)?;
    fields.set_item("toolkits", PyTuple::new(py, info.toolkits.unwrap_or_default())?)?;
    fields.set_item("state", info.state)?;
    fields.set_item("labels", labels)?;
    fields.set_item("created_at", info.created_unix_s)?;
    fields.set_item("memory_limit_mb", info.memory_limit_mb)?;
    fields.set_item("cpu_cores_limit", info.cpu_cores_limit)?;
    fields.set_item("pids_limit", info.pids_limit)?;
    fields.set_item("disk_limit_mb", info.disk_limit_mb)?;
    fields.set_item("ttl_running_stop", info.ttl_running_stop_s)?;
    fields.set_item("running_calls", info.running_calls)?;
    fields.set_item("warnings", PyTuple::new(py, info.warnings)?)?;
    Ok(fields)
}
