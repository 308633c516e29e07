//! The sockets that let a sandbox and an engine find each other again.
//!
//! They are on the scratch disk, which lasts as long as any sandbox does, and outside the volumes, so that a
//! sandbox at its disk limit can still be given one.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use dsec_linux::channel::address_in;
use dsec_linux::{Context, Result, unless_absent};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, UCred};

use crate::Containers;
use crate::containers::{AGENTS, WORKERS};

const WORKER_SOCKET: &str = "dsec.sock";

impl Containers {
    pub fn agent_socket(&self, id: &str) -> PathBuf {
        self.run().join(AGENTS).join(id)
    }

    /// Never waits for the agent, and fails at once if there is none. Also gives the agent's process and user.
    pub fn connect_agent(&self, id: &str) -> Result<(UnixStream, UCred)> {
        let connect = || -> io::Result<_> {
            let (folder, socket) = (File::open(self.run().join(AGENTS))?, new_socket(SocketFlags::NONBLOCK)?);
            net::connect(&socket, &address_in(&folder, id)?)?;
            let agent = net::sockopt::socket_peercred(&socket)?;
            Ok((socket.into(), agent))
        };
        connect().step("reach the agent")
    }

    /// A non-blocking listener, which takes the place of any earlier one at `/dev/node/dsec.sock` in a worker.
    pub fn listen_for_worker(&self, id: &str) -> Result<OwnedFd> {
        let listen = || -> io::Result<_> {
            let path = make_worker_folder(&self.run(), id)?;
            let (draft, socket) = (path.join("new"), new_socket(SocketFlags::NONBLOCK)?);
            unless_absent(fs::remove_file(&draft))?;
            let folder = File::open(&path)?;
            net::bind(&socket, &address_in(&folder, "new")?)?;
            net::listen(&socket, i32::MAX)?;
            fs::set_permissions(&draft, Permissions::from_mode(0o666))?;
            fs::rename(draft, path.join(WORKER_SOCKET)).map(|()| socket)
        };
        listen().step("make a worker's socket")
    }

    pub(crate) fn remove_sockets(&self, id: &str) -> Result<()> {
        let run = self.run();
        unless_absent(fs::remove_file(run.join(AGENTS).join(id)))
            .and(unless_absent(fs::remove_dir_all(run.join(WORKERS).join(id))))
            .step("remove a container's sockets")
    }
}

/// Runs in the launcher, whose working directory is the node's `run`. The kernel names whoever
/// calls `listen` as the peer of each connection, so that is left to the agent.
pub(crate) fn bind_for_agent(socket: &OwnedFd, id: &str) -> Result<()> {
    let address = SocketAddrUnix::new(Path::new(AGENTS).join(id));
    address.and_then(|address| net::bind(socket, &address)).step("bind the agent's socket")
}

pub(crate) fn make_worker_folder(run: &Path, id: &str) -> io::Result<PathBuf> {
    let folder = run.join(WORKERS).join(id);
    fs::create_dir_all(&folder)?;
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).map(|()| folder)
}

pub(crate) fn new_socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags | SocketFlags::CLOEXEC, None)?)
}
