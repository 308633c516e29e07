//! `dsec doctor`. Where it can, it tries a feature instead of reading about it, and it changes nothing.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use dsec_container::{apparmor, checkpoint};
use dsec_linux::cgroup::Paths;
use dsec_linux::core_scheduling::{self, Support};
use dsec_linux::mount::Filesystem;
use dsec_linux::namespace::{self, Kinds};
use dsec_linux::process::SingleThreaded;
use rustix::process::Resource;
use serde_json::json;

use crate::output;
use crate::serve::can_ask_systemd;

const OLDEST_KERNEL: [u32; 2] = [6, 8];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

struct Check {
    name: &'static str,
    /// Whether a node cannot run without it. Otherwise it only limits how many sandboxes fit, or what they get.
    required: bool,
    found: Result<String>,
    fix: String,
}

impl Check {
    /// The name, the verdict, what was found, and the fix if one is needed.
    fn cells(&self) -> [String; 4] {
        let (status, detail, fix) = match &self.found {
            Ok(detail) => ("ok", detail.clone(), ""),
            Err(error) => {
                (if self.required { "missing" } else { "low" }, format!("{error:#}"), self.fix.as_str())
            }
        };
        [self.name.into(), status.into(), detail, fix.into()]
    }
}

/// Exits with 1 if a node cannot run here.
pub fn run(alone: SingleThreaded, args: &Args) -> Result<u8> {
    let checks = checks(alone);
    let rows = checks.iter().map(Check::cells);
    if args.json {
        output::json(rows.map(|[check, status, detail, fix]| json!({ "check": check, "status": status, "detail": detail, "fix": fix })))?;
    } else {
        output::table(["CHECK", "STATUS", "DETAIL", "FIX"], rows)?;
    }
    Ok(checks.iter().any(|check| check.required && check.found.is_err()).into())
}

fn checks(alone: SingleThreaded) -> Vec<Check> {
    let need = |name, found, fix: &str| Check { name, required: true, found, fix: fix.into() };
    let is_root = rustix::process::geteuid().is_root();
    let mut checks = vec![
        need("root", is_root.then(|| "yes".into()).context("no, so most checks are left out"), "use sudo"),
        need(
            "kernel",
            kernel(),
            "install Linux 6.8 or later: on Debian 12 linux-image-6.12-amd64, on Ubuntu 22.04 linux-generic-hwe-22.04",
        ),
        need("io_uring", io_uring(), "sysctl kernel.io_uring_disabled=0; in a container, run it privileged"),
        need(
            "cgroups",
            cgroups(),
            "start the node in a cgroup of its own that has the cpu, memory and pids controllers",
        ),
    ];
    if is_root {
        let kinds = Kinds::NEWUSER
            | Kinds::NEWNS
            | Kinds::NEWPID
            | Kinds::NEWNET
            | Kinds::NEWIPC
            | Kinds::NEWUTS
            | Kinds::NEWCGROUP;
        let namespaces = namespace::make(alone, kinds, |_| Ok(()), || Ok(()));
        checks.push(need("namespaces", present(namespaces), "sysctl user.max_user_namespaces=65536"));
        for kind in ["overlay", "erofs", "btrfs"] {
            let fix = format!(
                "modprobe {kind}; on Ubuntu's cloud kernels, install linux-modules-extra-$(uname -r) first"
            );
            checks.push(need(kind, present(Filesystem::new(kind)), &fix));
        }
        checks.push(need("loop devices", present(fs::File::open("/dev/loop-control")), "modprobe loop"));
        let fuse = fs::File::options().read(true).write(true).open("/dev/fuse");
        checks.push(need("fuse", present(fuse), "modprobe fuse; in a container, pass /dev/fuse in"));
        checks.push(need("mkfs.btrfs", version_of("mkfs.btrfs"), "apt-get install btrfs-progs"));
    }

    let descriptors = rustix::process::getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let fix = "raise the hard limit, as with LimitNOFILE= in the node's unit".into();
    checks.push(Check { name: "open files", required: false, found: at_least(descriptors, 16_384), fix });
    // All sandboxes count against these together. Past the second, new pipes are small.
    for (name, enough) in
        [("kernel.pid_max", 131_072), ("fs.pipe-user-pages-soft", 1_048_576), ("kernel.pty.max", 16_384)]
    {
        let found = sysctl(name)
            .and_then(|value| if value == 0 { Ok("no limit".into()) } else { at_least(value, enough) });
        checks.push(Check { name, required: false, found, fix: format!("sysctl {name}={enough}") });
    }
    let wish = |name, found, fix: &str| Check { name, required: false, found, fix: fix.into() };
    checks.extend([
        wish("swap", swap(), "set memory.swap_size_mb in the node's configuration, or add swap to the host"),
        wish("memory pressure", pressure(), "boot with psi=1"),
        wish("core scheduling", cookies(), "use a kernel with CONFIG_SCHED_CORE, or turn SMT off"),
    ]);
    if is_root {
        let fix = "modprobe -a tun veth sch_ingress cls_bpf, and boot without ipv6.disable=1; until then no rule can allow anything";
        checks.push(wish("network", present(dsec_network::probe()), fix));
        let fix =
            "`make criu` builds one; until then a container's checkpoint works only while nothing runs in it";
        checks.push(wish("CRIU", criu(), fix));
        checks.push(wish("AppArmor", apparmor(), "apt-get install apparmor"));
        let fix = "for VMs, use a host with VT-x or AMD-V, or install qemu-system-x86 and serve with --allow-emulation";
        checks.push(wish("KVM", present(dsec_vmm::probe::kvm()), fix));
        checks.push(wish("mkfs.ext4", version_of("mkfs.ext4"), "for microVMs, apt-get install e2fsprogs"));
    }
    checks
}

