//! Accepts clients' connections, learns who is on each, and answers their calls.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::dial::Wire;
use dsec_proto::frame::Decoder;
use dsec_proto::limits::MAX_HANDSHAKE_BYTES;
use dsec_proto::mux::Mux;
use dsec_proto::socket::{self, Socket};
use dsec_proto::tls::Stream;
use dsec_proto::{Body, Code, Endpoint, Fault, Link, Result};
use futures_lite::future;
use tokio::net::{TcpListener, UnixListener};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use crate::calls;
use crate::iam::Caller;
use crate::state::Gateway;
use crate::state::clients::{CLOSE_TIMEOUT, Client, Handovers, Room};
use crate::state::options::Members;

const MAX_CONNECTIONS: usize = 16_384;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client's host may be silent.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long connections that were closed to make room get to end.
const ROOM_PERIOD: Duration = Duration::from_millis(25);

#[derive(Debug)]
pub enum Listener {
    Unix(UnixListener),
    Tcp { socket: TcpListener, is_tls: bool },
}

impl Listener {
    pub fn new(endpoint: &Endpoint, socket: OwnedFd) -> io::Result<Self> {
        Ok(match endpoint {
            Endpoint::Unix(_) => Self::Unix(UnixListener::from_std(socket.into())?),
            _ => Self::Tcp {
                socket: TcpListener::from_std(socket.into())?,
                is_tls: matches!(endpoint, Endpoint::Tls(_)),
            },
        })
    }

    async fn next(&self) -> io::Result<(Wire, bool)> {
        Ok(match self {
            Self::Unix(socket) => (Wire::Unix(socket.accept().await?.0), false),
            Self::Tcp { socket, is_tls } => {
                (Wire::tuned(socket.accept().await?.0, SILENCE_TIMEOUT)?, *is_tls)
            }
        })
    }
}

pub async fn accept(gateway: Rc<Gateway>, listener: Listener) {
    let clients = &gateway.clients;
    loop {
        let (wire, is_tls) = match listener.next().await {
            Ok(next) => next,
            Err(error) => {
                let is_full = matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
                if !is_full || clients.make_room() == Room::None {
                    warn!(%error, "cannot accept a connection");
                }
                sleep(4 * ROOM_PERIOD).await;
                continue;
            }
        };
        while clients.count.get() >= MAX_CONNECTIONS && clients.make_room() == Room::Soon {
            sleep(ROOM_PERIOD).await;
        }
        if clients.count.get() >= MAX_CONNECTIONS {
            let message = format!("the gateway takes at most {MAX_CONNECTIONS} connections");
            refuse(&wire, Fault::new(Code::Overloaded, message));
            continue;
        }
        let (gateway, link) = (gateway.clone(), Link::new(Mux::callee(None)));
        let number = clients.add_stranger(link.clone());
        clients.count.update(|count| count + 1);
        spawn_local(async move {
            match serve(&gateway, &link, number, wire, is_tls).await {
                reason if reason.code == Code::Unavailable => debug!(%reason, "a client left"),
                reason => warn!(%reason, "dropped a client"),
            }
            gateway.clients.count.update(|count| count - 1);
        });
    }
}

/// Returns why the connection ended.
async fn serve(gateway: &Rc<Gateway>, link: &Link, number: u64, wire: Wire, is_tls: bool) -> Fault {
    let greeting = future::or(greet(gateway, link, wire, is_tls), async { Err(link.closed().await) });
    let greeting = timeout(HANDSHAKE_TIMEOUT, greeting).await;
    gateway.clients.remove(number);
    match greeting {
        Ok(Ok((stream, caller))) => answer_calls(gateway, link, &stream, caller).await,
        Ok(Err(fault)) => fault,
        Err(_) => Fault::protocol("the client sent no greeting"),
    }
}

/// Returns why the connection ended.
pub async fn answer_calls(gateway: &Rc<Gateway>, link: &Link, socket: &impl Socket, caller: Caller) -> Fault {
    let client = Rc::new(Client { caller, handovers: Handovers::default() });
    let number = gateway.clients.add(link.clone(), &client.caller);
    let on_call =
        |call, request| drop(spawn_local(calls::answer(gateway.clone(), client.clone(), call, request)));
    let refusal = async {
        let reason = future::or(gateway.iam.until_revoked(&client.caller), link.closed()).await;
        link.refuse(reason.clone());
        sleep(CLOSE_TIMEOUT).await;
        reason
    };
    let reason = future::or(socket::drive(link, socket, on_call), refusal).await;
    link.close(reason.clone());
    gateway.clients.remove(number);
    reason
}

/// Reads the first frame apart, since its token may take a while to check.
async fn greet(gateway: &Gateway, link: &Link, wire: Wire, is_tls: bool) -> Result<(Stream<Wire>, Caller)> {
    let is_local = matches!(wire, Wire::Unix(_));
    let stream = match gateway.options.tls.as_ref().filter(|_| is_tls) {
        Some(identity) => Stream::accept(wire, identity).await?,
        None => Stream::plain(wire),
    };
    let identify = async {
        let (mut bytes, mut decoder) =
            (socket::read_exactly(&stream, size_of::<u32>()).await?, Decoder::default());
        let length = bytes.first_chunk().copied().map_or(0, u32::from_le_bytes) as usize;
        if length <= MAX_HANDSHAKE_BYTES {
            bytes.extend(socket::read_exactly(&stream, length).await?);
        }
        decoder.feed(&bytes);
        let token = match decoder.next(MAX_HANDSHAKE_BYTES)?.map(|(frame, _)| frame.body).unwrap_or_default()
        {
            Body::Hello(hello) => hello.token,
            other => return Err(other.unexpected()),
        };
        let (options, token) = (&gateway.options, token.as_deref());
        let has_projects = matches!(options.members, Members::InEtcd(_));
        let caller = gateway.iam.identify(options.token.as_deref(), has_projects, token, is_local).await?;
        link.receive(&bytes).map(|_| caller)
    };
    let caller = identify.await.inspect_err(|fault| refuse(&stream, fault.clone()))?;
    Ok((stream, caller))
}

fn refuse(socket: &impl Socket, reason: Fault) {
    let mut mux: Mux = Mux::callee(None);
    mux.refuse(reason);
    let _ = socket.try_write(&mux.take_outgoing());
}
