//! The web page as `build.rs` has bundled it. Only the `dsec` binary depends on this crate, so a change to the page
//! compiles nothing else anew.

/// Each file's name and content. There are none if the build had no npm.
pub static FILES: &[(&str, &[u8])] = &include!(concat!(env!("OUT_DIR"), "/files.rs"));
