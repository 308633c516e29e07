//! What a node needs of its host. `dsec serve` refuses to start without it, and `dsec doctor` shows it.
//!
//! Where it can, a check tries a feature instead of reading about it. None changes anything, and all of them together
//! take milliseconds.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use dsec_linux::cgroup::Paths;
use dsec_linux::mount::Filesystem;
use dsec_linux::namespace::{self, Kinds};
use dsec_linux::process::SingleThreaded;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::scope::needs_scope;

/// It has all the interfaces that a node cannot do without, such as overlayfs's `lowerdir+`.
const OLDEST_KERNEL: [u32; 2] = [6, 8];
/// That of the lab.
const OLDEST_TESTED_KERNEL: [u32; 2] = [6, 12];

/// With the names that the sysctls `user.max_*_namespaces` have for them.
const NAMESPACES: [(&str, Kinds); 7] = [
    ("user", Kinds::NEWUSER),
    ("mnt", Kinds::NEWNS),
    ("pid", Kinds::NEWPID),
    ("net", Kinds::NEWNET),
    ("ipc", Kinds::NEWIPC),
    ("uts", Kinds::NEWUTS),
    ("cgroup", Kinds::NEWCGROUP),
];

pub struct Check {
    pub name: &'static str,
    /// Whether a node cannot run without it. Otherwise it only limits how many sandboxes fit, or what they get.
    pub required: bool,
    pub found: Result<String>,
    pub fix: String,
}

impl Check {
    fn need(name: &'static str, found: Result<String>, fix: &str) -> Self {
        Self { name, required: true, found, fix: fix.into() }
    }

    pub fn wish(name: &'static str, found: Result<String>, fix: &str) -> Self {
        Self { name, required: false, found, fix: fix.into() }
    }

    /// A limit, which `None` lifts. No node runs below `needed`, and a large one wants `enough`.
    pub fn limit(name: &'static str, value: Option<u64>, needed: u64, enough: u64, fix: &str) -> Self {
        match value {
            None => Self::wish(name, Ok("no limit".into()), fix),
            Some(value) if value < needed => {
                Self::need(name, Err(anyhow!("the limit is {value}, and a node needs {needed}")), fix)
            }
            Some(value) if value < enough => {
                Self::wish(name, Err(anyhow!("{value} is few for thousands of sandboxes")), fix)
            }
            Some(value) => Self::wish(name, Ok(value.to_string()), fix),
        }
    }

    /// Why no node can run, if that is what it found.
    pub fn lack(&self) -> Option<&anyhow::Error> {
        self.found.as_ref().err().filter(|_| self.required)
    }
}

/// Fails with all that the host lacks for a node on `root`.
pub fn ensure_met(alone: SingleThreaded, root: &Path) -> Result<()> {
    // To adopt sandboxes a node needs less, such as no cgroup of its own, and they would be lost if it gave up.
    if dsec_container::host::live_scratch_bytes(root).is_some() {
        return Ok(());
    }
    let describe =
        |check: &Check| Some(format!("\n  {}: {:#}\n    fix: {}", check.name, check.lack()?, check.fix));
    let lacks: String = checks(alone).iter().filter_map(describe).collect();
    ensure!(lacks.is_empty(), "this host cannot run a node:{lacks}");
    Ok(())
}

pub fn checks(alone: SingleThreaded) -> Vec<Check> {
    let mut checks = vec![
        Check::need("root", root(), "use sudo, and no rootless or unprivileged container"),
        Check::need(
            "kernel",
            kernel(&rustix::system::uname().release().to_string_lossy()),
            "on Debian 12 install linux-image-6.12-amd64, on Ubuntu 22.04 linux-generic-hwe-22.04",
        ),
        Check::need(
            "io_uring",
            io_uring(),
            "sysctl kernel.io_uring_disabled=0; in a container, run it privileged",
        ),
        Check::need(
            "cgroups",
            cgroups(),
            "give the node a cgroup to itself with cpu, memory and pids, as systemd's Delegate=yes does; \
             boot with systemd.unified_cgroup_hierarchy=1 and no cgroup_disable=; \
             in a container, mount the host's /sys/fs/cgroup",
        ),
    ];
    if rustix::process::geteuid().is_root() {
        let fix = "set each sysctl user.max_*_namespaces to 65536; in a container, run it privileged";
        checks.push(Check::need("namespaces", namespaces(alone), fix));
        checks.extend(["overlay", "erofs", "btrfs"].map(filesystem));
        let fix = |module| format!("modprobe {module}; in a container, mount the host's /dev");
        checks.extend([
            Check::need("loop devices", device("/dev/loop-control"), &fix("loop")),
            Check::need("fuse", device("/dev/fuse"), &fix("fuse")),
            Check::need("mkfs.btrfs", version_of("mkfs.btrfs"), "apt-get install btrfs-progs"),
        ]);
    }
    checks.extend([
        Check::limit(
            "open files",
            getrlimit(Resource::Nofile).maximum,
            256,
            16_384,
            "raise the hard limit, with `ulimit -Hn` or LimitNOFILE= in the node's unit",
        ),
        Check::limit(
            "tasks",
            Paths::of_this_process().ok().filter(|_| !needs_scope()).and_then(|own| own.task_limit()),
            64,
            131_072,
            "raise pids.max of the node's cgroup, with TasksMax= in its unit or the kubelet's podPidsLimit",
        ),
        Check::need(
            "file size",
            file_size(),
            "`ulimit -f unlimited`, or LimitFSIZE=infinity in the node's unit",
        ),
    ]);
    checks
}

