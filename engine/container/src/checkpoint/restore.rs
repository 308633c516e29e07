//! Bringing a container's processes back.
//!
//! A container has been launched as usual on the checkpoint's files, so it has every guard. Its agent is only a
//! scaffold: it parks its descriptors and is killed. CRIU then restores the saved agent, with all its processes, in a
//! new pid namespace among the others. CRIU has no right on the host meanwhile. It runs in the sandbox's user
//! namespace, as the agent's user, under the system call filter and within the limits, and so passes all of those on.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use dsec_linux::cgroup::Restoring;
use dsec_linux::channel::Channel;
use dsec_linux::inject::Stopped;
use dsec_linux::mount::{Filesystem, INERT, Mount};
use dsec_linux::namespace::{self, Kind, Kinds, MountNamespace};
use dsec_linux::process::{self, Fork, Forked, SingleThreaded};
use dsec_linux::seccomp::Listener;
use dsec_linux::{Context, Error, Result, core_scheduling, credentials, unless_absent};
use dsec_sandbox::parking::{self, LISTENER, RESTORED, SESSIONS};
use dsec_sandbox::{ids, rootfs};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal};

use super::criu::{ANSWERED, Criu, FIRST_EXTRA, Inherited, Joined, Options, Work, own_path};
use super::dump::{NOTES, Notes};
use super::helper::{Failure, Job, Target, reap};
use super::images::{self, AGENTS_PROGRAM, Changes, is_nowhere};
use super::processes::Process;
use super::{ipc_limits, memory};

/// Any id of the sandbox but root's, so that no capability comes or goes with it.
const SOME_USER: u64 = 65_533;

/// Gives the restored agent.
pub fn run(alone: SingleThreaded, job: &Job, target: &Target, scaffold: OwnedFd) -> Result<i32, Failure> {
    let read = || std::io::Result::Ok(serde_json::from_slice(&fs::read(job.state.join(NOTES))?)?);
    let notes: Notes = read().step("read a checkpoint")?;
    let open = |kind| File::open(format!("/proc/{}/ns/{kind}", job.agent)).step("open a namespace");
    let (namespaces, mounts) =
        ([open("net")?, open("uts")?, open("user")?], MountNamespace::of(job.agent())?);
    let has_sessions = job.memory_folders.iter().any(|folder| folder == SESSIONS);
    let sessions = || has_sessions.then(|| Mount::at(SESSIONS)).transpose();
    // CRIU makes each deleted FIFO again for a moment.
    within(alone, &mounts, || sessions()?.iter().try_for_each(Mount::make_writable))?;
    memory::restore(alone, job)?;

    let program = job.open_agents_program()?;
    let (_scaffolds_channel, _, mut parked) = job.park(&scaffold)?;
    rustix::process::pidfd_send_signal(&scaffold, Signal::KILL).step("end the scaffold")?;
    let images = Images::mount(job)?;
    let changes =
        Changes { profile: target.profile.as_deref(), addresses: (&notes.addresses, &job.addresses) };
    let found = images::adapt(Path::new(&own_path(images.view.as_fd().as_raw_fd())), &changes)
        .step("adapt CRIU's images")?;
    rustix::event::poll(&mut [PollFd::new(&scaffold, PollFlags::IN)], None).step("end the scaffold")?;

    let cgroups = job.containers.cgroups.begin_restore(
        &job.sandbox,
        &notes.cgroups,
        target.limits,
        target.agent_user,
    )?;
    let (channel, agents_end) = Channel::pair().step("make a channel")?;
    let restore = Restore {
        alone,
        job,
        target,
        notes,
        program,
        namespaces,
        mounts,
        cgroups,
        agent: Cell::new(None),
        waiting: Cell::new(None),
    };
    let restored = restore.run_criu(&images, agents_end);
    let (agent, listener) =
        restored.inspect_err(|_| drop(job.containers.cgroups.kill_sandbox(&job.sandbox)))?;
    restore.cgroups.finish()?;
    within(alone, &restore.mounts, || {
        rootfs::seal_restored_proc().and_then(|()| sessions()?.iter().try_for_each(Mount::make_read_only))
    })?;
    if found.outside_connections > 0 {
        Process::tree(agent).iter().try_for_each(reset_outside_connections)?;
    }
    parked.retain(|(label, _)| label != LISTENER);
    parked.push((LISTENER.into(), listener));
    parking::send(&channel, parked, RESTORED).step("let the agent go on")?;
    Ok(agent.as_raw_pid())
}

struct Restore<'a> {
    alone: SingleThreaded,
    job: &'a Job,
    target: &'a Target,
    notes: Notes,
    /// That of this node's agents, with its checksum.
    program: (File, u32),
    /// The user namespace is last, since the host's root is nobody in it.
    namespaces: [File; 3],
    mounts: MountNamespace,
    cgroups: Restoring,
    agent: Cell<Option<Pid>>,
    /// That process, while CRIU has it wait for its namespaces.
    waiting: Cell<Option<Stopped>>,
}

