//! A sandbox's cgroups as its agent has them: descriptors, with no path in the sandbox's file tree.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::process::Pid;

use super::oom::{Counts, Ledger, OutOfMemory};
use crate::namespace::Kinds;
use crate::process::{Fork, Forked, SingleThreaded};
use crate::spawn::{Borrower, Spawn};
use crate::{Context, Error, Result, machine};

/// How many used cgroups are looked at before a new one is made. Those with services in them stay busy.
const REUSE_ATTEMPTS: usize = 4;

#[derive(Debug)]
pub struct Delegate {
    directory: OwnedFd,
    controllers: Arc<Mutex<Controllers>>,
    pool: RefCell<Pool>,
}

/// The files of the sandbox's limits, and what has been read from them.
#[derive(Debug, Default)]
struct Controllers {
    /// The first counts kills for memory. On version 1 there follow: an eventfd that counts the shortages of memory in
    /// the sandbox and above it, one that counts only those above it, `pids.events`, and the `tasks` file of each
    /// hierarchy.
    files: Vec<OwnedFd>,
    /// What has been read from the two eventfds.
    notified: [u64; 2],
    ledger: Ledger,
    /// On version 2, once it has been read.
    pids_events: Option<OwnedFd>,
    /// How often the pid limit has refused [`Delegate::fork`], which then went round it.
    own_refused_forks: u64,
}

#[derive(Debug, Default)]
struct Pool {
    made: u64,
    /// Reusing a cgroup costs a seventh of making one.
    used: VecDeque<u64>,
    /// Some kernels kill whatever is later born into a cgroup that was once killed, so these are only removed.
    killed: Vec<u64>,
}

/// The cgroup of one command and of all that it starts.
#[derive(Debug)]
pub struct Command {
    number: u64,
    directory: OwnedFd,
    /// By earlier commands.
    cpu_before: Duration,
}

impl Delegate {
    pub fn from_descriptors(mut fds: impl Iterator<Item = OwnedFd>) -> Result<Self> {
        let (directory, files): (_, Vec<_>) = (fds.next(), fds.collect());
        let directory = directory.filter(|_| !files.is_empty());
        let directory = directory
            .ok_or_else(|| Error::new("take over a sandbox's cgroups", "descriptors are missing"))?;
        let controllers = Mutex::new(Controllers { files, ..Controllers::default() }).into();
        Ok(Self { directory, controllers, pool: RefCell::default() })
    }

    /// The same for a cgroup beneath it, which has the same limits.
    pub fn beneath(&self, directory: OwnedFd) -> Self {
        Self { directory, controllers: self.controllers.clone(), pool: RefCell::default() }
    }

    pub fn directory(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }

    /// Gives up the files of its limits. Nothing else may be called until they are put back.
    pub fn take_files(&self) -> Vec<OwnedFd> {
        let controllers = &mut *self.controllers();
        controllers.pids_events = None;
        std::mem::take(&mut controllers.files)
    }

    /// With `are_new`, they are of other cgroups, which have counted nothing yet.
    pub fn put_back_files(&self, files: Vec<OwnedFd>, are_new: bool) {
        let mut controllers = self.controllers();
        if are_new {
            *controllers = Controllers::default();
        }
        controllers.files = files;
    }

    fn controllers(&self) -> MutexGuard<'_, Controllers> {
        self.controllers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An empty cgroup, to be given back with [`Self::release`].
    pub fn acquire(&self) -> Result<Command> {
        let pool = &mut *self.pool.borrow_mut();
        pool.killed.retain(|number| {
            rustix::fs::unlinkat(&self.directory, number.to_string(), AtFlags::REMOVEDIR).is_err()
        });
        for _ in 0..pool.used.len().min(REUSE_ATTEMPTS) {
            let command = match self.open(pool.used[0]) {
                // The real root of a VM can remove it.
                Err(error) if error.errno() == Some(rustix::io::Errno::NOENT) => {
                    pool.used.pop_front();
                    continue;
                }
                opened => opened?,
            };
            if command.is_empty()? {
                pool.used.pop_front();
                return Ok(Command { cpu_before: command.cpu_used()?, ..command });
            }
            pool.used.rotate_left(1);
        }
        pool.made += 1;
        rustix::fs::mkdirat(&self.directory, pool.made.to_string(), Mode::from_raw_mode(0o755))
            .step("create a cgroup")?;
        self.open(pool.made)
    }

