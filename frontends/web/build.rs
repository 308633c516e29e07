//! Bundles the page with npm, in a copy of its source. Without npm or its registry, dsec is built without the page.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const MANIFESTS: [&str; 4] = [".npmrc", "package.json", "package-lock.json", "tsconfig.json"];

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    for input in MANIFESTS.into_iter().chain(["src"]) {
        println!("cargo::rerun-if-changed={input}");
    }
    let entries = match install(&out) {
        Ok(()) => bundle(&out)?,
        Err(error) => {
            println!("cargo::warning=dsec will have no web page, which needs Node.js and npm: {error}");
            try_again(&error, &out);
            String::new()
        }
    };
    fs::write(out.join("files.rs"), format!("[{entries}]"))
}

fn install(out: &Path) -> io::Result<()> {
    for name in MANIFESTS {
        fs::copy(name, out.join(name))?;
    }
    let (lock, installed) = (fs::read("package-lock.json")?, out.join("node_modules/.installed"));
    if fs::read(&installed).is_ok_and(|known| known == lock) {
        return Ok(());
    }
    // A machine with no network should not wait through npm's minutes of retries.
    npm(
        out,
        &["ci", "--omit=dev", "--prefer-offline", "--fetch-retries=1", "--fetch-retry-mintimeout=1000"],
    )?;
    fs::write(installed, lock)
}

/// Gives the entries of `FILES`.
fn bundle(out: &Path) -> io::Result<String> {
    for stale in ["src", "dist"].map(|name| out.join(name)).iter().filter(|path| path.exists()) {
        fs::remove_dir_all(stale)?;
    }
    copy_folder(Path::new("src"), &out.join("src"))?;
    npm(out, &["run", "bundle"])?;
    let mut entries = Vec::new();
    for file in fs::read_dir(out.join("dist"))? {
        let file = file?;
        entries.push(format!("({:?}, include_bytes!({:?}))", file.file_name(), file.path()));
    }
    entries.sort();
    Ok(entries.join(", "))
}

/// Has Cargo run this again once npm may be there, or else at the next build.
fn try_again(error: &io::Error, out: &Path) {
    let watched = if error.kind() == io::ErrorKind::NotFound {
        println!("cargo::rerun-if-env-changed=PATH");
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).filter(|folder| folder.is_dir()).collect()
    } else {
        vec![out.join("no such file")]
    };
    watched.iter().for_each(|path| println!("cargo::rerun-if-changed={}", path.display()));
}

fn npm(folder: &Path, arguments: &[&str]) -> io::Result<()> {
    let output = Command::new("npm").args(arguments).current_dir(folder).output()?;
    if output.status.success() {
        return Ok(());
    }
    let complaint = String::from_utf8_lossy(&output.stderr).replace('\n', " ");
    Err(io::Error::other(format!("`npm {}` failed: {complaint}", arguments.join(" "))))
}

fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() { copy_folder(&from, &to)? } else { fs::copy(&from, &to).map(drop)? }
    }
    Ok(())
}
