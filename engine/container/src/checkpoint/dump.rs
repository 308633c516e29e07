//! Saving a container's processes. CRIU runs as the host's root, among the host's own files, and reaches into the
//! sandbox only through `/proc`. It saves no mount and no network: a restore gets those as any new container does.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use dsec_linux::cgroup::Layout;
use dsec_linux::mount::{Attributes, Filesystem, Mount};
use dsec_linux::namespace::{self, Kind, Kinds};
use dsec_linux::process::{Fork, SingleThreaded};
use dsec_linux::{Context, Error, Result, credentials, unless_absent};
use dsec_sandbox::parking::{self, RESUME};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::criu::{Criu, FIRST_EXTRA, LOG, Options, Work};
use super::helper::{Failure, Job, reap};
use super::processes::Process;
use super::{images, memory, names_in};
use crate::pause::FREEZE_TIMEOUT;
use crate::scratch;

pub const NOTES: &str = "processes.json";

/// CRIU cannot save a process at every point, such as between a connection and its `accept`. So the commands run for
/// each of these times in turn, before another try.
const PAUSES: [Duration; 3] =
    [Duration::from_millis(2), Duration::from_millis(20), Duration::from_millis(100)];

/// A command that has just been forked gets this many milliseconds to close the agent's descriptors.
const MAX_BIRTH_MS: u32 = 5000;

/// What a restore needs beside CRIU's images.
#[derive(Debug, Serialize, Deserialize)]
pub struct Notes {
    pub channel_inode: u64,
    /// The checksum of the agent's program.
    pub program: u32,
    pub clocks: [f64; 2],
    pub cgroups: Layout,
    pub addresses: Vec<IpAddr>,
}

pub fn run(alone: SingleThreaded, job: &Job, watched: &[String], agent: &OwnedFd) -> Result<(), Failure> {
    let (channel, channel_inode, parked) = job.park(agent)?;
    let dump = Dump { alone, job, watched, agent, channel_inode };
    let mut outcome = dump.once();
    for pause in PAUSES {
        if matches!(outcome, Err(Failure::Unfit(_))) {
            outcome = dump.let_run(pause).map_err(Into::into).and_then(|()| dump.once());
        }
    }
    parking::send(&channel, parked, RESUME).step("let the agent go on")?;
    outcome
}

struct Dump<'a> {
    alone: SingleThreaded,
    job: &'a Job,
    watched: &'a [String],
    agent: &'a OwnedFd,
    channel_inode: u64,
}

