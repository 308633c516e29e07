//! Builds the agent as a static program, for `dsec` to embed.
//!
//! It takes a Cargo of its own, since static linking is a setting of a whole build.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Not position-independent: relocations would dirty pages in every sandbox.
const RUSTFLAGS: [&str; 2] = ["-Ctarget-feature=+crt-static", "-Crelocation-model=static"];

fn main() {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("Cargo sets {name}"));
    let workspace = Path::new(&variable("CARGO_MANIFEST_DIR")).join("..");
    let target = variable("TARGET");
    let target_dir = PathBuf::from(env::var("DSEC_AGENT_TARGET_DIR").unwrap_or_else(|_| variable("OUT_DIR")));

    let status = Command::new(variable("CARGO"))
        .current_dir(&workspace)
        .args(["build", "--package=dsec-agent", "--profile=agent", "--target", &target, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f"))
        // Sharing the outer build's folder would wait for its lock, and under clippy nothing would be linked.
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status();
    assert!(status.expect("cargo runs").success(), "the agent did not build");

    println!("cargo::rustc-env=DSEC_AGENT={}", target_dir.join(target).join("agent/dsec-agent").display());
    let crates =
        ["engine/agent", "engine/archive/src", "engine/linux/src", "engine/sandbox/src", "proto/src"];
    for input in crates.into_iter().chain(["Cargo.lock", "Cargo.toml"]) {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }
}