fn swap() -> Result<String> {
    let size_mb = dsec_linux::swap::total_bytes().div_ceil(1 << 20);
    ensure!(size_mb > 0, "none, so a paused or idle sandbox gives up only its cached files");
    Ok(format!("{size_mb} MiB"))
}

fn criu() -> Result<String> {
    let (program, version) = checkpoint::find_criu()?;
    checkpoint::check_criu(&program, tempfile::tempdir()?.path())?;
    Ok(format!("{version}, at {}", program.display()))
}

fn apparmor() -> Result<String> {
    if !apparmor::is_present() {
        return Ok("not in this kernel, so mounts alone guard protected paths".into());
    }
    ensure!(apparmor::has_parser(), "apparmor_parser is missing, so mounts alone guard protected paths");
    Ok("present".into())
}

fn pressure() -> Result<String> {
    present(fs::read("/proc/pressure/memory")).context("admission goes by available memory alone")
}

fn cookies() -> Result<String> {
    match core_scheduling::support() {
        Support::Present => Ok("present".into()),
        Support::Needless => Ok("not needed, since each core has one hardware thread".into()),
        Support::Absent => {
            bail!("not in this kernel, so other work may share a latency-sensitive sandbox's core")
        }
    }
}

fn present<T>(probe: Result<T, impl Into<anyhow::Error>>) -> Result<String> {
    probe.map(|_| "present".into()).map_err(Into::into)
}

fn kernel() -> Result<String> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let version: Vec<u32> =
        release.split(|c: char| !c.is_ascii_digit()).map_while(|part| part.parse().ok()).collect();
    ensure!(version[..] >= OLDEST_KERNEL[..], "{release} is too old");
    Ok(release)
}

fn io_uring() -> Result<String> {
    // SAFETY: the parameters are all zero, so they name no descriptor or memory.
    present(unsafe { rustix::io_uring::io_uring_setup(1, &mut Default::default()) })
}

fn cgroups() -> Result<String> {
    let own = Paths::of_this_process()?;
    Ok(match own.check_delegated() {
        Ok(()) if own.legacy.is_some() => "limits on version 1, commands on version 2",
        Ok(()) => "version 2",
        Err(_) if can_ask_systemd() => "version 2, in a scope from systemd",
        Err(error) => return Err(error.into()),
    }
    .into())
}

fn version_of(program: &str) -> Result<String> {
    let said = Command::new(program).arg("-V").output()?;
    Ok(String::from_utf8_lossy(&[said.stdout, said.stderr].concat())
        .lines()
        .next()
        .unwrap_or_default()
        .into())
}

fn sysctl(name: &str) -> Result<u64> {
    Ok(fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")))?.trim().parse()?)
}

fn at_least(value: u64, enough: u64) -> Result<String> {
    ensure!(value >= enough, "{value} is few for thousands of sandboxes");
    Ok(value.to_string())
}
