//! CRIU as `criu swrk`, which takes one request on a socket and waits for an answer at each stage of its work.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use dsec_linux::channel::Channel;
use dsec_linux::process::Forked;
use dsec_linux::{Context, Error, Result};
use prost::Message;
use rustix::event::{PollFd, PollFlags};
use rustix::net::SendFlags;
use rustix::process::Pid;

/// Earlier ones fail on TCP sockets under current kernels.
const OLDEST: [u32; 3] = [4, 2, 1];

/// What CRIU has found out about the kernel. A sandbox's root could find out too little.
const FACTS: &str = "criu.kdat";

pub const LOG: &str = "criu.log";
const MAX_LOG_BYTES: u64 = 1 << 20;

/// The numbers that CRIU has its descriptors under.
const SOCKET: usize = 3;
const PROGRAM: usize = 4;
const FACTS_FOLDER: usize = 5;
const IMAGES: usize = 6;
pub const FIRST_EXTRA: i32 = 7;

#[derive(Clone, Copy, Debug)]
pub enum Work {
    Dump = 1,
    Restore = 2,
}

const NOTIFY: i32 = 6;

/// A stage that follows each of CRIU's own, once that has been told to go on.
pub const ANSWERED: &str = "answered";

/// The fields of `criu_opts` in CRIU's `rpc.proto` that are used here.
#[derive(Clone, Message)]
pub struct Options {
    #[prost(int32, required, tag = "1")]
    pub images_dir_fd: i32,
    #[prost(int32, optional, tag = "2")]
    pub pid: Option<i32>,
    #[prost(bool, tag = "3")]
    pub leave_running: bool,
    #[prost(bool, tag = "5")]
    pub tcp_established: bool,
    #[prost(bool, tag = "8")]
    pub file_locks: bool,
    #[prost(int32, tag = "9")]
    pub log_level: i32,
    #[prost(string, tag = "10")]
    pub log_file: String,
    #[prost(bool, tag = "12")]
    pub notify_scripts: bool,
    #[prost(bool, tag = "18")]
    pub link_remap: bool,
    #[prost(uint32, optional, tag = "20")]
    pub cpu_cap: Option<u32>,
    #[prost(bool, tag = "21")]
    pub force_irmap: bool,
    #[prost(message, repeated, tag = "27")]
    pub inherit_fd: Vec<Inherited>,
    #[prost(string, repeated, tag = "31")]
    pub skip_mnt: Vec<String>,
    #[prost(int32, optional, tag = "34")]
    pub manage_cgroups_mode: Option<i32>,
    #[prost(uint32, tag = "35")]
    pub ghost_limit: u32,
    #[prost(string, repeated, tag = "36")]
    pub irmap_scan_paths: Vec<String>,
    #[prost(string, repeated, tag = "37")]
    pub external: Vec<String>,
    #[prost(message, repeated, tag = "39")]
    pub join_ns: Vec<Joined>,
    #[prost(int32, tag = "64")]
    pub network_lock: i32,
    #[prost(bool, tag = "67")]
    pub unprivileged: bool,
    #[prost(string, tag = "68")]
    pub images_dir: String,
}

#[derive(Clone, Message)]
pub struct Inherited {
    #[prost(string, required, tag = "1")]
    pub key: String,
    #[prost(int32, required, tag = "2")]
    pub fd: i32,
}

#[derive(Clone, Message)]
pub struct Joined {
    #[prost(string, required, tag = "1")]
    pub ns: String,
    #[prost(string, required, tag = "2")]
    pub ns_file: String,
}

#[derive(Message)]
struct Request {
    #[prost(int32, required, tag = "1")]
    kind: i32,
    #[prost(message, optional, tag = "2")]
    options: Option<Options>,
    #[prost(bool, tag = "3")]
    notify_success: bool,
}

#[derive(Message)]
struct Response {
    #[prost(int32, tag = "1")]
    kind: i32,
    #[prost(bool, tag = "2")]
    success: bool,
    #[prost(message, optional, tag = "5")]
    notify: Option<Notification>,
}

