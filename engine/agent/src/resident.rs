//! The agent in a full VM, where it is a service of a stock system.
//!
//! The whole machine is the sandbox, so commands run as its real root, behind no walls of ours. The agent may
//! start more than once in a sandbox's life, as after a reboot.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use dsec_linux::cgroup::Paths;
use dsec_linux::process::SingleThreaded;
use dsec_linux::{Context, machine};
use dsec_proto::guest::{Body, Call, PORT_NAME};
use dsec_proto::message::Done;
use dsec_proto::{Code, Fault, Result};
use futures_lite::future;
use tokio::task::spawn_local;

use crate::agent::Agent;
use crate::engine::{self, Listener};
use crate::guest::{serial, take_in};
use crate::{clock, container, files, requests, session};

const SOCKET: &str = "/run/dsec-agent.sock";

pub fn run(_: Vec<OwnedFd>, alone: SingleThreaded) -> Result<()> {
    machine::claim();
    // SAFETY: the process has one thread, and has kept no pointer into its environment. Neither call takes any.
    unsafe { (libc::clearenv(), libc::signal(libc::SIGPIPE, libc::SIG_IGN)) };
    let outcome = crate::runtime::block_on(async {
        let (cgroup, bound) =
            make_cgroup().and_then(|cgroup| Ok((cgroup, bind()?))).map_err(Fault::internal)?;
        let (agent, listener) = (new_agent(alone, &cgroup)?, Listener::new(bound)?);
        let served = agent.clone();
        let engines = spawn_local(async move {
            let take = |call, request| take(&served, &cgroup, call, request);
            // The monitor ends a VM that no engine comes back for.
            Err(engine::serve(listener.accept().await, listener, take, || Duration::MAX).await)
        });
        let deaths = spawn_local(async move { agent.runner.reaper.run().await });
        let bridge = spawn_local(serial::bridge(SOCKET, Some(PORT_NAME)));
        future::or(engines, future::or(deaths, bridge)).await.map_err(Fault::internal)?
    });
    outcome.inspect_err(|fault| eprintln!("dsec-agent: {fault}"))
}

/// Moves aside in the cgroup that the service was given, and makes one there for all commands.
fn make_cgroup() -> dsec_linux::Result<PathBuf> {
    let own = Paths::of_this_process()?.unified;
    let make = || {
        ["agent", "commands"].iter().try_for_each(|name| fs::create_dir_all(own.join(name)))?;
        fs::write(own.join("agent/cgroup.procs"), "0")?;
        fs::write(own.join("cgroup.subtree_control"), "+memory +pids")
    };
    make().step(format_args!("make version 2 cgroups beneath {own:?}")).map(|()| own.join("commands"))
}

fn bind() -> dsec_linux::Result<OwnedFd> {
    let _ = fs::remove_file(SOCKET);
    let listener = UnixListener::bind(SOCKET).step("bind the agent's socket")?;
    fs::set_permissions(SOCKET, fs::Permissions::from_mode(0o600)).step("protect the agent's socket")?;
    Ok(listener.into())
}

fn new_agent(alone: SingleThreaded, cgroup: &Path) -> Result<Rc<Agent>> {
    let open = |path: &Path| File::open(path).map(OwnedFd::from).step(format_args!("open {path:?}"));
    let parts = || {
        fs::create_dir_all(session::MOUNT_POINT).step("make the sessions' folder")?;
        let cgroups = vec![open(cgroup)?, open(&cgroup.join("memory.events"))?];
        container::with_sessions(open(Path::new("/dev/null"))?, cgroups)
    };
    let agent = Agent::of_machine(alone, parts().map_err(Fault::internal)?)?;
    // So that no session has the number of one from before a reboot.
    agent.sessions.number_from(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() << 20);
    Ok(agent)
}

fn take(agent: &Rc<Agent>, cgroup: &Path, call: Call, request: Body) {
    let outcome = match request {
        // This tells a new engine that the steps which it has in its journal may have run under an earlier agent.
        Body::Adopt(_) if agent.runner.defaults.get().is_none() => {
            Err(Fault::new(Code::Unavailable, "the agent has been restarted"))
        }
        Body::Suspend(_) => Ok(()).inspect(|()| clock::set_stopped(true)),
        Body::Wake(wake) => take_in(&wake).inspect(|()| clock::set_stopped(false)),
        Body::Flush(_) => {
            let agent = agent.clone();
            return drop(spawn_local(async move {
                let outcome = call.unless_failed(files::flush(&agent, &call)).await;
                call.finish(outcome.map(|()| Done {}));
            }));
        }
        request => {
            let limit = request.as_setup().and_then(|setup| setup.pids_limit);
            match limit.map_or(Ok(()), |limit| fs::write(cgroup.join("pids.max"), limit.to_string())) {
                Ok(()) => return requests::take(agent, call, request),
                Err(error) => Err(Fault::internal(format_args!("cannot set pids_limit: {error}"))),
            }
        }
    };
    call.finish(outcome.map(|()| Done {}));
}
