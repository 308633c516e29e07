//! A sandbox's options, into a `Create` and out of a `SandboxInfo`.
//!
//! The schema lists the fields and `libdsec/_types.py` lists the options, so a new one changes nothing here.

use std::collections::BTreeMap;

use dsec_proto::message::{Backend, Boot, Create, NetworkRule, Pair, ProtectedPath, Protection, SandboxInfo};
use dsec_proto::{Fault, fields_of};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::argument::FromPython;
use crate::exception;

/// Values by name, as for `**`.
pub type Keywords = BTreeMap<&'static str, Py<PyAny>>;

/// `args` is one of the `DSec...RunArgs`.
pub fn create(args: &Bound<PyAny>) -> PyResult<Create> {
    let backend = Backend::named(&args.getattr("_backend")?.extract::<String>()?).map_err(exception)?;
    let boot = (backend == Backend::FullVm).then(Box::default);
    let mut create = Create { backend, boot, ..Create::default() };
    for (name, field) in args.call_method0("_wire_names")?.extract::<Vec<(String, String)>>()? {
        let value = args.getattr(&name)?;
        let is_set = match create.boot.as_deref_mut() {
            Some(Boot { without_agent, .. }) if field == "agent" => {
                *without_agent = !bool::read(&value, &name)?;
                true
            }
            Some(boot) => boot.set(&field, &value, &name)?,
            None => false,
        };
        if !is_set && !create.set(&field, &value, &name)? {
            return Err(exception(Fault::internal(format!("the schema has no field {field} for {name}"))));
        }
    }
    Ok(create)
}

trait Set {
    /// Gives whether there is such a field. `name` is what the user calls it.
    fn set(&mut self, field: &str, value: &Bound<PyAny>, name: &str) -> PyResult<bool>;
}

macro_rules! impl_set {
    ($table:ident: $($field:ident)*) => {
        impl Set for $table {
            fn set(&mut self, field: &str, value: &Bound<PyAny>, name: &str) -> PyResult<bool> {
                Ok(match field {
                    $(stringify!($field) => impl_set!(@field $field, self, value, name),)*
                    _ => false,
                })
            }
        }
    };
    // The class of the arguments decides these two.
    (@field backend, $($unused:ident),*) => { false };
    (@field boot, $($unused:ident),*) => { false };
    (@field $field:ident, $table:ident, $value:ident, $name:ident) => {{
        $table.$field = FromPython::read($value, $name)?;
        true
    }};
}

fields_of!(Create, impl_set);
fields_of!(Boot, impl_set);

pub trait ToKeywords {
    /// Every field, under its name in the schema.
    fn to_keywords(&self, py: Python) -> PyResult<Keywords>;
}

macro_rules! impl_to_keywords {
    ($table:ident: $($field:ident)*) => {
        impl ToKeywords for $table {
            fn to_keywords(&self, py: Python) -> PyResult<Keywords> {
                Ok(Keywords::from([$((stringify!($field), self.$field.to_python(py)?)),*]))
            }
        }
    };
}

fields_of!(SandboxInfo, impl_to_keywords);
fields_of!(Boot, impl_to_keywords);

pub trait ToPython {
    fn to_python(&self, py: Python) -> PyResult<Py<PyAny>>;
}

/// For types that PyO3 can convert.
macro_rules! converted {
    ($($type:ty),*) => {$(
        impl ToPython for $type {
            fn to_python(&self, py: Python) -> PyResult<Py<PyAny>> {
                self.into_py_any(py)
            }
        }

        impl ToPython for Option<$type> {
            fn to_python(&self, py: Python) -> PyResult<Py<PyAny>> {
                self.into_py_any(py)
            }
        }
    )*};
}

converted!(bool, u8, u16, i32, u32, i64, u64, f64, String);

impl ToPython for Vec<String> {
    fn to_python(&self, py: Python) -> PyResult<Py<PyAny>> {
        PyTuple::new(py, self)?.into_py_any(py)
    }
}

impl ToPython for Vec<Pair> {
    fn to_python(&self, py: Python) -> PyResult<Py<PyAny>> {
        self.iter().map(|pair| (&pair.name, &pair.value)).collect::<BTreeMap<_, _>>().into_py_any(py)
    }
}

impl ToPython for Vec<NetworkRule> {
    fn to_python(&self, py: Python) -> PyResult<Py<PyAny>> {
        self.iter().map(|rule| (&rule.target, rule.allow)).collect::<BTreeMap<_, _>>().into_py_any(py)
    }
}

impl ToPython for Vec<ProtectedPath> {
    fn to_python(&self, py: Python) -> PyResult<Py<PyAny>> {
        let label = |protection| if protection == Protection::ReadOnly { "read_only" } else { "unreadable" };
        let paths = self.iter().map(|wanted| (&wanted.path, label(wanted.protection)));
        paths.collect::<BTreeMap<_, _>>().into_py_any(py)
    }
}

/// A list that is absent is an empty one.
impl<T> ToPython for Option<Vec<T>>
where
    Vec<T>: ToPython,
{
    fn to_python(&self, py: Python) -> PyResult<Py<PyAny>> {
        self.as_ref().unwrap_or(&Vec::new()).to_python(py)
    }
}

impl<T: ToKeywords> ToPython for Option<Box<T>> {
    fn to_python(&self, py: Python) -> PyResult<Py<PyAny>> {
        self.as_ref().map(|table| table.to_keywords(py)).transpose()?.into_py_any(py)
    }
}