    pub fn release(&self, command: &Command, was_killed: bool) {
        let mut pool = self.pool.borrow_mut();
        if was_killed { pool.killed.push(command.number) } else { pool.used.push_front(command.number) }
    }

    /// Forks into `command`'s cgroup and under the sandbox's limits. The child is told if that failed.
    pub fn fork(
        &self,
        alone: SingleThreaded,
        command: &Command,
        child: impl Fn(Forked, Result<()>) -> u8,
    ) -> io::Result<Pid> {
        let born_inside = Fork { cgroup: Some(command.directory.as_fd()), ..Fork::PLAIN };
        match alone.fork(born_inside, |forked| child(forked, self.finish_joining())) {
            // The pid limit refuses a birth but not a move, and a full sandbox must still take commands.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.excuse_refused_fork();
                alone.fork(Fork::PLAIN, |forked| {
                    child(forked, command.write("cgroup.procs", b"0").and_then(|()| self.finish_joining()))
                })
            }
            outcome => outcome,
        }
    }

    /// The same as a [`Spawn`]. If the pid limit refuses that, call [`Self::excuse_refused_fork`].
    ///
    /// # Safety
    /// As for [`Spawn::start`].
    pub unsafe fn spawn(&self, command: &Command, work: impl Fn(&Borrower) + 'static) -> io::Result<Spawn> {
        let tasks: Vec<_> = self.controllers().tasks().iter().map(AsRawFd::as_raw_fd).collect();
        let child = move |borrower: &Borrower| {
            // SAFETY: the child has the descriptors that were open at its start.
            if join(tasks.iter().map(|fd| unsafe { BorrowedFd::borrow_raw(*fd) })).is_ok() {
                work(borrower);
            }
        };
        // SAFETY: `join` only makes system calls, and the caller vouches for `work`.
        unsafe { Spawn::start(command.directory.as_fd(), child) }
    }

    /// For one of the caller's own, which is then not counted as the workload's.
    pub fn excuse_refused_fork(&self) {
        self.controllers().own_refused_forks += 1;
    }

    fn finish_joining(&self) -> Result<()> {
        join(self.controllers().tasks().iter().map(AsFd::as_fd)).step("join a cgroup")
    }

    /// Call it whenever a verdict may depend on it. The more often that is, the sooner an old shortage is written off.
    pub fn out_of_memory(&self) -> Result<OutOfMemory> {
        let Controllers { files, notified, ledger, .. } = &mut *self.controllers();
        // The kernel records a shortage before it kills, so the kills are read first.
        let kills = counter(&files[0], "oom_kill ")?;
        if kills == 0 || machine::is_claimed() {
            return Ok(OutOfMemory { kills, by_host: false });
        }
        let (own_shortages, shared_shortages) = match &files[..] {
            [_, all, shared, ..] => {
                // The cgroups above are told of their own shortages first.
                *notified = [notified[0] + take_count(all)?, notified[1] + take_count(shared)?];
                (notified[0].saturating_sub(notified[1]), notified[1])
            }
            _ => (counter(&files[0], "oom ")?, 0),
        };
        Ok(ledger.update(Counts { kills, own_shortages, shared_shortages }, files.len() > 1, Instant::now()))
    }

    /// How often the pid limit has refused the workload a process or a thread.
    pub fn refused_forks(&self) -> Result<u64> {
        let Controllers { files, pids_events, own_refused_forks, .. } = &mut *self.controllers();
        let events = match (files.get(3), pids_events) {
            (Some(events), _) => events,
            (None, Some(events)) => events,
            (None, unopened) => {
                let opened =
                    rustix::fs::openat(&self.directory, "pids.events", OFlags::CLOEXEC, Mode::empty());
                unopened.insert(opened.step("open pids.events")?)
            }
        };
        Ok(counter(events, "max ")?.saturating_sub(*own_refused_forks))
    }

    fn open(&self, number: u64) -> Result<Command> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory = rustix::fs::openat(&self.directory, number.to_string(), flags, Mode::empty());
        Ok(Command { number, directory: directory.step("open a cgroup")?, cpu_before: Duration::ZERO })
    }
}

