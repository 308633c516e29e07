//! Searches, and lists of changed files.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use dsec_proto::Fault;
use dsec_proto::message::{Blame, ChangedFile, ChangedFiles, Outcome, Search, Summary};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::argument::attribute;
use crate::exception;
use crate::options::{Keywords, ToKeywords, ToPython};

/// `filters` has the keywords of `DSecClient.search` as its attributes.
pub fn request(filters: &Bound<PyAny>) -> PyResult<Search> {
    let outcomes = attribute::<Vec<String>>(filters, "outcome")?;
    let outcomes = outcomes.iter().map(|name| Outcome::named(name)).collect::<Result<_, Fault>>();
    let blame = attribute::<Option<String>>(filters, "blame")?.as_deref().map(Blame::named).transpose();
    Ok(Search {
        labels: attribute(filters, "labels")?,
        id_prefix: attribute(filters, "id_prefix")?,
        image: attribute(filters, "image")?,
        states: attribute(filters, "state")?,
        outcomes: Some(outcomes.map_err(exception)?),
        blame: blame.map_err(exception)?,
        parent: attribute(filters, "parent")?,
        group: attribute(filters, "group")?,
        since_unix_s: attribute(filters, "since")?,
        until_unix_s: attribute(filters, "until")?,
        needs_all_nodes: true,
        ..Search::default()
    })
}

/// The schema's `Summary`, a name that Python has for the public value.
#[pyclass(frozen, module = "libdsec._native")]
#[derive(Debug)]
pub struct Found(pub Box<Summary>);

#[pymethods]
impl Found {
    #[getter]
    fn id(&self) -> &str {
        &self.0.info.id
    }

    #[getter]
    fn is_fullvm(&self) -> bool {
        self.0.info.boot.is_some()
    }

    /// Every field of its `SandboxInfo`, under its name in the schema.
    fn info(&self, py: Python) -> PyResult<Keywords> {
        self.0.info.to_keywords(py)
    }

    /// The other keywords that make a `libdsec.Summary`.
    fn fields(&self, py: Python) -> PyResult<Keywords> {
        let Summary { ended_unix_s, end_reason, outcome, commands, cpu_s, stalled_s, .. } = &*self.0;
        Ok(Keywords::from([
            ("ended_at", ended_unix_s.to_python(py)?),
            ("end_reason", end_reason.clone().map(|fault| exception(*fault)).into_py_any(py)?),
            ("outcome", outcome.label().into_py_any(py)?),
            ("commands", commands.to_python(py)?),
            ("cpu_seconds", cpu_s.to_python(py)?),
            ("stalled_seconds", stalled_s.to_python(py)?),
        ]))
    }
}

/// The schema's `ChangedFiles`, with the keywords that make each `libdsec.ChangedFile`.
#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Changed {
    files: Vec<Keywords>,
    is_abridged: bool,
}

impl Changed {
    pub fn new(py: Python, ChangedFiles { files, is_abridged }: ChangedFiles) -> PyResult<Self> {
        let keywords = |file: ChangedFile| {
            Ok(Keywords::from([
                ("path", OsString::from_vec(file.path).into_py_any(py)?),
                ("difference", file.difference.label().to_python(py)?),
                ("mode", file.mode.to_python(py)?),
                ("size_bytes", file.size_bytes.to_python(py)?),
                ("abridged", file.is_abridged.to_python(py)?),
            ]))
        };
        Ok(Self { files: files.into_iter().map(keywords).collect::<PyResult<_>>()?, is_abridged })
    }
}