#[derive(Message)]
struct Notification {
    #[prost(string, tag = "1")]
    stage: String,
    #[prost(int32, tag = "2")]
    pid: i32,
}

impl Options {
    /// dsec itself sees to cgroups, to the processor, and to holding up packets.
    pub fn common() -> Self {
        const IGNORE: i32 = 0;
        const SKIP: i32 = 3;
        const ERRORS_ONLY: i32 = 1;
        Self {
            images_dir_fd: -1,
            images_dir: own_path(IMAGES),
            log_file: LOG.into(),
            log_level: ERRORS_ONLY,
            notify_scripts: true,
            tcp_established: true,
            file_locks: true,
            cpu_cap: Some(0),
            manage_cgroups_mode: Some(IGNORE),
            network_lock: SKIP,
            unprivileged: true,
            ..Self::default()
        }
    }
}

/// `$DSEC_CRIU`, or the first `criu` beside this program or on the `PATH`, if that is new enough. Also gives its version.
pub fn find() -> Result<(PathBuf, String)> {
    const STEP: &str = "save or restore processes on this node";
    let beside = std::env::current_exe().map(|program| program.with_file_name("criu")).ok();
    let on_path: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    let mut known = beside.into_iter().chain(on_path.iter().map(|folder| folder.join("criu")));
    let program =
        std::env::var_os("DSEC_CRIU").map(PathBuf::from).or_else(|| known.find(|path| path.exists()));
    let advice = "it needs CRIU 4.2.1 or later, which `make criu` builds";
    let program = program.filter(|path| path.exists());
    let program = program.ok_or_else(|| Error::new(STEP, format!("it has no CRIU; {advice}")))?;
    let said = Command::new(&program).arg("--version").output().step(format_args!("run {program:?}"))?;
    let version =
        String::from_utf8_lossy(&said.stdout).split_whitespace().nth(1).unwrap_or("unknown").to_owned();
    match version.split('.').map_while(|part| part.parse::<u32>().ok()).ge(OLDEST) {
        true => Ok((program, version)),
        false => Err(Error::new(STEP, format!("{program:?} has version {version}; {advice}"))),
    }
}

/// Has CRIU try the kernel, and leave what it has found in `folder`, which is in memory.
pub fn check(program: &Path, folder: &Path) -> Result<()> {
    // They appear only once a confined CRIU can read them. Others may be looking, and this process may be killed.
    let draft = folder.join(format!("draft-{}", std::process::id()));
    fs::create_dir_all(&draft).step("make CRIU's folder")?;
    let mut command = Command::new(program);
    command.args(["check", "--unprivileged", "--no-default-config"]).env("XDG_RUNTIME_DIR", &draft);
    let said = command.output().step(format_args!("run {program:?}"))?;
    let share = |facts: PathBuf| {
        fs::set_permissions(&facts, Permissions::from_mode(0o644))?;
        fs::rename(facts, folder.join(FACTS))
    };
    let outcome = match said.status.success() {
        true => dsec_linux::unless_absent(share(draft.join(FACTS))).step("share CRIU's facts"),
        false => {
            Err(Error::new("use CRIU on this kernel", errors_in(&String::from_utf8_lossy(&said.stderr))))
        }
    };
    let _ = fs::remove_dir_all(draft);
    outcome
}

/// All that CRIU needs, opened while that is allowed.
#[derive(Debug)]
pub struct Criu {
    socket: Channel,
    theirs: Option<OwnedFd>,
    program: File,
    facts: File,
    images: OwnedFd,
    null: File,
}

impl Criu {
    pub fn new(program: &Path, facts: &Path, images: OwnedFd) -> Result<Self> {
        if !facts.join(FACTS).exists() {
            let root = Some(dsec_sandbox::ids::ROOT);
            fs::create_dir_all(facts).and_then(|()| chown(facts, root, root)).step("make CRIU's folder")?;
            check(program, facts)?;
        }
        let open = |path: &Path| File::open(path).step(format_args!("open {path:?}"));
        let (socket, theirs) = Channel::pair().step("make a channel")?;
        let (program, facts, null) = (open(program)?, open(facts)?, open(Path::new("/dev/null"))?);
        Ok(Self { socket, theirs: Some(theirs), program, facts, images, null })
    }

