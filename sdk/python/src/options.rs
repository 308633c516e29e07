//! A sandbox's options, into a `Create` and out of a `SandboxInfo`.
//!
//! The schema lists the fields and `libdsec/_types.py` lists the options, so a new one changes nothing here.

use std::collections::BTreeMap;

use dsec_proto::message::{
    Backend, Boot, Create, MainProcess, NetworkRule, Pair, ProtectedPath, Protection, SandboxInfo,
    SystemOptions,
};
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
    let (mut create, mut main) = (Create { backend, boot, ..Create::default() }, MainProcess::default());
    for (name, field) in args.call_method0("_wire_names")?.extract::<Vec<(String, String)>>()? {
        let value = args.getattr(&name)?;
        let is_set = match (field.as_str(), create.boot.as_deref_mut()) {
            ("agent", Some(Boot { without_agent, .. })) => {
                *without_agent = !bool::read(&value, &name)?;
                true
            }
            ("allow_namespaces", _) => {
                let allowing = SystemOptions { allow_namespaces: true, ..SystemOptions::default() };
                create.system = bool::read(&value, &name)?.then(|| allowing.into());
                true
            }
            (_, Some(boot)) => boot.set(&field, &value, &name)?,
            (_, None) => main.set(&field, &value, &name)?,
        };
        if !is_set && !create.set(&field, &value, &name)? {
            return Err(exception(Fault::internal(format!("the schema has no field {field} for {name}"))));
        }
    }
    // A key's digest has only what was asked for.
    Ok(Create { main: (main != MainProcess::default()).then(|| main.into()), ..create })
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
    // These are no options of their own.
    (@field main, $($unused:ident),*) => { false };
    (@field system, $($unused:ident),*) => { false };
    (@field layout, $($unused:ident),*) => { false };
    (@field backend, $($unused:ident),*) => { false };
    (@field boot, $($unused:ident),*) => { false };
    (@field $field:ident, $table:ident, $value:ident, $name:ident) => {{
        $table.$field = FromPython::read($value, $name)?;
        true
    }};
}

fields_of!(Create, impl_set);
fields_of!(Boot, impl_set);
fields_of!(MainProcess, impl_set);

pub trait ToKeywords {
    /// Every field, under its name in the schema.
    fn to_keywords(&self, py: Python) -> PyResult<Keywords>;
}

macro_rules! impl_to_keywords {
    ($table:ident: $($field:ident)*) => {
        impl ToKeywords for $table {
            fn to_keywords(&self, py: Python) -> PyResult<Keywords> {
                Ok(Keywords::from([$(impl_to_keywords!(@field $field, self, py)),*]))
            }
        }
    };
    // Of a nested table, Python shows the one field that says the most.
    (@field main, $table:ident, $py:ident) => {
        ("command", $table.main.as_ref().and_then(|main| main.command.clone()).to_python($py)?)
    };
    (@field system, $table:ident, $py:ident) => {
        ("allow_namespaces", $table.system.as_ref().is_some_and(|system| system.allow_namespaces).to_python($py)?)
    };
    (@field layout, $table:ident, $py:ident) => {
        ("is_group", $table.layout.is_some().to_python($py)?)
    };
    (@field $field:ident, $table:ident, $py:ident) => {
        (stringify!($field), $table.$field.to_python($py)?)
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
