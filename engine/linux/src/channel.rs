//! Whole messages, with descriptors, between two of the node's own processes. The encoding is JSON,
//! since after an upgrade the supervisor is of another build than its children.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::Path;

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

/// The most descriptors in one message.
pub const MAX_DESCRIPTORS: usize = 80;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

#[derive(Debug)]
pub struct Channel(OwnedFd);

impl Channel {
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(ours), theirs))
    }

    /// Replaces the socket `name` in `folder`, whose path may be longer than a socket's. It is the caller's user's
    /// alone.
    pub fn listen(folder: &Path, name: &str) -> io::Result<OwnedFd> {
        crate::unless_absent(std::fs::remove_file(folder.join(name)))?;
        let socket = at(folder, name, |socket, address| net::bind(socket, address))?;
        rustix::fs::chmod(folder.join(name), rustix::fs::Mode::RUSR | rustix::fs::Mode::WUSR)?;
        Ok(net::listen(&socket, 1).map(|()| socket)?)
    }

    pub fn accept(listener: impl AsFd) -> io::Result<Self> {
        Ok(Self(net::accept_with(listener, SocketFlags::CLOEXEC)?))
    }

    pub fn connect(folder: &Path, name: &str) -> io::Result<Self> {
        at(folder, name, |socket, address| net::connect(socket, address)).map(Self)
    }

    pub fn from_stdin() -> io::Result<Self> {
        io::stdin().as_fd().try_clone_to_owned().map(Self)
    }

    #[cfg(feature = "serde")]
    pub fn send(&self, message: &impl serde::Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        self.send_bytes(&serde_json::to_vec(message)?, fds)
    }

    /// Waits for a message. `UnexpectedEof` means that the peer has gone.
    #[cfg(feature = "serde")]
    pub fn receive<T: serde::de::DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let peek = || net::recv(&self.0, &mut [0_u8; 0], RecvFlags::PEEK | RecvFlags::TRUNC);
        let mut message = vec![0; rustix::io::retry_on_intr(peek)?.1];
        let (_, fds) = self.receive_into(&mut message)?;
        Ok((serde_json::from_slice(&message)?, fds))
    }

    pub fn send_descriptors(&self, fds: &[BorrowedFd]) -> io::Result<()> {
        self.send_bytes(&[0], fds)
    }

    /// This and [`Self::send_descriptors`] work on a stream socket too.
    pub fn receive_descriptors(&self) -> io::Result<Vec<OwnedFd>> {
        self.receive_into(&mut [0]).map(|(_, fds)| fds)
    }

    /// A short text, with at most one descriptor.
    pub fn send_labelled(&self, label: &str, fd: Option<BorrowedFd>) -> io::Result<()> {
        self.send_bytes(label.as_bytes(), fd.as_slice())
    }

    pub fn receive_labelled(&self) -> io::Result<(String, Option<OwnedFd>)> {
        let mut label = vec![0; 2 * libc::PATH_MAX as usize];
        let (length, mut fds) = self.receive_into(&mut label)?;
        Ok((String::from_utf8_lossy(&label[..length]).into_owned(), fds.pop()))
    }

    pub fn send_text(&self, text: &str) -> io::Result<()> {
        self.send_bytes(text.as_bytes(), &[])
    }

    /// What is past the first kibibyte is dropped.
    pub fn receive_text(&self) -> io::Result<String> {
        let mut message = [0; 1024];
        let (length, _) = self.receive_into(&mut message)?;
        Ok(String::from_utf8_lossy(&message[..length]).into_owned())
    }

    fn send_bytes(&self, message: &[u8], fds: &[BorrowedFd]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if fds.len() > MAX_DESCRIPTORS || !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(io::Error::other("too many descriptors for one message"));
        }
        net::sendmsg(&self.0, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    fn receive_into(&self, message: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let receive =
            || net::recvmsg(&self.0, &mut [IoSliceMut::new(message)], &mut control, RecvFlags::CMSG_CLOEXEC);
        let length = rustix::io::retry_on_intr(receive)?.bytes;
        if length == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let rights = control.drain().filter_map(|part| match part {
            RecvAncillaryMessage::ScmRights(fds) => Some(fds),
            _ => None,
        });
        Ok((length, rights.flatten().collect()))
    }
}

/// By descriptor, since a socket's path must be short and a folder's need not be.
pub fn address_in(folder: &std::fs::File, name: &str) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new(format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()))?)
}

fn at(
    folder: &Path,
    name: &str,
    apply: impl FnOnce(&OwnedFd, &SocketAddrUnix) -> rustix::io::Result<()>,
) -> io::Result<OwnedFd> {
    let folder = std::fs::File::open(folder)?;
    let address = address_in(&folder, name)?;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    Ok(apply(&socket, &address).map(|()| socket)?)
}

impl From<OwnedFd> for Channel {
    fn from(end: OwnedFd) -> Self {
        Self(end)
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
