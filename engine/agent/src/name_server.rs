//! A service's name server. It knows the names of its group, and passes all others on to the router's.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use dsec_linux::net::{GROUP_NAME_SERVER, NAME_SERVER};
use dsec_proto::message::Pair;
use dsec_sandbox::dns::Query;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use tokio::net::UdpSocket;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until, timeout};

const PORT: u16 = 53;
const MAX_DATAGRAM_BYTES: usize = 1232;

/// The agent is outside the sandbox's limits, so it takes no more queries than this in each period.
const BATCH: usize = 1000;
const PERIOD: Duration = Duration::from_millis(100);

/// As many as the router takes of one sandbox, and for longer than a resolver waits.
const MAX_FORWARDED: usize = 256;
const FORWARD_TIMEOUT: Duration = Duration::from_secs(30);

/// `names` are each with one of their addresses.
pub fn start(names: &[Pair]) -> io::Result<()> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::INET, SocketType::DGRAM, flags, None)?;
    // A service may be a name server too.
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &SocketAddr::from((GROUP_NAME_SERVER, PORT)))?;
    let names = names.iter().filter_map(|pair| Some((pair.name.clone(), pair.value.parse().ok()?))).collect();
    spawn_local(serve(UdpSocket::from_std(socket.into())?.into(), names));
    Ok(())
}

async fn serve(socket: Rc<UdpSocket>, names: Vec<(String, Ipv4Addr)>) {
    let mut buffer = [0; MAX_DATAGRAM_BYTES];
    loop {
        let start = Instant::now();
        for _ in 0..BATCH {
            let Ok((length, asker)) = socket.recv_from(&mut buffer).await else { continue };
            let Some(query) = Query::parse(&buffer[..length]) else { continue };
            let own = names.iter().filter(|(name, _)| name.as_bytes().eq_ignore_ascii_case(&query.name));
            let addresses: Vec<_> = own.map(|(_, address)| *address).collect();
            // Each forwarded query holds the socket.
            if addresses.is_empty() && Rc::strong_count(&socket) <= MAX_FORWARDED {
                let (socket, datagram, failure) =
                    (socket.clone(), buffer[..length].to_vec(), query.failure());
                spawn_local(async move {
                    let reply = timeout(FORWARD_TIMEOUT, forward(&datagram)).await.ok().and_then(Result::ok);
                    let _ = socket.send_to(&reply.unwrap_or(failure), asker).await;
                });
            } else {
                let reply = if addresses.is_empty() { query.failure() } else { query.answer(&addresses) };
                let _ = socket.send_to(&reply, asker).await;
            }
        }
        sleep_until(start + PERIOD).await;
    }
}

/// It fails at once in a sandbox that has no link.
async fn forward(query: &[u8]) -> io::Result<Vec<u8>> {
    let socket = UdpSocket::bind(SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0))).await?;
    socket.connect(SocketAddr::from((NAME_SERVER, PORT))).await?;
    socket.send(query).await?;
    let mut reply = vec![0; MAX_DATAGRAM_BYTES];
    let length = socket.recv(&mut reply).await?;
    reply.truncate(length);
    Ok(reply)
}