impl Dump<'_> {
    fn once(&self) -> Result<(), Failure> {
        let Job { containers, sandbox, state, addresses, .. } = self.job;
        let processes = self.born_processes()?;
        check_namespaces(&processes)?;
        check_programs(&processes)?;
        let inside = |pid| processes.iter().find(|process| process.pid == pid).map(|process| process.inside);
        let cgroups = containers.cgroups.layout(sandbox, inside)?;
        self.run_criu(&processes)?;
        self.check_deleted_files(&processes)?;
        let clocks = namespace::clocks_of(self.job.agent())?;
        let notes = Notes {
            channel_inode: self.channel_inode,
            program: self.job.open_agents_program()?.1,
            clocks,
            cgroups,
            addresses: addresses.clone(),
        };
        let write = || fs::write(state.join(NOTES), serde_json::to_vec(&notes)?);
        Ok(write()
            .and_then(|()| unless_absent(fs::remove_file(state.join(LOG))))
            .step("write a checkpoint")?)
    }

    /// A temporary link on the disk has gone by the time of the snapshot.
    fn check_deleted_files(&self, processes: &[Process]) -> Result<(), Failure> {
        let links = images::temporary_links(&self.job.state).step("read CRIU's images")?;
        let is_saved =
            |link: &&String| self.job.memory_folders.iter().any(|folder| Path::new(link).starts_with(folder));
        let Some(folder) =
            links.iter().find(|link| !is_saved(link)).and_then(|link| Path::new(link).parent())
        else {
            return Ok(());
        };
        let is_user = |process: &&Process| process.deleted_files().any(|path| path.parent() == Some(folder));
        let who = processes[1..]
            .iter()
            .find(is_user)
            .map_or("a process".into(), |process| format!("the process {process}"));
        Err(Failure::Unfit(format!("{who} uses a deleted file of {folder:?} that has another name")))
    }

    fn born_processes(&self) -> Result<Vec<Process>> {
        let has_agents_descriptors =
            |process: &Process| process.descriptors().any(|(_, it)| it.ends_with(":seccomp notify"));
        for _ in 0..MAX_BIRTH_MS {
            let processes = Process::tree(self.job.agent());
            if !processes.iter().any(has_agents_descriptors) {
                return Ok(processes);
            }
            self.let_run(Duration::from_millis(1))?;
        }
        Err(Error::new("dump a sandbox", "a new command did not get to run"))
    }

    fn let_run(&self, time: Duration) -> Result<()> {
        let Job { containers, sandbox, .. } = self.job;
        containers.cgroups.thaw_sandbox(sandbox)?;
        std::thread::sleep(time);
        containers.cgroups.freeze_sandbox(sandbox, FREEZE_TIMEOUT).map(dsec_linux::cgroup::Frozen::keep)
    }

    fn run_criu(&self, processes: &[Process]) -> Result<(), Failure> {
        let Job { containers, sandbox, state, processes: program, .. } = self.job;
        let clear = || {
            names_in(state)?
                .iter()
                .filter(|it| it.ends_with(".img"))
                .try_for_each(|it| fs::remove_file(state.join(it)))
        };
        clear().step("clear a checkpoint")?;
        let program = &program.as_ref().expect("it has parked").0;
        let mut criu = Criu::new(program, &containers.run().join("criu"), scratch::open(state)?.into())?;
        let options = self.options(&processes[0])?;
        let owner = containers
            .cgroups
            .member(self.job.agent())
            .ok_or_else(|| Error::new("dump a sandbox", "it has ended"))?
            .user;
        let child = self.alone.hold(Fork { namespaces: Kinds::NEWNS, ..Fork::PLAIN }, |forked| {
            let namespaces = show_agents_namespaces(processes)?;
            // CRIU leaves alone the namespaces that it is in itself.
            namespace::enter(self.agent.as_fd(), Kind::NETWORK | Kind::HOST_NAME_AND_NIS_DOMAIN_NAME)?;
            // As the owner of the sandbox's user namespace it has every right there, also those that the host's root
            // lacks.
            credentials::keep_capabilities_across_ids()?;
            credentials::set_ids(owner, 0)?;
            credentials::keep_all_across_exec()?;
            criu.execute(forked, &namespaces.iter().map(File::as_fd).collect::<Vec<_>>())
        })?;
        let pid = child.pid;
        let at_stage = |stage: &str, _| match stage {
            // It holds every thread by now, and must run code of its own in them.
            "query-ext-files" => containers.cgroups.thaw_sandbox(sandbox),
            // Its temporary links are still there.
            "post-dump" => {
                containers.cgroups.refreeze_sandbox(sandbox).and_then(|()| memory::save(self.alone, self.job))
            }
            _ => Ok(()),
        };
        let started = child.release().and_then(|()| child.outcome());
        let has_succeeded = started.and_then(|()| criu.run(Work::Dump, options, None, at_stage));
        reap(pid).and(containers.cgroups.refreeze_sandbox(sandbox))?;
        if has_succeeded? { Ok(()) } else { Err(name_the_cause(&criu.errors(), processes)) }
    }

    fn options(&self, agent: &Process) -> Result<Options> {
        let table = fs::read(agent.path("mountinfo")).step("list a sandbox's mounts")?;
        let table = String::from_utf8_lossy(&table);
        let points: BTreeSet<_> =
            table.lines().filter_map(|line| line.split(' ').nth(4)).map(unescape).collect();
        let mounts = (0..)
            .zip(&points)
            .filter(|(_, point)| *point != "/")
            .map(|(number, point)| format!("mnt[{point}]:{number}"));
        Ok(Options {
            pid: Some(self.job.agent),
            leave_running: true,
            link_remap: true,
            ghost_limit: u32::MAX,
            force_irmap: true,
            irmap_scan_paths: self.watched.into(),
            external: mounts.chain([format!("unix[{}]", self.channel_inode)]).collect(),
            ..Options::common()
        })
    }
}