impl Controllers {
    fn tasks(&self) -> &[OwnedFd] {
        self.files.get(4..).unwrap_or_default()
    }
}

/// For a new process, which is in its cgroup of version 2 already.
fn join<'a>(mut tasks: impl Iterator<Item = BorrowedFd<'a>>) -> rustix::io::Result<()> {
    // Through `tasks`, a thread moves itself without the system-wide lock that `cgroup.procs` takes.
    tasks.try_for_each(|tasks| rustix::io::write(tasks, b"0").map(drop))?;
    if machine::is_claimed() {
        return Ok(());
    }
    // Runtimes that size themselves by their cgroup then look in /sys/fs/cgroup, and find the limits.
    // SAFETY: this flag leaves the table of descriptors alone.
    unsafe { rustix::thread::unshare_unsafe(Kinds::NEWCGROUP) }
}

impl Command {
    /// Kills every process in it, those that are being forked too.
    pub fn kill(&self) -> Result<()> {
        self.write("cgroup.kill", b"1")
    }

    pub fn cpu_used(&self) -> Result<Duration> {
        Ok(cpu_used(self.open("cpu.stat", OFlags::RDONLY)?)?.saturating_sub(self.cpu_before))
    }

    pub fn processes(&self) -> Result<Vec<Pid>> {
        self.list("cgroup.procs")
    }

    pub fn threads(&self) -> Result<Vec<Pid>> {
        self.list("cgroup.threads")
    }

    fn list(&self, file: &str) -> Result<Vec<Pid>> {
        let listed = io::read_to_string(std::fs::File::from(self.open(file, OFlags::RDONLY)?));
        Ok(listed
            .step("list a cgroup")?
            .lines()
            .filter_map(|line| Pid::from_raw(line.parse().ok()?))
            .collect())
    }

    pub fn is_empty(&self) -> Result<bool> {
        let events = self.open("cgroup.events", OFlags::RDONLY)?;
        Ok(counter(events, "populated ")? == 0)
    }

    fn write(&self, file: &str, value: &[u8]) -> Result<()> {
        rustix::io::write(self.open(file, OFlags::WRONLY)?, value)
            .map(drop)
            .step(format_args!("write {file}"))
    }

    fn open(&self, file: &str, flags: OFlags) -> Result<OwnedFd> {
        rustix::fs::openat(&self.directory, file, flags | OFlags::CLOEXEC, Mode::empty())
            .step(format_args!("open {file}"))
    }
}

/// From a cgroup's `cpu.stat`.
pub fn cpu_used(stat: impl AsFd) -> Result<Duration> {
    counter(stat, "usage_usec ").map(Duration::from_micros)
}

fn take_count(eventfd: &OwnedFd) -> Result<u64> {
    let mut count = [0; 8];
    match rustix::io::read(eventfd, &mut count) {
        Ok(_) | Err(rustix::io::Errno::AGAIN) => Ok(u64::from_ne_bytes(count)),
        Err(errno) => Err(errno).step("read an eventfd"),
    }
}

/// The number that follows `prefix` at the start of a line.
pub(super) fn counter(file: impl AsFd, prefix: &str) -> Result<u64> {
    let mut buffer = [0; 512];
    let length = rustix::io::pread(file, &mut buffer, 0).step("read cgroup counters")?;
    let found = String::from_utf8_lossy(&buffer[..length])
        .lines()
        .find_map(|line| line.strip_prefix(prefix)?.parse().ok());
    found.ok_or_else(|| Error::new("read cgroup counters", format!("{prefix}is missing")))
}