    /// Runs in the child, and returns only if it fails.
    pub fn execute(&self, forked: &Forked, extras: &[BorrowedFd]) -> Result<()> {
        let socket = self.theirs.as_ref().expect("it is kept until there is a child");
        let own = [socket.as_fd(), self.program.as_fd(), self.facts.as_fd(), self.images.as_fd()];
        forked
            .renumber(&[&[self.null.as_fd(); 3], &own[..], extras].concat())
            .step("hand descriptors to CRIU")?;
        let mut command = Command::new(own_path(PROGRAM));
        command
            .arg0("criu")
            .args(["swrk", &SOCKET.to_string()])
            .env_clear()
            .env("XDG_RUNTIME_DIR", own_path(FACTS_FOLDER));
        Err(command.exec()).step("run CRIU")
    }

    /// Gives whether CRIU succeeded. It is told each stage with the first process, and `other` as it gets readable.
    pub fn run(
        &mut self,
        work: Work,
        options: Options,
        other: Option<(BorrowedFd, &dyn Fn())>,
        mut at_stage: impl FnMut(&str, Option<Pid>) -> Result<()>,
    ) -> Result<bool> {
        self.theirs = None;
        let mut request = Request { kind: work as i32, options: Some(options), notify_success: false };
        let mut outcome = Ok(());
        loop {
            let sent = rustix::net::send(&self.socket, &request.encode_to_vec(), SendFlags::NOSIGNAL);
            let followed = at_stage(ANSWERED, None);
            outcome = outcome.and(followed);
            let response = sent.ok().and_then(|_| self.receive(other).ok()).unwrap_or_default();
            let Some(Notification { stage, pid }) = response.notify.filter(|_| response.kind == NOTIFY)
            else {
                return outcome.map(|()| response.success);
            };
            outcome = outcome.and_then(|()| at_stage(&stage, Pid::from_raw(pid.max(0))));
            request = Request { kind: NOTIFY, options: None, notify_success: outcome.is_ok() };
        }
    }

    /// The errors in its log, which quote what the sandbox has named.
    pub fn errors(&self) -> String {
        let mut log = Vec::new();
        let path = format!("{}/{LOG}", own_path(self.images.as_raw_fd()));
        let _ = File::open(path).and_then(|file| file.take(MAX_LOG_BYTES).read_to_end(&mut log));
        errors_in(&String::from_utf8_lossy(&log))
    }

    fn receive(&self, other: Option<(BorrowedFd, &dyn Fn())>) -> io::Result<Response> {
        while let Some((fd, serve)) = other {
            let mut watched = [PollFd::new(&self.socket, PollFlags::IN), PollFd::new(&fd, PollFlags::IN)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
            if !watched[0].revents().is_empty() {
                break;
            }
            serve();
        }
        let mut buffer = [0; 8192];
        let length = rustix::io::retry_on_intr(|| rustix::io::read(&self.socket, &mut buffer))?;
        Ok(Response::decode(&buffer[..length])?)
    }
}

pub fn own_path(descriptor: impl std::fmt::Display) -> String {
    format!("/proc/self/fd/{descriptor}")
}

/// The first few, without their places in CRIU's source.
fn errors_in(log: &str) -> String {
    let errors = log.lines().filter_map(|line| Some(line.split_once("Error (")?.1.split_once("): ")?.1));
    let errors: Vec<_> = errors
        .filter(|error| !error.ends_with("FAILED.") && !error.contains("RLIMIT_NOFILE for self"))
        .take(4)
        .map(|it| format!("{it:.300}"))
        .collect();
    if errors.is_empty() { "CRIU ended without a word".into() } else { errors.join("; ") }
}
