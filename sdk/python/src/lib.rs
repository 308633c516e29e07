//! The parts of `libdsec` that are in Rust: the protocol's state machine, the archive format, the Dockerfile
//! builder and the reader of Compose files. Outside those last two, sockets and waiting stay in Python.
//! `generate.py` writes `libdsec/_native.pyi` from the signatures here.

mod archive;
mod argument;
mod build;
mod compose;
mod forward;
mod job;
mod mux;
mod options;
mod part;
mod reply;
mod request;
mod search;

use dsec_proto::Fault;
use pyo3::prelude::*;

#[pymodule]
mod _native {
    use dsec_proto::limits;

    #[pymodule_export]
    use crate::archive::{fingerprint, pack, unpack};
    #[pymodule_export]
    use crate::build::Build;
    #[pymodule_export]
    use crate::compose::Compose;
    #[pymodule_export]
    use crate::forward::Forwarder;
    #[pymodule_export]
    use crate::mux::Mux;
    #[pymodule_export]
    use crate::part::Part;
    #[pymodule_export]
    use crate::reply::{
        Chunk, Connected, Console, Done, EndOfInput, Exit, Image, Info, MainState, Marked, Opened, Pausing,
        Saved, Started, Stepped, Stopped,
    };
    #[pymodule_export]
    use crate::request::Request;
    #[pymodule_export]
    use crate::search::{Changed, Found};

    #[pymodule_export]
    const CHUNK_BYTES: usize = limits::CHUNK_BYTES;
    #[pymodule_export]
    const DEFAULT_OUTPUT_BYTES: usize = limits::DEFAULT_OUTPUT_BYTES;
    #[pymodule_export]
    const MAX_FORKS: usize = dsec_sdk::MAX_FORKS;
    #[pymodule_export]
    const MAX_LOG_BYTES: usize = limits::MAX_LOG_BYTES;
    #[pymodule_export]
    const MAX_OUTPUT_BYTES: usize = limits::MAX_OUTPUT_BYTES;
    #[pymodule_export]
    const MAX_READ_FILE_BYTES: usize = limits::MAX_READ_FILE_BYTES;
    #[pymodule_export]
    const MAX_FNCALL_DATA_BYTES: usize = limits::MAX_FNCALL_DATA_BYTES;
    #[pymodule_export]
    const MAX_FNCALL_FILES: usize = limits::MAX_FNCALL_FILES;
    #[pymodule_export]
    const MAX_SCREENSHOT_BYTES: usize = limits::MAX_SCREENSHOT_BYTES;
    #[pymodule_export]
    const MAX_SEARCH_RESULTS: u32 = limits::MAX_SEARCH_RESULTS;
    #[pymodule_export]
    const MAX_SECONDS: f64 = limits::MAX_SECONDS;
    #[pymodule_export]
    const MAX_STRETCH: u32 = limits::MAX_STRETCH;
    #[pymodule_export]
    const MIN_STRETCHED_S: f64 = limits::MIN_STRETCHED.as_secs_f64();
}

/// The `DSecError` for a fault.
fn exception(fault: Fault) -> PyErr {
    Python::attach(|py| {
        let (code, blame) = (fault.code.variant_name(), fault.blamed().label());
        let fields = (code, &fault.message, fault.retryable, fault.errno, fault.is_loss(), blame);
        let made = py.import("libdsec._errors").and_then(|errors| errors.call_method1("from_fault", fields));
        made.map_or_else(|error| error, PyErr::from_value)
    })
}
