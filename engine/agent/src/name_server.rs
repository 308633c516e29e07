//! A container's name server. It knows the names on its private networks, and passes all others on to the router's.

use std::cell::{OnceCell, RefCell};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use dsec_linux::net::{GROUP_NAME_SERVER, NAME_SERVER};
use dsec_proto::Fault;
use dsec_proto::limits::{MAX_NAMES, within};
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

/// Each with one of its addresses.
type Table = Rc<RefCell<Vec<(String, Ipv4Addr)>>>;

/// Empty until the server has been started.
#[derive(Debug, Default)]
pub struct Names(OnceCell<Table>);

impl Names {
    pub fn start(&self, names: &[Pair]) -> io::Result<()> {
        let table = self.0.get_or_init(|| RefCell::new(parse(names)).into());
        spawn_local(serve(bind()?.into(), table.clone()));
        Ok(())
    }

    pub fn replace(&self, names: &[Pair]) -> dsec_proto::Result<()> {
        within("the number of names", names.len(), 0..=MAX_NAMES)?;
        let table = self.0.get().ok_or_else(|| Fault::invalid("the sandbox has no name server"))?;
        table.replace(parse(names));
        Ok(())
    }
}

fn parse(names: &[Pair]) -> Vec<(String, Ipv4Addr)> {
    names.iter().filter_map(|pair| Some((pair.name.clone(), pair.value.parse().ok()?))).collect()
}

fn bind() -> io::Result<UdpSocket> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::INET, SocketType::DGRAM, flags, None)?;
    // A service may be a name server too.
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &SocketAddr::from((GROUP_NAME_SERVER, PORT)))?;
    UdpSocket::from_std(socket.into())
}

async fn serve(socket: Rc<UdpSocket>, names: Table) {
    let mut buffer = [0; MAX_DATAGRAM_BYTES];
    loop {
        let start = Instant::now();
        for _ in 0..BATCH {
            let Ok((length, asker)) = socket.recv_from(&mut buffer).await else { continue };
            let Some(query) = Query::parse(&buffer[..length]) else { continue };
            let is_asked = |(name, _): &&(String, _)| name.as_bytes().eq_ignore_ascii_case(&query.name);
            let addresses: Vec<_> =
                names.borrow().iter().filter(is_asked).map(|(_, address)| *address).collect();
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
