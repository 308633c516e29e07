//! `dsec doctor`: what a node [requires](crate::requirements), and what else it can use. It changes nothing.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use dsec_container::{apparmor, checkpoint};
use dsec_linux::core_scheduling::{self, Support};
use dsec_linux::process::SingleThreaded;
use serde_json::json;

use crate::requirements::{self, Check, present, sysctl, version_of};
use crate::{output, vm_trial};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// In place of the checks: boot, snapshot, restore and fork a microVM, and print the times
    #[arg(long)]
    pub vm: bool,
    /// The vmlinux for that, as `make kernel` builds it
    #[arg(long, value_name = "FILE", requires = "vm", default_value = ".cache/kernel/vmlinux")]
    kernel: PathBuf,
    /// Where KVM does not work, try it under QEMU's emulation
    #[arg(long, requires = "vm")]
    allow_emulation: bool,
}

/// The name, the verdict, what was found, and the fix if one is needed.
fn cells(check: &Check) -> [String; 4] {
    let (status, detail, fix) = match &check.found {
        Ok(detail) => ("ok", detail.clone(), ""),
        Err(error) => {
            (if check.required { "missing" } else { "low" }, format!("{error:#}"), check.fix.as_str())
        }
    };
    [check.name.into(), status.into(), detail, fix.into()]
}

pub async fn try_vm(args: Args) -> Result<()> {
    vm_trial::run(&args.kernel, args.allow_emulation, args.json).await
}

/// Exits with 1 if a node cannot run here.
pub fn run(alone: SingleThreaded, args: &Args) -> Result<u8> {
    let mut checks = requirements::checks(alone);
    checks.extend(wishes());
    let rows = checks.iter().map(cells);
    if args.json {
        output::json(rows.map(|[check, status, detail, fix]| json!({ "check": check, "status": status, "detail": detail, "fix": fix })))?;
    } else {
        output::table(["CHECK", "STATUS", "DETAIL", "FIX"], rows)?;
    }
    Ok(checks.iter().any(|check| check.lack().is_some()).into())
}

fn wishes() -> Vec<Check> {
    let (mut checks, wish) = (Vec::new(), Check::wish);
    // All sandboxes count against these together. Past the second, new pipes are small.
    for (name, enough) in
        [("kernel.pid_max", 131_072), ("fs.pipe-user-pages-soft", 1_048_576), ("kernel.pty.max", 16_384)]
    {
        let fix = format!("sysctl {name}={enough}");
        checks.push(match sysctl(name) {
            Ok(value) => Check::limit(name, Some(value).filter(|value| *value > 0), 0, enough, &fix),
            Err(error) => wish(name, Err(error), &fix),
        });
    }
    checks.extend([
        wish("swap", swap(), "set memory.swap_size_mb in the node's configuration, or add swap to the host"),
        wish("memory pressure", pressure(), "boot with psi=1"),
        wish("core scheduling", cookies(), "use a kernel with CONFIG_SCHED_CORE, or turn SMT off"),
    ]);
    if rustix::process::geteuid().is_root() {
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
