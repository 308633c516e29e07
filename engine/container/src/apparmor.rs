//! AppArmor profiles, as a second guard on a sandbox's protected paths. Its agent's mounts are the first.
//!
//! The kernel keeps a profile until it is told otherwise, so each has a marker in `<root>/profiles`.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, Write};
use std::path::{Component, Path};
use std::process::Command;

use dsec_linux::{Context, Error, Result, unless_absent};
use rustix::fs::{Access, MemfdFlags};

use crate::Containers;

const MARKERS: &str = "profiles";
const LOAD: &str = "/sys/kernel/security/apparmor/.load";
const REMOVE: &str = "/sys/kernel/security/apparmor/.remove";

#[derive(Debug)]
pub struct Rule {
    pub path: String,
    pub is_readable: bool,
}

/// Whether the kernel has AppArmor, and takes profiles from here. Does not block.
pub fn is_present() -> bool {
    rustix::fs::access(LOAD, Access::WRITE_OK).is_ok()
}

pub fn has_parser() -> bool {
    matches!(compile(&source("dsec-probe", &[])), Ok(Some(_)))
}

impl Containers {
    /// Gives the profile's name, or nothing on a host without `apparmor_parser`.
    pub fn load_profile(&self, id: &str, rules: &[Rule]) -> Result<Option<String>> {
        let name = name(id);
        let Some(policy) = compile(&source(&name, rules))? else { return Ok(None) };
        let markers = self.root.join(MARKERS);
        fs::create_dir_all(&markers)
            .and_then(|()| File::create(markers.join(id)))
            .and_then(|_| tell_kernel(LOAD, &policy))
            .step("load an AppArmor profile")?;
        Ok(Some(name))
    }

    /// Does nothing if the sandbox has none.
    pub fn remove_profile(&self, id: &str) -> Result<()> {
        remove(&self.root, id)
    }
}

/// Removes the profiles of the node on `root`, but for those of the sandboxes that it is to `keep`.
pub(crate) fn remove_all(root: &Path, keep: impl Fn(&str) -> bool) -> Result<()> {
    let markers = fs::read_dir(root.join(MARKERS)).into_iter().flatten().flatten();
    let ids = markers.filter_map(|marker| marker.file_name().into_string().ok());
    ids.filter(|id| !keep(id)).map(|id| remove(root, &id)).fold(Ok(()), Result::and)
}

fn remove(root: &Path, id: &str) -> Result<()> {
    let marker = root.join(MARKERS).join(id);
    if !marker.exists() {
        return Ok(());
    }
    unless_absent(tell_kernel(REMOVE, name(id).as_bytes()))
        .and_then(|()| unless_absent(fs::remove_file(marker)))
        .step("remove an AppArmor profile")
}

fn name(id: &str) -> String {
    format!("dsec-{id}")
}

fn tell_kernel(file: &str, message: &[u8]) -> io::Result<()> {
    File::options().write(true).open(file)?.write_all(message)
}

/// Allows all that a sandbox without a profile can do.
fn source(name: &str, rules: &[Rule]) -> String {
    let mut text = format!("profile {name} flags=(attach_disconnected,mediate_deleted) {{\n");
    text += "  file, capability, network, unix, signal, ptrace,\n";
    for Rule { path, is_readable } in rules {
        // A rule on all of `/` would take in /dev and /proc, so that one is left to the mounts.
        if let Some(path) = Some(literal(Path::new(path))).filter(|path| !path.is_empty()) {
            let denied = if *is_readable { "wl" } else { "rwlkmx" };
            let _ = writeln!(text, "  audit deny \"{path}{{,/,/**}}\" {denied},");
        }
    }
    text + "}\n"
}

/// A pattern that matches this path alone, whatever is in it.
fn literal(path: &Path) -> String {
    let mut pattern = String::new();
    for name in path.components().filter(|part| matches!(part, Component::Normal(_))) {
        pattern.push('/');
        for &byte in name.as_os_str().as_encoded_bytes() {
            if byte.is_ascii_alphanumeric() {
                pattern.push(byte.into());
            } else {
                let _ = write!(pattern, "\\x{byte:02x}");
            }
        }
    }
    pattern
}

/// The parser does not load it, so that one which outlives its engine leaves nothing behind.
fn compile(source: &str) -> Result<Option<Vec<u8>>> {
    let run = || {
        let mut input = File::from(rustix::fs::memfd_create(c"profile", MemfdFlags::CLOEXEC)?);
        input.write_all(source.as_bytes()).and_then(|()| input.rewind())?;
        let mut search = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
        search.push(":/usr/sbin:/sbin");
        let options = ["--stdout", "--skip-cache", "--quiet", "--jobs=1"];
        Command::new("apparmor_parser").args(options).env("PATH", search).stdin(input).output()
    };
    match run() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Ok(output) if !output.status.success() => {
            Err(Error::new("compile an AppArmor profile", String::from_utf8_lossy(&output.stderr).trim()))
        }
        outcome => outcome.map(|output| Some(output.stdout)).step("run apparmor_parser"),
    }
}
