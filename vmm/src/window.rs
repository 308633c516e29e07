//! The window: one read-only device in which a guest sees all its layers, side by side. The rest of it is zeros.

use std::fs::File;
use std::path::PathBuf;

use dsec_linux::{Context, Error, Result};

/// DAX needs a partition to start on a page.
const ALIGNMENT_BYTES: u64 = 4096;
pub const MIN_BYTES: u64 = 256 << 20;
pub const MAX_BYTES: u64 = 128 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub offset: u64,
    /// The layer's size, rounded up to a page.
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// In the order of the layers.
    pub places: Vec<Place>,
    /// The size class.
    pub window_bytes: u64,
}

/// Places layers of the given sizes.
pub fn lay_out(layer_bytes: impl IntoIterator<Item = u64>) -> Result<Layout> {
    let too_large = || Error::new("show the layers to a VM", "together they are over 128 GiB");
    let (mut places, mut offset) = (Vec::new(), 0_u64);
    for bytes in layer_bytes {
        let bytes = bytes.checked_next_multiple_of(ALIGNMENT_BYTES).ok_or_else(too_large)?;
        places.push(Place { offset, bytes });
        offset = offset.checked_add(bytes).ok_or_else(too_large)?;
    }
    Ok(Layout { places, window_bytes: size_class(offset).ok_or_else(too_large)? })
}

/// Powers of two, so that few templates serve all images.
pub(crate) fn size_class(bytes: u64) -> Option<u64> {
    (bytes <= MAX_BYTES).then(|| bytes.next_power_of_two().max(MIN_BYTES))
}

/// Opens layers for a window of `window_bytes`.
pub(crate) fn open(layers: &[PathBuf], window_bytes: u64) -> Result<Vec<(Place, File)>> {
    let open = |path| {
        let sized = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
        sized.step(format_args!("open the layer {path:?}"))
    };
    let (sizes, files): (Vec<_>, Vec<_>) = layers.iter().map(open).collect::<Result<_>>()?;
    let layout = lay_out(sizes)?;
    if layout.window_bytes > window_bytes {
        return Err(Error::new("show the layers to a VM", "they do not fit its window"));
    }
    Ok(layout.places.into_iter().zip(files).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn layers_lie_apart_on_pages_in_the_smallest_class(sizes in prop::collection::vec(0..1_u64 << 28, 0..500)) {
            let layout = lay_out(sizes.iter().copied()).unwrap();
            let mut end = 0;
            for (place, size) in layout.places.iter().zip(sizes) {
                prop_assert!(place.offset >= end && place.offset % 4096 == 0 && place.bytes >= size);
                end = place.offset + place.bytes;
            }
            prop_assert!(end <= layout.window_bytes);
            prop_assert!(layout.window_bytes == MIN_BYTES || end > layout.window_bytes / 2);
        }
    }

    #[test]
    fn too_much_is_refused() {
        assert_eq!(lay_out([MAX_BYTES]).unwrap().window_bytes, MAX_BYTES);
        for sizes in [[MAX_BYTES, 1], [u64::MAX, 0], [1 << 63, 1 << 63]] {
            assert!(lay_out(sizes).is_err());
        }
    }
}
