//! The heading of a function call's chunks, which travels both ways.

use dsec_proto::message::{self, PartKind};
use pyo3::prelude::*;

use crate::argument::Argument;

#[pyclass(frozen, module = "libdsec._native")]
#[derive(Debug)]
pub struct Part(pub message::Part);

#[pymethods]
impl Part {
    #[staticmethod]
    fn stdin() -> Self {
        Self(message::Part { kind: PartKind::Stdin, path: None })
    }

    #[staticmethod]
    fn file(path: Argument<String>) -> PyResult<Self> {
        Ok(Self(message::Part { kind: PartKind::File, path: Some(path.read("each path in files")?) }))
    }

    /// Its name in the schema.
    #[getter]
    fn kind(&self) -> &'static str {
        self.0.kind.variant_name().unwrap_or("unknown")
    }

    #[getter]
    fn path(&self) -> Option<&str> {
        self.0.path.as_deref()
    }
}