impl Restore<'_> {
    /// Also gives the listener of the filter that all its processes are under.
    fn run_criu(&self, images: &Images, agents_end: OwnedFd) -> Result<(Pid, OwnedFd)> {
        const STEP: &str = "restore the processes";
        let (Job { containers, processes, .. }, staging) = (self.job, self.cgroups.open_staging()?);
        let program = &processes.as_ref().expect("it has parked").0;
        let view = images.view.as_fd().try_clone_to_owned().step(STEP)?;
        let mut criu = Criu::new(program, &containers.run().join("criu"), view)?;
        let (from_child, to_parent) = Channel::pair().step("make a channel")?;
        let child = self.alone.hold(Fork { cgroup: Some(staging.as_fd()), ..Fork::PLAIN }, |forked| {
            self.confine(forked, &to_parent.into())?;
            let program = self.program.0.as_fd();
            criu.execute(forked, &[agents_end.as_fd(), self.mounts.as_fd(), program, program])
        })?;
        let pid = child.pid;
        let made_root =
            Stopped::after_exec(pid, || child.release()).and_then(|criu| own_files_as_root(&criu));
        child.outcome().and(made_root)?;
        let listener = from_child.receive_descriptors().step(STEP)?.pop().map(Listener::from);
        let listener = listener.ok_or_else(|| Error::new(STEP, "CRIU has no filter"))?;

        let socket = Inherited { key: format!("socket:[{}]", self.notes.channel_inode), fd: FIRST_EXTRA };
        // Only the agent of another build needs the copy of its code that the checkpoint has.
        let code = (self.program.1 == self.notes.program).then_some("/memfd:dsec-agent");
        let programs = [AGENTS_PROGRAM]
            .into_iter()
            .chain(code)
            .zip(FIRST_EXTRA + 2..)
            .map(|(key, fd)| Inherited { key: key.into(), fd });
        let options = Options {
            inherit_fd: programs.chain([socket]).collect(),
            join_ns: vec![Joined { ns: "mnt".into(), ns_file: own_path(FIRST_EXTRA + 1) }],
            ..Options::common()
        };
        let calls = (listener.as_fd(), &(|| listener.let_next_through()) as &dyn Fn());
        let has_succeeded =
            criu.run(Work::Restore, options, Some(calls), |stage, first| self.at_stage(pid, stage, first));
        reap(pid)?;
        match (has_succeeded?, self.agent.get()) {
            (true, Some(agent)) => Ok((agent, listener.as_fd().try_clone_to_owned().step(STEP)?)),
            _ => Err(Error::new(STEP, criu.errors())),
        }
    }

    /// Runs in the child that becomes CRIU.
    fn confine(&self, _: &Forked, parent: &Channel) -> Result<()> {
        let own = rustix::process::getpid();
        self.cgroups.paths().join_legacy()?;
        process::confine_to_cores(own, &self.target.cores)?;
        if self.target.has_own_cookie {
            core_scheduling::give_own_cookie(own)?;
        }
        namespace::set_clocks_for_exec(self.notes.clocks)?;
        credentials::keep_capabilities_across_ids()?;
        credentials::set_groups(&[])?;
        credentials::set_ids(self.target.agent_user, ids::AGENT_GROUP)?;
        self.namespaces
            .iter()
            .try_for_each(|namespace| namespace::enter(namespace.as_fd(), Kind::empty()))?;
        // Again, since a user namespace starts without it. CRIU changes ids for a moment to restore a file's owner.
        credentials::keep_capabilities_across_ids()?;
        credentials::keep_all_across_exec()?;
        parent.send_descriptors(&[Listener::install()?.as_fd()]).step("hand over the filter's listener")
    }

    fn at_stage(&self, criu: Pid, stage: &str, first: Option<Pid>) -> Result<()> {
        match (stage, first.or(self.agent.get())) {
            ("setup-namespaces", Some(first)) => {
                self.agent.set(Some(first));
                let stopped = Stopped::in_call(first)?;
                own_files_as_root(&stopped)?;
                self.waiting.set(Some(stopped));
                // It cleans up by the paths of the sandbox's files, which must not lead to the host's.
                let mounts = [(FIRST_EXTRA + 1).cast_unsigned().into(), Kinds::NEWNS.bits().into(), 0];
                Stopped::in_call(criu)?.call(libc::SYS_setns, mounts).step("move CRIU into the sandbox")?;
                let pids = rustix::process::pidfd_open(first, PidfdFlags::empty()).step("find a process")?;
                within(self.alone, &self.mounts, || {
                    namespace::enter(pids.as_fd(), Kind::PROCESS_ID)?;
                    namespace::make(self.alone, Kinds::empty(), |_| Ok(()), rootfs::replace_proc)?;
                    ipc_limits::cover()
                })
            }
            ("post-setup-namespaces", _) => within(self.alone, &self.mounts, ipc_limits::uncover),
            // It would now become root, and no call leads back to an id that the sandbox has no number for.
            (ANSWERED, _) => self.waiting.take().map_or(Ok(()), |first| {
                first
                    .skip(&[libc::SYS_setuid, libc::SYS_setgid, libc::SYS_prctl])
                    .step("keep the agent's ids")
            }),
            // All wait, with CRIU's own credentials still.
            ("post-restore", Some(first)) => {
                Process::tree(first).iter().try_for_each(|process| self.place(process))
            }
            ("pre-resume", _) => {
                self.cgroups.place_outside(criu)?;
                self.job.containers.cgroups.refreeze_sandbox(&self.job.sandbox)
            }
            _ => Ok(()),
        }
    }

    fn place(&self, process: &Process) -> Result<()> {
        if process.is_zombie() {
            return Ok(());
        }
        let is_command = self.cgroups.place(process.pid, process.inside)?;
        for thread in process.threads().into_iter().filter(|_| process.inside != 1) {
            let thread = Stopped::in_call(thread)?;
            let leave_agents_ids = || {
                // Or one whose saved ids looked like the agent's would keep those.
                [libc::SYS_setresgid, libc::SYS_setresuid]
                    .into_iter()
                    .try_for_each(|call| thread.call(call, [SOME_USER; 3]).map(drop))?;
                thread.call(
                    libc::SYS_unshare,
                    [if is_command { Kinds::NEWCGROUP.bits().into() } else { 0 }, 0, 0],
                )
            };
            leave_agents_ids().step(format_args!("confine the process {process}"))?;
        }
        Ok(())
    }
}

