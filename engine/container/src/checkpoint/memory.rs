//! Folders in memory, as tars. A child copies each as the sandbox's root, so no link in one leads anywhere else.

use std::fs::File;
use std::io::BufReader;
use std::os::fd::AsFd;
use std::path::Path;

use dsec_archive::{Detail, Placement};
use dsec_linux::namespace::{self, Kind};
use dsec_linux::process::{Fork, SingleThreaded};
use dsec_linux::{Context, Result, credentials};
use rustix::process::PidfdFlags;

use super::hard_links;
use super::helper::{Job, reap};

/// They are mounts of their own.
const IN_DEV: [&str; 4] = ["/dev/pts", "/dev/dsec", "/dev/node", "/dev/shm"];

pub fn save(alone: SingleThreaded, job: &Job) -> Result<()> {
    (0..).zip(&job.memory_folders).try_for_each(|(number, folder)| {
        let tar = File::create(job.state.join(name(number))).step("make a checkpoint's file")?;
        as_root_inside(alone, job, false, || {
            dsec_archive::pack_except(Path::new(folder), &IN_DEV, Detail::All, &tar)
                .step(format_args!("save {folder:.256}"))
        })
    })
}

/// Also joins the hard links of a checkpoint from the store.
pub fn restore(alone: SingleThreaded, job: &Job) -> Result<()> {
    if job.has_parted_links {
        let list = File::open(job.state.join(hard_links::LIST)).step("open a checkpoint's file")?;
        as_root_inside(alone, job, false, || hard_links::restore(&list).step("restore hard links"))?;
    }
    (0..).zip(&job.memory_folders).try_for_each(|(number, folder)| {
        let tar = File::open(job.state.join(name(number))).step("open a checkpoint's file")?;
        as_root_inside(alone, job, true, || {
            dsec_archive::install(BufReader::new(&tar), Path::new(folder), Placement::At)
                .step(format_args!("restore {folder:.256}"))
        })
    })
}

fn name(number: u32) -> String {
    format!("memory-{number}.tar")
}

/// If it `is_charged`, what it writes counts against the sandbox's memory limit.
fn as_root_inside(
    alone: SingleThreaded,
    job: &Job,
    is_charged: bool,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let cgroups = job.containers.cgroups.sandbox(&job.sandbox);
    let cgroup = is_charged.then(|| File::open(&cgroups.unified)).transpose().step("open a cgroup")?;
    let agent = rustix::process::pidfd_open(job.agent(), PidfdFlags::empty()).step("find the agent")?;
    let child = alone.hold(Fork { cgroup: cgroup.as_ref().map(AsFd::as_fd), ..Fork::PLAIN }, |_| {
        if is_charged {
            cgroups.join_legacy()?;
        }
        credentials::set_groups(&[])?;
        namespace::enter(agent.as_fd(), Kind::USER | Kind::MOUNT)?;
        credentials::become_user(0, 0, &[], credentials::CapabilitySet::SYS_ADMIN)?;
        work()
    })?;
    let pid = child.pid;
    child.release().and_then(|()| child.outcome()).and(reap(pid))
}
