//! The listening sockets of a node or a gateway.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, chown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use dsec_linux::{Context, Result};
use dsec_proto::Endpoint;
use rustix::fs::Mode;

/// The kernel takes a dead engine's ring apart in the background, and until then its sockets stay open.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Listener {
    socket: OwnedFd,
    endpoint: Endpoint,
    /// Where a Unix socket is now. It gets its real name only once the node is ready.
    file: Option<PathBuf>,
}

impl Listener {
    pub fn bind(endpoint: &Endpoint, group: Option<&str>) -> Result<Self> {
        let bind = || -> io::Result<Self> {
            let listener = match endpoint {
                Endpoint::Unix(path) => Self::bind_unix(path, group)?,
                Endpoint::Tcp(address) | Endpoint::Tls(address) => {
                    let socket = TcpListener::bind(address)?;
                    let kind =
                        if matches!(endpoint, Endpoint::Tls(_)) { Endpoint::Tls } else { Endpoint::Tcp };
                    Self {
                        endpoint: kind(socket.local_addr()?.to_string()),
                        socket: socket.into(),
                        file: None,
                    }
                }
            };
            prepare(listener)
        };
        let deadline = Instant::now() + RELEASE_TIMEOUT;
        loop {
            match bind() {
                Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < deadline => {
                    std::thread::sleep(RELEASE_TIMEOUT / 100);
                }
                outcome => return outcome.step(format_args!("listen on {endpoint}")),
            }
        }
    }

    /// It is for root, for `group`, and for whoever started the node through sudo.
    fn bind_unix(path: &Path, group: Option<&str>) -> io::Result<Self> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let draft = path.with_added_extension("new");
        [path, &draft].into_iter().try_for_each(remove_if_stale)?;

        let umask = rustix::process::umask(Mode::from_raw_mode(0o177));
        let socket = UnixListener::bind(&draft);
        rustix::process::umask(umask);
        let listener =
            Self { socket: socket?.into(), endpoint: Endpoint::Unix(path.into()), file: Some(draft.clone()) };

        let owner = std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok());
        chown(&draft, owner, group.map(group_id).transpose()?)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o660))?;
        Ok(listener)
    }

    /// With the port that it got.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn publish(&mut self) -> Result<&Endpoint> {
        if let (Some(file), Endpoint::Unix(path)) = (&mut self.file, &self.endpoint) {
            fs::rename(&file, path).step(format_args!("create {path:?}"))?;
            file.clone_from(path);
        }
        Ok(&self.endpoint)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(file) = &self.file {
            let _ = fs::remove_file(file);
        }
    }
}

/// Readies a bound socket for an event loop.
pub fn prepare<Socket: AsFd>(socket: Socket) -> io::Result<Socket> {
    // A trainer's workers all connect at once. The kernel caps this at its own limit.
    rustix::net::listen(&socket, i32::MAX)?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok(socket)
}

/// Removes a socket that a killed node left, and nothing else.
fn remove_if_stale(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(found) if !found.file_type().is_socket() => {
            Err(io::Error::other("a file that is no socket is there"))
        }
        _ if UnixStream::connect(path).is_ok() => {
            Err(io::Error::new(ErrorKind::AddrInUse, "another node is listening there"))
        }
        _ => fs::remove_file(path),
    }
}

pub fn group_id(name: &str) -> io::Result<u32> {
    let group = nix::unistd::Group::from_name(name)?;
    group
        .map(|group| group.gid.as_raw())
        .ok_or_else(|| io::Error::other(format!("socket_group '{name}' does not exist")))
}
