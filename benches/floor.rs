//! The floor: the system calls that no container can do without, and nothing else.
//!
//! A create makes six namespaces, the memory, cpu and pids cgroups with their limits, and an overlay on an
//! id-mapped root. It has no `/proc`, `/dev`, disk limit, system call filter, agent, journal or client.
//!
//! `arms/floor.py` starts it with a root and a folder to work in, under `confine`, and writes requests to it:
//! `create N`, `true N` and `stop N`. It answers each with the seconds that it took, so the pipe is not counted.

use std::collections::HashMap;
use std::error::Error;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use dsec_linux::credentials;
use dsec_linux::mount::{Attributes, Filesystem, Mount};
use dsec_linux::namespace::{self, Kinds};
use dsec_linux::process::{Fork, SingleThreaded};
use rustix::process::{Pid, Signal, WaitOptions};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const FIRST_ID: u32 = 0x6000_0000;
const ID_COUNT: u32 = 65_536;
const CGROUPS: &str = "/sys/fs/cgroup";

/// Each controller, its file on cgroup versions 1 and 2, and the limit.
const LIMITS: [(&str, [&str; 2], &str); 3] = [
    ("memory", ["memory.limit_in_bytes", "memory.max"], "1073741824"),
    ("cpu", ["cpu.cfs_quota_us", "cpu.max"], "100000"),
    ("pids", ["pids.max", "pids.max"], "1024"),
];

struct Container {
    init: Pid,
    socket: UnixStream,
    volume: PathBuf,
    cgroups: Vec<PathBuf>,
}

impl Container {
    fn create(alone: SingleThreaded, is_unified: bool, name: &str) -> Result<Self> {
        let mut cgroups = Vec::new();
        for (controller, files, limit) in LIMITS {
            let cgroup = Path::new(CGROUPS)
                .join(if is_unified { "" } else { controller })
                .join(format!("floor-{name}"));
            if !cgroups.contains(&cgroup) {
                fs::create_dir(&cgroup)?;
                cgroups.push(cgroup.clone());
            }
            fs::write(cgroup.join(files[usize::from(is_unified)]), limit)?;
        }
        let birthplace = is_unified.then(|| File::open(&cgroups[0])).transpose()?;
        let tasks = cgroups.iter().filter(|_| !is_unified).map(|cgroup| File::create(cgroup.join("tasks")));
        let tasks = tasks.collect::<io::Result<Vec<_>>>()?;

        let volume = PathBuf::from(name);
        let (upper, work) = (volume.join("upper"), volume.join("work"));
        [&volume, &upper, &work].into_iter().try_for_each(fs::create_dir)?;
        let overlay = Filesystem::pseudo("overlay")?.set("lowerdir", "lower")?.flag("volatile")?;
        let root = overlay.set("upperdir", upper.display())?.set("workdir", work.display())?;
        let root = root.mount(Attributes::empty())?;

        let (socket, inner) = UnixStream::pair()?;
        let namespaces =
            Kinds::NEWUSER | Kinds::NEWNS | Kinds::NEWPID | Kinds::NEWNET | Kinds::NEWIPC | Kinds::NEWUTS;
        let how = Fork { namespaces, cgroup: birthplace.as_ref().map(AsFd::as_fd), sibling: false };
        let init = alone.fork(how, |_| serve(&inner, &tasks, &root).is_err().into())?;
        namespace::map_ids(init, &[[0, FIRST_ID, ID_COUNT]])?;
        (&socket).write_all(&[0])?;
        Ok(Self { init, socket, volume, cgroups })
    }

    fn run_true(&self) -> Result<()> {
        let mut succeeded = [0];
        (&self.socket).write_all(&[0])?;
        (&self.socket).read_exact(&mut succeeded)?;
        if succeeded == [1] { Ok(()) } else { Err("`true` failed".into()) }
    }

    fn stop(self) -> Result<()> {
        rustix::process::kill_process(self.init, Signal::KILL)?;
        rustix::process::waitpid(Some(self.init), WaitOptions::empty())?;
        self.cgroups.iter().try_for_each(fs::remove_dir)?;
        Ok(fs::remove_dir_all(self.volume)?)
    }
}

/// A container's first process. The first byte says that its ids are mapped, and each later one asks for `true`.
fn serve(mut socket: &UnixStream, tasks: &[File], root: &Mount) -> Result<()> {
    tasks.iter().try_for_each(|mut tasks| tasks.write_all(b"0"))?;
    socket.read_exact(&mut [0])?;
    credentials::set_ids(0, 0)?;
    root.attach("/")?;
    rustix::process::fchdir(root)?;
    rustix::process::chroot(".")?;
    loop {
        socket.read_exact(&mut [0])?;
        socket.write_all(&[Command::new("/bin/true").env_clear().status()?.success().into()])?;
    }
}

/// Attaches `root` at `lower`, with its ids mapped.
fn map_root(alone: SingleThreaded, root: &Path) -> Result<()> {
    namespace::unshare(Kinds::NEWNS)?;
    fs::create_dir("lower")?;
    let lower = Mount::bind(root, Attributes::empty())?;
    let map = |pid| {
        namespace::map_ids(pid, &[[0, FIRST_ID, ID_COUNT]])?;
        let users = File::open(format!("/proc/{pid}/ns/user"));
        lower.map_ids(dsec_linux::Context::step(users, "open a user namespace")?)
    };
    namespace::make(alone, Kinds::NEWUSER, map, || Ok(()))?;
    Ok(lower.attach("lower")?)
}

fn main() -> Result<()> {
    // SAFETY: this program never starts a thread.
    let alone = unsafe { SingleThreaded::promise() };
    let [_, root, work] = <[_; 3]>::try_from(std::env::args_os().collect::<Vec<_>>())
        .map_err(|_| "give a root, and a folder to work in")?;
    std::env::set_current_dir(work)?;
    map_root(alone, Path::new(&root))?;
    let is_unified = Path::new(CGROUPS).join("cgroup.controllers").exists();

    let mut live = HashMap::new();
    for request in io::stdin().lines() {
        let request = request?;
        let start = Instant::now();
        match request.split_once(' ') {
            Some(("create", name)) => {
                let container = Container::create(alone, is_unified, name)?;
                container.run_true()?;
                live.insert(name.to_owned(), container);
            }
            Some(("true", name)) => live.get(name).ok_or("no such container")?.run_true()?,
            Some(("stop", name)) => live.remove(name).ok_or("no such container")?.stop()?,
            _ => return Err(format!("unknown request: {request}").into()),
        }
        println!("{}", start.elapsed().as_secs_f64());
    }
    live.into_values().try_for_each(Container::stop)
}
