//! Orders the code of the static agent. Other builds may use a linker that takes no script.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=src/child.ld");
    let features = env::var("CARGO_CFG_TARGET_FEATURE").unwrap_or_default();
    if features.split(',').any(|feature| feature == "crt-static") {
        let folder = env::var("CARGO_MANIFEST_DIR").expect("Cargo sets CARGO_MANIFEST_DIR");
        println!("cargo::rustc-link-arg-bins=-T{folder}/src/child.ld");
    }
}