/// The files of an id that the sandbox has no number for could not be given to anyone, those in `/proc` included.
fn own_files_as_root(criu: &Stopped) -> Result<()> {
    let not_dumpable = [libc::PR_SET_DUMPABLE.cast_unsigned().into(), 0, 0];
    let calls = [(libc::SYS_setfsgid, [0; 3]), (libc::SYS_setfsuid, [0; 3]), (libc::SYS_prctl, not_dumpable)];
    calls
        .into_iter()
        .try_for_each(|(call, arguments)| criu.call(call, arguments).map(drop))
        .step("set CRIU's ids")
}

fn reset_outside_connections(process: &Process) -> Result<()> {
    const STEP: &str = "reset a connection";
    let owner = rustix::process::pidfd_open(process.pid, PidfdFlags::empty()).step(STEP)?;
    for (number, _) in process.descriptors().filter(|(_, target)| target.starts_with("socket:")) {
        let socket = std::net::TcpStream::from(
            rustix::process::pidfd_getfd(&owner, number, PidfdGetfdFlags::empty()).step(STEP)?,
        );
        if socket.peer_addr().is_ok_and(|peer| is_nowhere(peer.ip())) {
            rustix::net::connect_unspec(&socket).step(STEP)?;
        }
    }
    Ok(())
}

/// Runs `work` in a child that is in the sandbox's root.
fn within(alone: SingleThreaded, mounts: &MountNamespace, work: impl FnOnce() -> Result<()>) -> Result<()> {
    namespace::make(alone, Kinds::empty(), |_| Ok(()), || mounts.enter().and_then(|()| work()))
}

/// A view of the checkpoint's state that takes changes, and leads nowhere else.
struct Images {
    view: Mount,
    changes: PathBuf,
}

impl Images {
    fn mount(job: &Job) -> Result<Self> {
        let changes = job.containers.run().join("criu").join(&job.sandbox);
        let (upper, root) = (changes.join("upper"), Some(ids::ROOT));
        unless_absent(fs::remove_dir_all(&changes))
            .and_then(|()| [&upper, &changes.join("work")].into_iter().try_for_each(fs::create_dir_all))
            .and_then(|()| chown(&upper, root, root))
            .step("make room for CRIU's images")?;
        // By descriptor, since the root's path may be long.
        let (state, own) = (crate::scratch::open(&job.state)?, crate::scratch::open(&changes)?);
        let (lower, own) = (own_path(state.as_raw_fd()), &own_path(own.as_raw_fd()));
        let overlay = Filesystem::pseudo("overlay")?.set("lowerdir+", lower)?;
        let overlay = overlay
            .set("upperdir", format_args!("{own}/upper"))?
            .set("workdir", format_args!("{own}/work"))?;
        Ok(Self { view: overlay.mount(INERT)?, changes })
    }
}

impl Drop for Images {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.changes);
    }
}
