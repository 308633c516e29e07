//! The image's own Python, stopped just before it would open its script. `zygote.py` is its side.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use dsec_linux::cgroup::Delegate;
use dsec_linux::channel::Channel;
use dsec_linux::process::{Forked, SingleThreaded};
use dsec_linux::seccomp::{ARCH_I386, ARCH_X86_64, Abi, Filter, Verdict};
use dsec_linux::{Context, credentials};
use dsec_proto::guest::{Preload, Setup};
use dsec_proto::message::{Exec, Pair, Stream};
use dsec_proto::{Fault, Result};
use rustix::process::Pid;

use super::call::new_input;
use super::frames::Frames;
use super::step::{Main, Step, read_into};
use super::{mounts, unavailable};
use crate::capture::Capture;
use crate::process::open_pipe;
use crate::program;
use crate::user::User;

/// In the fork server's own tree, which no call container sees.
const HOOK_FOLDER: &str = "/dev/shm";
const READY: &str = "ready";
const MAX_COMPLAINT_BYTES: usize = 2048;

/// The zygote is the image's code, and holds `CAP_SYS_ADMIN` to enter containers. These calls, which have the
/// same numbers everywhere, are all that the container's filter leaves it of mounting.
const MOUNT_CALLS: [u32; 8] = [428, 429, 430, 431, 432, 433, 442, 467];

#[derive(Debug)]
pub struct Zygote {
    pub pid: Pid,
    requests: Channel,
}

/// A copy of the zygote that waits in a call container.
#[derive(Debug)]
pub struct Interpreter {
    gate: Channel,
    reports: Channel,
    output: [OwnedFd; 2],
}

impl Zygote {
    /// Gives `None` if the image's Python cannot be one, and sends the engine what it said.
    pub fn start(
        alone: SingleThreaded,
        cgroups: &Delegate,
        defaults: &Setup,
        user: &User,
        preload: &Preload,
        engine: &mut Frames,
    ) -> Result<Option<Self>> {
        let exec = command(defaults, user, preload);
        let (requests, theirs) = Channel::pair().map_err(unavailable)?;
        // Of the same kinds as a call's, since Python looks at them once.
        let (stdin, (said, says)) = (new_input()?, open_pipe()?);
        let child = |forked: Forked, joined: dsec_linux::Result<()>| {
            let kept = [stdin.as_fd(), says.as_fd(), says.as_fd(), theirs.as_fd()];
            let Ok([_stdin, _stdout, stderr, _requests]) = forked.keep_only(kept) else { return u8::MAX };
            dsec_linux::signal::unblock_all();
            let ready = joined.and_then(|()| prepare(user)).map_err(Fault::internal);
            ready
                .and_then(|()| user.assume_keeping(credentials::ZYGOTE))
                .and_then(|()| program::execute_as(user, &exec, defaults, &stderr))
                .unwrap_or(u8::MAX)
        };
        let pid =
            cgroups.fork(alone, &cgroups.acquire().map_err(unavailable)?, child).map_err(unavailable)?;
        drop((says, theirs));

        let mut complaint = Capture::new(MAX_COMPLAINT_BYTES);
        while read_into(&mut complaint, &said) {}
        if requests.receive_text().is_ok_and(|text| text == READY) {
            return Ok(Some(Self { pid, requests }));
        }
        engine.send_bytes(Stream::Stderr, &[&b"it ended: "[..], &complaint.parts().concat()].concat())?;
        Ok(None)
    }

    /// Runs in a call's init. Returns once the copy is inside the container, with no more rights than its user.
    pub fn fork(&self, stdin: &File, join_files: &[OwnedFd]) -> Result<Interpreter> {
        let namespaces = ["pid", "mnt", "net", "ipc"].map(|kind| File::open(format!("/proc/self/ns/{kind}")));
        let namespaces = namespaces.into_iter().collect::<Result<Vec<_>, _>>().map_err(unavailable)?;
        let (gate, their_gate) = Channel::pair().map_err(unavailable)?;
        let (reports, their_reports) = Channel::pair().map_err(unavailable)?;
        let (stdout, stderr) = (open_pipe()?, open_pipe()?);
        let handed =
            [their_reports.as_fd(), their_gate.as_fd(), stdin.as_fd(), stdout.1.as_fd(), stderr.1.as_fd()]
                .into_iter()
                .chain(namespaces.iter().map(AsFd::as_fd))
                .chain(join_files.iter().map(AsFd::as_fd));
        self.requests.send_descriptors(&handed.collect::<Vec<_>>()).map_err(unavailable)?;
        drop(their_gate);
        match gate.receive_text().map_err(unavailable)? {
            text if text == READY => Ok(Interpreter { gate, reports, output: [stdout.0, stderr.0] }),
            complaint => Err(unavailable(complaint)),
        }
    }
}

impl Interpreter {
    /// Lets it go on to its script, with further variables.
    pub fn release(self, cores: &[usize], env: &[Pair]) -> Result<Step> {
        let cores: Vec<_> = cores.iter().map(usize::to_string).collect();
        let order = env.iter().fold(cores.join(" "), |text, it| format!("{text}\0{}={}", it.name, it.value));
        let started = Instant::now();
        self.gate.send_text(&order).map_err(unavailable)?;
        Ok(Step { main: Main::Forked(self.reports), output: self.output, started })
    }
}

/// The language's own command, with variables that make Python run the hook, and that the hook takes back.
fn command(defaults: &Setup, user: &User, preload: &Preload) -> Exec {
    let own_path =
        defaults.env.iter().rfind(|pair| pair.name == "PYTHONPATH").map(|pair| pair.value.as_str());
    let path: Vec<_> = [HOOK_FOLDER].into_iter().chain(own_path.filter(|path| !path.is_empty())).collect();
    let env = vec![
        Pair::new("PYTHONPATH", path.join(":")),
        Pair::new("DSEC_MODULES", preload.modules.join(" ")),
        Pair::new("DSEC_CAPABILITIES", credentials::held_by(user.uid).bits().to_string()),
    ];
    Exec { argv: Some(preload.argv.clone()), env, ..Exec::default() }
}

fn prepare(user: &User) -> dsec_linux::Result<()> {
    mounts::set_up_server(user)?;
    fs::write(format!("{HOOK_FOLDER}/sitecustomize.py"), include_str!("zygote.py")).step("write the hook")?;
    let verdicts: BTreeMap<_, _> = MOUNT_CALLS.map(|number| (number, Verdict::Return(libc::EPERM))).into();
    let first_unknown = MOUNT_CALLS[MOUNT_CALLS.len() - 1] + 1;
    let abis = [ARCH_X86_64, ARCH_I386].map(|arch| Abi { arch, first_unknown, verdicts: verdicts.clone() });
    Filter::compile(&abis).install()
}
