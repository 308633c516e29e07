//! The node's answers about images.

use dsec_proto::message::ImageInfo;
use pyo3::prelude::*;

use crate::options::{Keywords, ToPython};

/// The schema's `ImageInfo`: the keywords that make a `libdsec.ImageInfo`.
#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Image {
    fields: Keywords,
}

impl Image {
    pub fn new(py: Python, image: ImageInfo) -> PyResult<Self> {
        let fields = Keywords::from([
            ("name", image.name.to_python(py)?),
            ("size_bytes", image.size_bytes.to_python(py)?),
            ("stored_bytes", image.stored_bytes.to_python(py)?),
            ("layers", image.layers.to_python(py)?),
            ("labels", image.config.map(|config| config.labels).unwrap_or_default().to_python(py)?),
            ("created_at", image.created_unix_s.to_python(py)?),
            ("last_used_at", image.last_used_unix_s.to_python(py)?),
            ("in_use", image.is_in_use.to_python(py)?),
            ("ttl", image.ttl_s.to_python(py)?),
            ("shared", image.is_shared.to_python(py)?),
        ]);
        Ok(Self { fields })
    }
}

#[pyclass(frozen, get_all, module = "libdsec._native")]
#[derive(Debug)]
pub struct Collected {
    pub stored_bytes: u64,
}
