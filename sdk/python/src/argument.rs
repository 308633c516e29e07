//! Python values as fields of a request. A value that does not fit is refused by its field's name.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::num::NonZeroU16;
use std::path::PathBuf;

use dsec_proto::Fault;
use dsec_proto::message::{
    HealthCheck, NetworkRule, Pair, ProtectedPath, Protection, TerminalSize, duration,
};
use pyo3::exceptions::PyUnicodeEncodeError;
use pyo3::inspect::PyStaticExpr;
use pyo3::prelude::*;
use pyo3::types::{PyMapping, PyNone, PyTuple};
use pyo3::{PyTypeInfo, type_hint_subscript, type_hint_union};

use crate::exception;

/// A parameter that is to be a `T`. It is read apart, so that a wrong one raises `InvalidArgument` and not PyO3's
/// `TypeError`.
#[derive(Debug)]
pub struct Argument<'py, T>(Bound<'py, PyAny>, PhantomData<T>);

impl<'py, T: FromPython> FromPyObject<'_, 'py> for Argument<'py, T> {
    type Error = Infallible;

    const INPUT_TYPE: PyStaticExpr = T::HINT;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> Result<Self, Infallible> {
        Ok(Self(value.to_owned(), PhantomData))
    }
}

impl<T: FromPython> Argument<'_, T> {
    pub fn read(&self, name: &str) -> PyResult<T> {
        T::read(&self.0, name)
    }
}

pub fn attribute<T: FromPython>(object: &Bound<PyAny>, name: &str) -> PyResult<T> {
    T::read(&object.getattr(name)?, name)
}

pub trait FromPython: Sized {
    /// Its type in the stub.
    const HINT: PyStaticExpr;

    /// `name` is what the user calls the value.
    fn read(value: &Bound<PyAny>, name: &str) -> PyResult<Self>;
}

/// For types that PyO3 can extract, with what a refusal calls them.
macro_rules! extracted {
    ($($kind:literal: $($type:ty),+;)*) => {$($(
        impl FromPython for $type {
            const HINT: PyStaticExpr = <$type as FromPyObject>::INPUT_TYPE;

            fn read(value: &Bound<PyAny>, name: &str) -> PyResult<Self> {
                extract(value, name, $kind)
            }
        }
    )+)*};
}

extracted! {
    "a bool": bool;
    "an int within range": u8, u16, NonZeroU16, i32, u32, i64, u64;
    "a number": f64;
    "a str": String;
    "a list of str": Vec<String>;
    "a path": PathBuf;
}

impl<T: FromPython> FromPython for Option<T> {
    const HINT: PyStaticExpr = type_hint_union!(T::HINT, PyNone::TYPE_HINT);

    fn read(value: &Bound<PyAny>, name: &str) -> PyResult<Self> {
        (!value.is_none()).then(|| T::read(value, name)).transpose()
    }
}

impl FromPython for TerminalSize {
    const HINT: PyStaticExpr = type_hint_subscript!(PyTuple::TYPE_HINT, u16::HINT, u16::HINT);

    fn read(value: &Bound<PyAny>, name: &str) -> PyResult<Self> {
        let (rows, columns) = extract(value, name, "a bool or (rows, columns)")?;
        Ok(Self { rows, columns })
    }
}

impl FromPython for Box<HealthCheck> {
    const HINT: PyStaticExpr = PyAny::TYPE_HINT;

