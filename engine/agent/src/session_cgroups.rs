//! Tells what a session's command has started from what earlier ones left running.
//!
//! All are born in the shell's cgroup. So whatever is still there when a command begins is moved out, and
//! all that is there later is that command's. A move takes milliseconds, but most commands leave nothing.

use std::cell::{Cell, OnceCell};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use dsec_linux::cgroup::{self, Delegate};
use dsec_linux::thread;
use dsec_proto::{Fault, Result};
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::Pid;

use crate::clock;
use crate::process::KILL_TIMEOUT;

/// The cgroup that holds all the others of sessions.
const PARENT: &str = "sessions";

/// The cgroup of the services that sessions have started.
const SERVICES: &str = "services";

/// A process that has been moved forks in its new cgroup, so each pass finds only those born during the last.
const MAX_PASSES: usize = 32;

#[derive(Debug)]
pub struct SessionCgroups {
    sandbox: &'static Delegate,
    made: OnceCell<Delegate>,
    killed: Cell<u64>,
}

/// The processes that share a shell's cgroup.
#[derive(Debug)]
pub struct ShellCgroup {
    shell: Pid,
    name: String,
    cpu_stat: File,
}

/// A cgroup whose processes have been killed.
#[derive(Debug)]
pub struct Killed(String);

impl ShellCgroup {
    pub fn shell(&self) -> Pid {
        self.shell
    }

    /// With that of earlier commands.
    pub fn cpu_used(&self) -> Duration {
        cgroup::cpu_used(&self.cpu_stat).unwrap_or_default()
    }
}

impl SessionCgroups {
    pub fn new(sandbox: &'static Delegate) -> Self {
        Self { sandbox, made: OnceCell::new(), killed: Cell::new(0) }
    }

    /// Where shells get their cgroups. A move takes a right on the parent of both cgroups, which the agent has only on
    /// one that it has made.
    pub fn delegate(&self) -> io::Result<&Delegate> {
        if let Some(made) = self.made.get() {
            return Ok(made);
        }
        let sandbox = self.sandbox.directory();
        ensure_exists(sandbox, PARENT)?;
        let parent = fs::openat(sandbox, PARENT, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(self.made.get_or_init(|| self.sandbox.beneath(parent)))
    }

    pub fn of_shell(&self, shell: Pid) -> io::Result<ShellCgroup> {
        let cgroups = std::fs::read_to_string(format!("/proc/{}/cgroup", shell.as_raw_pid()))?;
        let name = cgroups.lines().find_map(|line| line.strip_prefix("0::")?.rsplit('/').next());
        let name = name.ok_or(io::ErrorKind::NotFound)?.to_owned();
        Ok(ShellCgroup { shell, cpu_stat: self.open(&name, "cpu.stat", OFlags::RDONLY)?, name })
    }

    /// Of the largest that is there now.
    pub fn peak_rss_bytes(&self, group: &ShellCgroup) -> u64 {
        thread::peak_rss_bytes(self.children(group))
    }

    /// Its processes other than the shell.
    pub fn children(&self, group: &ShellCgroup) -> Vec<Pid> {
        self.list(group).into_iter().flatten().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
    }

    /// With the shell's. `None` while they are frozen, which looks like sleep.
    pub fn threads(&self, group: &ShellCgroup) -> Option<Vec<Pid>> {
        let read = |file| self.open(&group.name, file, OFlags::RDONLY).and_then(io::read_to_string).ok();
        read("cgroup.events").filter(|events| !events.contains("frozen 1"))?;
        let threads = read("cgroup.threads")?;
        Some(threads.lines().filter_map(|thread| Pid::from_raw(thread.parse().ok()?)).collect())
    }

    pub fn has_any(&self, group: &ShellCgroup) -> Result<bool> {
        self.list(group).map(|pids| !pids.is_empty()).map_err(Fault::internal)
    }

    /// Puts them out of the reach of [`Self::kill`], and of a kill of the shell's own cgroup.
    pub fn spare(&self, group: &ShellCgroup) -> Result<()> {
        if self.has_any(group)? { self.move_to(SERVICES, group).map_err(Fault::internal) } else { Ok(()) }
    }

    /// Kills them all at once. One by one, a subshell could see its child die and go on to its next command.
    pub fn kill(&self, group: &ShellCgroup) -> Result<Killed> {
        self.killed.update(|count| count + 1);
        let name = format!("killed-{}", self.killed.get());
        let kill = || self.open(&name, "cgroup.kill", OFlags::WRONLY)?.write_all(b"1");
        self.move_to(&name, group).and_then(|()| kill()).map_err(Fault::internal)?;
        Ok(Killed(name))
    }

    /// Waits until none of them is left to change a file after the result.
    pub async fn remove_when_empty(&self, killed: Vec<Killed>) {
        let Some(parent) = self.made.get().map(Delegate::directory) else { return };
        let deadline = clock::now() + KILL_TIMEOUT;
        for Killed(name) in killed {
            while fs::unlinkat(parent, &name, AtFlags::REMOVEDIR) == Err(Errno::BUSY)
                && clock::now() < deadline
            {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
    }

    fn move_to(&self, cgroup: &str, group: &ShellCgroup) -> io::Result<()> {
        ensure_exists(self.delegate()?.directory(), cgroup)?;
        let members = self.open(cgroup, "cgroup.procs", OFlags::WRONLY)?;
        for _ in 0..MAX_PASSES {
            let pids = self.list(group)?;
            if pids.is_empty() {
                break;
            }
            for pid in pids {
                match rustix::io::write(&members, pid.as_bytes()) {
                    Ok(_) | Err(Errno::SRCH) => {}
                    Err(errno) => return Err(errno.into()),
                }
            }
        }
        Ok(())
    }

    fn list(&self, group: &ShellCgroup) -> io::Result<Vec<String>> {
        let members = io::read_to_string(self.open(&group.name, "cgroup.procs", OFlags::RDONLY)?)?;
        // A process that has just been reaped shows as 0, which when written would mean the agent itself.
        let is_other =
            |pid: &&str| pid.parse().is_ok_and(|pid: i32| pid > 0 && pid != group.shell.as_raw_pid());
        Ok(members.lines().filter(is_other).map(str::to_owned).collect())
    }

    fn open(&self, cgroup: &str, file: &str, flags: OFlags) -> io::Result<File> {
        Ok(fs::openat(
            self.delegate()?.directory(),
            format!("{cgroup}/{file}"),
            flags | OFlags::CLOEXEC,
            Mode::empty(),
        )?
        .into())
    }
}

fn ensure_exists(parent: impl AsFd, cgroup: &str) -> io::Result<()> {
    match fs::mkdirat(parent, cgroup, Mode::from_raw_mode(0o755)) {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}
