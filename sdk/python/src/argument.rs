//! Python values as fields of a request. A value that does not fit is refused by its field's name.

use std::convert::Infallible;
use std::path::PathBuf;

use dsec_proto::Fault;
use dsec_proto::message::{NetworkRule, Pair, ProtectedPath, Protection, TerminalSize};
use pyo3::prelude::*;
use pyo3::types::PyMapping;

use crate::exception;

#[derive(Debug)]
pub struct Argument<'py>(Bound<'py, PyAny>);

impl<'py> FromPyObject<'_, 'py> for Argument<'py> {
    type Error = Infallible;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> Result<Self, Infallible> {
        Ok(Self(value.to_owned()))
    }
}

impl<'py> Argument<'py> {
    /// Reads an attribute with one of the methods below.
    pub fn field<T>(&self, name: &str, read: impl Fn(&Self, &str) -> PyResult<T>) -> PyResult<T> {
        read(&Self(self.0.getattr(name)?), name)
    }

    pub fn text(&self, name: &str) -> PyResult<String> {
        self.read(name, "a str")
    }

    pub fn optional_text(&self, name: &str) -> PyResult<Option<String>> {
        self.read(name, "a str")
    }

    pub fn texts(&self, name: &str) -> PyResult<Vec<String>> {
        self.read(name, "a list of str")
    }

    pub fn optional_texts(&self, name: &str) -> PyResult<Option<Vec<String>>> {
        self.read(name, "a list of str")
    }

    pub fn path(&self, name: &str) -> PyResult<PathBuf> {
        self.read(name, "a path")
    }

    pub fn optional_path(&self, name: &str) -> PyResult<Option<PathBuf>> {
        self.read(name, "a path")
    }

    pub fn integer<T: FromPyObjectOwned<'py>>(&self, name: &str) -> PyResult<T> {
        self.read(name, "an int within range")
    }

    pub fn number(&self, name: &str) -> PyResult<Option<f64>> {
        self.read(name, "a number")
    }

    pub fn flag(&self, name: &str) -> PyResult<bool> {
        self.read(name, "a bool")
    }

    pub fn terminal(&self, name: &str) -> PyResult<TerminalSize> {
        let (rows, columns) = self.read(name, "a bool or (rows, columns)")?;
        Ok(TerminalSize { rows, columns })
    }

    pub fn pairs(&self, name: &str) -> PyResult<Vec<Pair>> {
        let items = self.items(name, "a mapping of str to str")?;
        Ok(items.into_iter().map(|(name, value)| Pair { name, value }).collect())
    }

    pub fn rules(&self, name: &str) -> PyResult<Vec<NetworkRule>> {
        let items = self.items(name, "a mapping of str to bool")?;
        Ok(items.into_iter().map(|(target, allow)| NetworkRule { target, allow }).collect())
    }

    pub fn protected_paths(&self, name: &str) -> PyResult<Option<Vec<ProtectedPath>>> {
        const KIND: &str = "a list of str, or a mapping of str to 'read_only' or 'unreadable'";
        if self.0.cast::<PyMapping>().is_err() {
            let read_only = |path| ProtectedPath { path, protection: Protection::ReadOnly };
            let paths: Option<Vec<String>> = self.read(name, KIND)?;
            return Ok(paths.map(|paths| paths.into_iter().map(read_only).collect()));
        }
        let protect = |(path, label): (String, String)| match label.as_str() {
            "read_only" => Ok(ProtectedPath { path, protection: Protection::ReadOnly }),
            "unreadable" => Ok(ProtectedPath { path, protection: Protection::Unreadable }),
            _ => Err(exception(Fault::invalid(format!("{name} must be {KIND}, not '{label:.64}'")))),
        };
        self.items(name, KIND)?.into_iter().map(protect).collect::<PyResult<_>>().map(Some)
    }

    fn items<T: FromPyObjectOwned<'py>>(&self, name: &str, kind: &str) -> PyResult<Vec<(String, T)>> {
        if self.0.is_none() {
            return Ok(Vec::new());
        }
        let mapping = self.0.cast::<PyMapping>().map_err(|cause| self.refuse(name, kind, cause.into()))?;
        Self(mapping.items()?.into_any()).read(name, kind)
    }

    fn read<T: FromPyObjectOwned<'py>>(&self, name: &str, kind: &str) -> PyResult<T> {
        self.0.extract::<T>().map_err(|cause| self.refuse(name, kind, cause.into()))
    }

    /// Does not show the value, which may be a secret.
    fn refuse(&self, name: &str, kind: &str, cause: PyErr) -> PyErr {
        exception(Fault::invalid(format!("{name} must be {kind}: {}", cause.value(self.0.py()))))
    }
}