fn check_namespaces(processes: &[Process]) -> Result<(), Failure> {
    for kind in ["user", "pid", "mnt", "net", "ipc", "uts"] {
        let own = processes[0].namespace(kind);
        if let Some(process) =
            processes.iter().find(|it| it.namespace(kind).is_some_and(|found| Some(found) != own))
        {
            return Err(Failure::Unfit(format!("the process {process} is in a {kind} namespace of its own")));
        }
    }
    Ok(())
}

/// CRIU would dump such a process, and then fail to restore it.
fn check_programs(processes: &[Process]) -> Result<(), Failure> {
    let agents = processes[0].program();
    let is_in_memory = |process: &&Process| {
        process.program().is_some_and(|it| it.starts_with("/memfd:") && Some(it) != agents)
    };
    processes
        .iter()
        .find(is_in_memory)
        .map_or(Ok(()), |it| Err(Failure::Unfit(format!("the process {it} runs from a memfd"))))
}

/// Has CRIU find the agent's namespaces in every process, by way of the descriptors that this gives.
///
/// Each command has a cgroup namespace of its own, and CRIU takes no tree with several. A restore makes them anew, and
/// that of time too, for which CRIU is shown its own. CRIU also opens the first process's as the sandbox's root, which
/// may not look into the agent.
fn show_agents_namespaces(processes: &[Process]) -> Result<Vec<File>> {
    Mount::at("/")?.make_all_private()?;
    let (folder, links) = (processes[0].path("ns"), Filesystem::pseudo("tmpfs")?.mount(Attributes::empty())?);
    let link = |(kind, number): (String, i32)| {
        // It takes a namespace's number from the text of the link.
        let path = if kind.starts_with("time") { Path::new("/proc/self/ns") } else { &folder }.join(&kind);
        let name = path.read_link()?;
        rustix::fs::symlinkat(&name, &links, kind)?;
        match rustix::fs::symlinkat(format!("../../self/fd/{number}"), &links, name) {
            Ok(()) | Err(Errno::EXIST) => File::open(path),
            Err(errno) => Err(errno.into()),
        }
    };
    let files = names_in(&folder).and_then(|kinds| kinds.into_iter().zip(FIRST_EXTRA..).map(link).collect());
    let files = files.step("open a sandbox's namespaces")?;
    links.attach(&folder)?;
    let mut others = processes[1..].iter().filter(|process| !process.is_zombie());
    others.try_for_each(|process| Mount::bind(&folder, Attributes::empty())?.attach(process.path("ns")))?;
    Ok(files)
}

/// CRIU knows processes by the host's numbers.
fn name_the_cause(errors: &str, processes: &[Process]) -> Failure {
    let find = |number: &str| processes[1..].iter().find(|process| process.pid.to_string() == number);
    let culprit = errors.split(|it: char| !it.is_ascii_digit()).find_map(find);
    let all: Vec<_> = processes[1..].iter().take(16).map(Process::to_string).collect();
    let who = culprit
        .map_or_else(|| format!("one of the processes {}", all.join(", ")), |it| format!("the process {it}"));
    Failure::Unfit(format!("CRIU cannot dump {who}: {errors}"))
}

/// A mount table has blanks and backslashes in octal.
fn unescape(path: &str) -> String {
    [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")]
        .into_iter()
        .fold(path.into(), |path, (escaped, plain)| path.replace(escaped, plain))
}
