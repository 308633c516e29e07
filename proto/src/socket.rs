//! Joins a [`Link`] to a socket of any runtime.

use std::cell::RefCell;
use std::io::{self, ErrorKind};

use futures_lite::future;

use crate::limits::CHUNK_BYTES;
use crate::link::{Call, Link};
use crate::schema::Protocol;
use crate::{Code, Fault, Result};

thread_local! {
    /// One read buffer for all of a thread's connections, since nearly all of them are idle.
    /// It is not zeroed, so that it takes only the pages that have been needed.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(Vec::with_capacity(2 * CHUNK_BYTES));
}

/// A non-blocking stream socket. A wait may end early: the attempt after it then says `WouldBlock`.
pub trait Socket {
    fn readable(&self) -> impl Future<Output = io::Result<()>>;
    fn writable(&self) -> impl Future<Output = io::Result<()>>;
    /// Appends to `buffer`, within its capacity.
    fn try_read(&self, buffer: &mut Vec<u8>) -> io::Result<usize>;
    fn try_write(&self, bytes: &[u8]) -> io::Result<usize>;
}

/// Carries the link's bytes until the socket or the link closes, and returns the reason.
/// `on_call` is given each call that the peer makes. The caller then closes the link, with this
/// reason or with a better one.
pub async fn drive<S: Protocol>(
    link: &Link<S>,
    socket: &impl Socket,
    on_call: impl FnMut(Call<S>, S),
) -> Fault {
    let Err(reason) = future::or(send(link, socket), receive(link, socket, on_call)).await;
    // A peer that broke the protocol hears why if its socket has room, and is not waited for.
    let _ = socket.try_write(&link.take_outgoing());
    reason
}

async fn receive<S: Protocol>(
    link: &Link<S>,
    socket: &impl Socket,
    mut on_call: impl FnMut(Call<S>, S),
) -> Result<Never> {
    loop {
        link.wants_input().await?;
        socket.readable().await.map_err(lost)?;
        let opened = SCRATCH.with_borrow_mut(|buffer| {
            buffer.clear();
            match socket.try_read(buffer) {
                Ok(0) => Err(lost("the peer closed it")),
                Ok(_) => link.receive(buffer),
                Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Vec::new()),
                Err(error) => Err(lost(error)),
            }
        })?;
        opened.into_iter().for_each(|(call, request)| on_call(call, request));
    }
}

async fn send(link: &Link<impl Protocol>, socket: &impl Socket) -> Result<Never> {
    loop {
        // A failed write is left for the reader to report, after the peer's last words.
        let _ = write_all(socket, &link.outgoing().await?).await;
    }
}

pub async fn write_all(socket: &impl Socket, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match socket.try_write(bytes) {
            Ok(length) => bytes = &bytes[length..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => socket.writable().await?,
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

pub async fn read_exactly(socket: &impl Socket, length: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(length);
    while bytes.len() < length {
        socket.readable().await.map_err(lost)?;
        match socket.try_read(&mut bytes) {
            Ok(0) => return Err(lost("the peer closed it")),
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(lost(error)),
            _ => {}
        }
    }
    Ok(bytes)
}

type Never = std::convert::Infallible;

fn lost(cause: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Unavailable, format!("the connection was lost: {cause}"))
}
