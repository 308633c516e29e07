//! CRIU's images, whose contents a sandbox chooses.
#![no_main]

use dsec_container::checkpoint::CriuImage;

libfuzzer_sys::fuzz_target!(init: dsec_fuzz::sow(seeds()), |input: &[u8]| {
    let Ok(image) = CriuImage::parse(input) else { return };
    assert_eq!(CriuImage::parse(&image.to_bytes()).ok(), Some(image));
});

fn seeds() -> [Vec<u8>; 1] {
    [b"\x19\x43\x56\x54kind\x0b\0\0\0\x08\x01\x1a\x02\x38\x07\x25four".to_vec()]
}
