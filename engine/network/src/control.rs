//! How an engine speaks to the router. Each [`Request`] gets one [`Reply`], in order.
//!
//! After an upgrade the two are of different builds, so a field may be added only with a `#[serde(default)]`.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::Path;

use dsec_linux::channel::Channel;
use dsec_linux::{Context, Result};
use dsec_proto::message::{Refusal, RefusalKind};
use rustix::fs::Mode;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};
use serde::{Deserialize, Serialize};

use crate::addresses::Slot;
use crate::netlink::Netlink;
use crate::rules::Rules;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Fails if this host cannot have a router. The hub's namespace comes with the reply.
    Greet,
    /// Gives a container a new `eth0`, with the addresses of `slot`, and sets its rules.
    /// A [`netlink_socket`] comes with this. Another sandbox that has the slot loses it.
    Attach { sandbox: String, slot: Slot, rules: Rules },
    /// The same for a VM, whose link has no interface until `MakeTap`.
    AttachVm { sandbox: String, slot: Slot, rules: Rules },
    /// Makes a [`tap_maker`], which comes with this, the link's far end. Its connections carry on.
    ///
    /// The guest takes the link's MAC address and MTU, turns ARP off, and routes everything to the interface.
    MakeTap { sandbox: String },
    /// By the time of the reply, nothing more passes that the new rules do not allow.
    SetRules { sandbox: String, rules: Rules },
    /// Gives [`Reply::Report`], and forgets the refusals in it.
    TakeReport { sandbox: String },
    /// Cuts it off, and gives its last [`Reply::Report`]. The interface goes with its namespace.
    Detach { sandbox: String },
    /// Detaches every link that has none of these slots. For a new engine, after it has attached its own.
    Retain { slots: Slots },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Report(Report),
    NotAttached,
    Failed(String),
}

/// A set, small enough for one message however many it holds.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Slots(Vec<u64>);

impl Slots {
    pub(crate) fn contains(&self, Slot(number): Slot) -> bool {
        self.0.get(usize::from(number / 64)).is_some_and(|word| word >> (number % 64) & 1 == 1)
    }
}

impl FromIterator<Slot> for Slots {
    fn from_iter<I: IntoIterator<Item = Slot>>(slots: I) -> Self {
        let mut words = vec![0; 1 << 10];
        for Slot(number) in slots {
            words[usize::from(number / 64)] |= 1 << (number % 64);
        }
        Self(words)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    refusals: Vec<(u8, String, u64, f64)>,
    /// How often, since this router attached it, something that its rules allow failed for the node's own
    /// want, as of descriptors. A command during which this grew has no result to trust.
    pub faults: u64,
    pub last_fault: Option<String>,
}

impl Report {
    pub(crate) fn new(refusals: Vec<Refusal>, faults: u64, last_fault: Option<String>) -> Self {
        let flat = |Refusal { kind, target, count, unix_s }| (kind.0, target, count, unix_s);
        Self { refusals: refusals.into_iter().map(flat).collect(), faults, last_fault }
    }

    pub fn into_refusals(self) -> Vec<Refusal> {
        let refusal =
            |(kind, target, count, unix_s)| Refusal { kind: RefusalKind(kind), target, count, unix_s };
        self.refusals.into_iter().map(refusal).collect()
    }
}

/// Makes the router's socket, for root alone. Connections wait in it while one router gives way to the next.
pub fn listen(path: &Path) -> Result<OwnedFd> {
    // A node that was killed has left one.
    let _ = std::fs::remove_file(path);
    let listen = || -> io::Result<_> {
        let socket = unix_socket(SocketFlags::empty())?;
        // The file takes this mode.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        with_address(path, |address| net::bind(&socket, address))?;
        net::listen(&socket, 4096)?;
        Ok(socket)
    };
    listen().step(format_args!("listen on {path:?}"))
}

/// A connection lasts as long as the router that took it, which serves each on a thread of its own.
///
/// With one request under way at a time, only [`Self::receive`] ever waits, and that not once the
/// descriptor is readable. It is also readable, with no request under way, when the router has died.
#[derive(Debug)]
pub struct Connection(Channel);

impl Connection {
    pub fn open(path: &Path) -> io::Result<Self> {
        let socket = unix_socket(SocketFlags::NONBLOCK)?;
        with_address(path, |address| net::connect(&socket, address))?;
        rustix::io::ioctl_fionbio(&socket, false)?;
        Ok(Self(socket.into()))
    }

    pub fn send(&self, request: &Request, descriptor: Option<BorrowedFd>) -> io::Result<()> {
        self.0.send(request, descriptor.as_slice())
    }

    /// An error means that the router has gone.
    pub fn receive(&self) -> io::Result<(Reply, Option<OwnedFd>)> {
        self.0.receive().map(|(reply, mut hub)| (reply, hub.pop()))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// What the router needs to set up a network namespace, which it lacks the privilege to enter: a netlink
/// socket made in it. `network` is the namespace, or a pidfd of a process in it. This takes microseconds.
pub fn netlink_socket(network: BorrowedFd) -> Result<OwnedFd> {
    within(network, || Netlink::open().map(OwnedFd::from).step("open a netlink socket"))
}

/// What the router needs to make a tap in its `hub`, which it has left for good.
pub fn tap_maker(hub: BorrowedFd) -> Result<OwnedFd> {
    within(hub, || dsec_linux::net::open_tap_maker().map(OwnedFd::from))
}

pub(crate) fn within<T>(network: BorrowedFd, open: impl FnOnce() -> Result<T>) -> Result<T> {
    let enter = |network| move_into_thread_name_spaces(network, ThreadNameSpaceType::NETWORK);
    let home = File::open("/proc/thread-self/ns/net").step("open the node's network namespace")?;
    enter(network).step("enter a network namespace")?;
    let opened = open();
    enter(home.as_fd()).expect("a thread must not stay in another network");
    opened
}

fn unix_socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags | SocketFlags::CLOEXEC, None)?)
}

/// Through the folder's descriptor, since a socket's path must be short and the folder's need not be.
fn with_address(path: &Path, act: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<()>) -> io::Result<()> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let folder = File::open(folder)?;
    let short = Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name);
    Ok(act(&SocketAddrUnix::new(short)?)?)
}