    fn read(value: &Bound<PyAny>, name: &str) -> PyResult<Self> {
        let test = value.getattr("test").map_err(|cause| refuse(name, "a HealthCheck", cause))?;
        let test = match test.extract::<String>() {
            Ok(script) => vec!["CMD-SHELL".into(), script],
            Err(_) => [vec!["CMD".into()], Vec::read(&test, "test")?].concat(),
        };
        let nanoseconds = |name| {
            let time =
                attribute::<Option<f64>>(value, name)?.map(|seconds| duration(name, seconds)).transpose();
            PyResult::Ok(
                time.map_err(exception)?.map_or(0, |time| time.as_nanos().try_into().unwrap_or(u64::MAX)),
            )
        };
        Ok(Self::new(HealthCheck {
            test,
            interval_ns: nanoseconds("interval")?,
            timeout_ns: nanoseconds("timeout")?,
            start_period_ns: nanoseconds("start_period")?,
            start_interval_ns: nanoseconds("start_interval")?,
            retries: attribute::<Option<_>>(value, "retries")?.unwrap_or(0),
        }))
    }
}

impl FromPython for Vec<Pair> {
    const HINT: PyStaticExpr = <Items<String>>::HINT;

    fn read(value: &Bound<PyAny>, name: &str) -> PyResult<Self> {
        let Items(items) = Items::read(value, name, "a mapping of str to str")?;
        Ok(items.into_iter().map(|(name, value)| Pair { name, value }).collect())
    }
}

impl FromPython for Vec<NetworkRule> {
    const HINT: PyStaticExpr = <Items<bool>>::HINT;

    fn read(value: &Bound<PyAny>, name: &str) -> PyResult<Self> {
        let Items(items) = Items::read(value, name, "a mapping of str to bool")?;
        Ok(items.into_iter().map(|(target, allow)| NetworkRule { target, allow }).collect())
    }
}

impl FromPython for Vec<ProtectedPath> {
    const HINT: PyStaticExpr = type_hint_union!(<Vec<String>>::HINT, <Items<String>>::HINT);

    fn read(value: &Bound<PyAny>, name: &str) -> PyResult<Self> {
        const KIND: &str = "a list of str, or a mapping of str to 'read_only' or 'unreadable'";
        if value.cast::<PyMapping>().is_err() {
            let read_only = |path| ProtectedPath { path, protection: Protection::ReadOnly };
            return Ok(extract::<Vec<String>>(value, name, KIND)?.into_iter().map(read_only).collect());
        }
        let protect = |(path, label): (String, String)| match label.as_str() {
            "read_only" => Ok(ProtectedPath { path, protection: Protection::ReadOnly }),
            "unreadable" => Ok(ProtectedPath { path, protection: Protection::Unreadable }),
            _ => Err(exception(Fault::invalid(format!("{name} must be {KIND}, not '{label:.64}'")))),
        };
        Items::read(value, name, KIND)?.0.into_iter().map(protect).collect()
    }
}

/// Those of a mapping, in its order. `None` has none.
struct Items<T>(Vec<(String, T)>);

impl<T: FromPython + for<'py> FromPyObjectOwned<'py>> Items<T> {
    const HINT: PyStaticExpr = type_hint_union!(
        type_hint_subscript!(PyMapping::TYPE_HINT, String::HINT, T::HINT),
        PyNone::TYPE_HINT
    );

    fn read(value: &Bound<PyAny>, name: &str, kind: &str) -> PyResult<Self> {
        if value.is_none() {
            return Ok(Self(Vec::new()));
        }
        let mapping = value.cast::<PyMapping>().map_err(|cause| refuse(name, kind, cause.into()))?;
        extract(mapping.items()?.as_any(), name, kind).map(Self)
    }
}

fn extract<'py, T: FromPyObjectOwned<'py>>(value: &Bound<'py, PyAny>, name: &str, kind: &str) -> PyResult<T> {
    value.extract::<T>().map_err(|cause| refuse(name, kind, cause.into()))
}

/// Does not show the value, which may be a secret.
fn refuse(name: &str, kind: &str, cause: PyErr) -> PyErr {
    Python::attach(|py| {
        let fault = Fault::invalid(format!("{name} must be {kind}: {}", cause.value(py)));
        // A model can write half of a surrogate pair into any text.
        exception(if cause.is_instance_of::<PyUnicodeEncodeError>(py) { fault.by_workload() } else { fault })
    })
}
