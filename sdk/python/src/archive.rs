//! Archives in spool files. These are named by path: a cancelled copy closes its spool while the
//! work here goes on, and a descriptor's number could by then mean another file.

use std::fs::File;
use std::path::PathBuf;

use dsec_archive::Placement;
use dsec_proto::Fault;
use pyo3::prelude::*;

use crate::argument::Argument;
use crate::exception;

#[pyfunction]
pub fn pack(py: Python, local: Argument<PathBuf>, spool: PathBuf) -> PyResult<()> {
    let local = local.read("local")?;
    py.detach(|| dsec_archive::pack(&local, File::options().write(true).open(spool)?))
        .map_err(|error| exception(Fault::file(local.display(), &error).by_caller()))
}

/// Of the names, modes and contents at `local`.
#[pyfunction]
pub fn fingerprint(py: Python, local: Argument<PathBuf>) -> PyResult<String> {
    let (local, mut hasher) = (local.read("local")?, blake3::Hasher::new());
    py.detach(|| dsec_archive::pack_canonical(&local, &mut hasher))
        .map_err(|error| exception(Fault::file(local.display(), &error).by_caller()))?;
    Ok(hasher.finalize().to_string())
}

#[pyfunction]
pub fn unpack(py: Python, spool: PathBuf, local: Argument<PathBuf>) -> PyResult<()> {
    let local = local.read("local")?;
    py.detach(|| dsec_archive::unpack(File::open(spool)?, &local, Placement::At))
        .map_err(|error| exception(Fault::of_download(local.display(), &error)))
}