fn root() -> Result<String> {
    ensure!(rustix::process::geteuid().is_root(), "no, so most checks are left out");
    let ids = fs::read_to_string("/proc/self/uid_map").context("/proc/self/uid_map")?;
    ensure!(ids.split_whitespace().eq(["0", "0", "4294967295"]), "only of a user namespace");
    Ok("yes".into())
}

fn kernel(release: &str) -> Result<String> {
    let version: Vec<u32> =
        release.split(|c: char| !c.is_ascii_digit()).map_while(|part| part.parse().ok()).collect();
    let is_before = |other: [u32; 2]| (version[..] < other[..]).then(|| format!("{}.{}", other[0], other[1]));
    if let Some(oldest) = is_before(OLDEST_KERNEL) {
        bail!("{release} is older than {oldest}");
    }
    let note =
        is_before(OLDEST_TESTED_KERNEL).map(|oldest| format!(", but dsec is untested before {oldest}"));
    Ok(format!("{release}{}", note.unwrap_or_default()))
}

fn io_uring() -> Result<String> {
    // SAFETY: the parameters are all zero, so they name no descriptor or memory.
    present(unsafe { rustix::io_uring::io_uring_setup(1, &mut Default::default()) })
}

fn cgroups() -> Result<String> {
    if needs_scope() {
        return Ok("version 2, in a scope from systemd".into());
    }
    let own = Paths::of_this_process()?;
    own.check_delegated()?;
    Ok(if own.legacy.is_some() { "limits on version 1, commands on version 2" } else { "version 2" }.into())
}

fn namespaces(alone: SingleThreaded) -> Result<String> {
    // The kernel's word for this is "No space left on device".
    for (name, _) in NAMESPACES {
        let name = format!("user.max_{name}_namespaces");
        ensure!(sysctl(&name).ok() != Some(0), "{name} is 0");
    }
    let kinds = NAMESPACES.into_iter().map(|(_, kind)| kind).collect();
    present(namespace::make(alone, kinds, |_| Ok(()), || Ok(())))
}

fn filesystem(kind: &'static str) -> Check {
    let mut fix =
        format!("modprobe {kind}; on Ubuntu's cloud kernels, install linux-modules-extra-$(uname -r) first");
    if kind == "btrfs" {
        fix += "; the kernels of RHEL and Rocky have none, so use another";
    }
    match Filesystem::new(kind) {
        Err(error) if error.errno() == Some(Errno::NODEV) => {
            Check::need(kind, Err(anyhow!("the kernel does not have it")), &fix)
        }
        Err(error) if error.errno() == Some(Errno::PERM) => {
            Check::need(kind, Err(error.into()), "in a container, run it privileged")
        }
        outcome => Check::need(kind, present(outcome), &fix),
    }
}

fn device(path: &str) -> Result<String> {
    present(fs::File::options().read(true).write(true).open(path)).context(path.to_owned())
}

/// The scratch disk is one file, and sandboxes would inherit the limit.
fn file_size() -> Result<String> {
    match getrlimit(Resource::Fsize).current {
        None => Ok("no limit".into()),
        Some(bytes) => bail!("files are limited to {bytes} bytes"),
    }
}

pub fn present<T>(probe: Result<T, impl Into<anyhow::Error>>) -> Result<String> {
    probe.map(|_| "present".into()).map_err(Into::into)
}

pub fn version_of(program: &str) -> Result<String> {
    let said = Command::new(program).arg("-V").output().context("it cannot be run")?;
    Ok(String::from_utf8_lossy(&[said.stdout, said.stderr].concat())
        .lines()
        .next()
        .unwrap_or_default()
        .into())
}

pub fn sysctl(name: &str) -> Result<u64> {
    Ok(fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")))?.trim().parse()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_too_old_or_untested_or_fine() {
        for release in
            ["5.15.167.4-microsoft-standard-WSL2", "5.14.0-503.el9.x86_64", "6.1.0-47-amd64", "6.7"]
        {
            assert_eq!(kernel(release).unwrap_err().to_string(), format!("{release} is older than 6.8"));
        }
        for release in ["6.8.0-45-generic", "6.11.0-1018-aws"] {
            assert_eq!(kernel(release).unwrap(), format!("{release}, but dsec is untested before 6.12"));
        }
        for release in ["6.12.43+deb13-amd64", "6.12-rc1", "7.0.0", "10.1"] {
            assert_eq!(kernel(release).unwrap(), release);
        }
    }
}
