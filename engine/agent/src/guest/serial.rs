//! Under QEMU, which has no vsock without the host's help: a process that makes connections of a serial line.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use dsec_linux::Context;
use dsec_linux::process::{Fork, SingleThreaded};
use dsec_proto::serial::{Event, Line, Token};
use dsec_proto::{Fault, Result};
use tokio::task::{JoinHandle, spawn_local};

use super::boot::set;
use super::init::halt;
use crate::pipe::Pipe;

/// In init's own root, which the sandbox cannot see.
const SOCKET: &str = "agent";

/// The wait for a port that the host has yet to announce or to connect.
const PORT_PAUSE: Duration = Duration::from_millis(5);

/// Gives the socket to which the bridge connects.
pub fn start_bridge(alone: SingleThreaded) -> dsec_linux::Result<OwnedFd> {
    let listener = UnixListener::bind(SOCKET).step("bind the agent's socket")?;
    let bridge = alone.fork(Fork::PLAIN, |_| {
        crate::runtime::block_on(bridge(SOCKET, None)).map_or_else(|fault| halt(fault), |()| 0)
    });
    set(&format!("/proc/{}/oom_score_adj", bridge.step("start the serial bridge")?), "-1000")?;
    Ok(listener.into())
}

/// Joins the agent's `socket` to the port of that name, or else to the only one.
pub async fn bridge(socket: &str, port: Option<&str>) -> Result<()> {
    let port = Rc::new(Pipe::new(open_port(port).await.into()).map_err(Fault::internal)?);
    let (mut line, mut connection) = (Line::default(), None);
    loop {
        let bytes = port.read().await.map_err(Fault::internal)?;
        if bytes.is_empty() {
            tokio::time::sleep(PORT_PAUSE).await;
        }
        for event in line.decode(&bytes) {
            match (event, &connection) {
                (Event::Open(token), _) => connection = Some(Connection::open(socket, port.clone(), token)?),
                (Event::Data(data), Some(Connection { agent, .. })) => _ = agent.write_all(&data).await,
                _ => connection = None,
            }
        }
    }
}

async fn open_port(wanted: Option<&str>) -> File {
    let open = || {
        let is_wanted = |port: &fs::DirEntry| {
            wanted.is_none_or(|wanted| {
                fs::read_to_string(port.path().join("name")).is_ok_and(|name| name.trim() == wanted)
            })
        };
        let name = fs::read_dir("/sys/class/virtio-ports").ok()?.flatten().find(is_wanted)?.file_name();
        File::options().read(true).write(true).open(Path::new("/dev").join(name)).ok()
    };
    let mut pause = PORT_PAUSE;
    loop {
        match open() {
            Some(port) => return port,
            None => tokio::time::sleep(pause).await,
        }
        // A disk with the agent may be booted where there is no such port.
        pause = (pause + pause / 8).min(Duration::from_secs(5));
    }
}

struct Connection {
    agent: Rc<Pipe>,
    answers: JoinHandle<()>,
}

impl Connection {
    fn open(socket: &str, port: Rc<Pipe>, token: Token) -> Result<Self> {
        let socket = UnixStream::connect(socket).and_then(|socket| Pipe::new(socket.into()));
        let agent = Rc::new(socket.map_err(Fault::internal)?);
        let (source, mut event) = (agent.clone(), Event::Open(token));
        let answers = spawn_local(async move {
            loop {
                let mut bytes = Vec::new();
                event.encode(&mut bytes);
                if port.write_all(&bytes).await.is_err() || event == Event::Close {
                    return;
                }
                event = source
                    .read()
                    .await
                    .ok()
                    .filter(|data| !data.is_empty())
                    .map_or(Event::Close, Event::Data);
            }
        });
        Ok(Self { agent, answers })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.answers.abort();
    }
}
