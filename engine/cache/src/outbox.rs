//! The notices on their way to one shard. Sending never waits, since it is done under a layer's lock.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::io::Errno;
use rustix::net::SendFlags;

use crate::POISONED;
use crate::message::{self, Notice};

/// The default leads nowhere, and so does one whose shard has gone.
#[derive(Clone, Debug, Default)]
pub struct Outbox(Option<Arc<Line>>);

#[derive(Debug)]
struct Line {
    socket: Arc<UnixStream>,
    backlog: Mutex<Backlog>,
}

/// What the socket had no room for. Only reads that wait and layers that are open cause notices, which bounds it.
#[derive(Debug, Default)]
struct Backlog {
    bytes: Vec<u8>,
    has_writer: bool,
}

impl Outbox {
    pub fn new(socket: Arc<UnixStream>) -> Self {
        Self(Some(Arc::new(Line { socket, backlog: Mutex::default() })))
    }

    /// Misses that are sent together reach the shard together, and so can merge.
    pub fn send(&self, notices: impl IntoIterator<Item = Notice>) {
        let Some(line) = &self.0 else { return };
        let bytes: Vec<_> = notices.into_iter().flat_map(|notice| message::encode(&notice, &[])).collect();
        let backlog = &mut *line.backlog.lock().expect(POISONED);
        backlog.bytes.extend(bytes);
        if backlog.has_writer || backlog.bytes.is_empty() {
            return;
        }
        match rustix::net::send(&line.socket, &backlog.bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(sent) => drop(backlog.bytes.drain(..sent)),
            Err(Errno::PIPE | Errno::CONNRESET) => backlog.bytes.clear(),
            Err(_) => {}
        }
        if !backlog.bytes.is_empty() {
            // If there is no thread to be had, the next notice tries again.
            let line = line.clone();
            let writer = std::thread::Builder::new().name("cache-out".into()).spawn(move || line.catch_up());
            backlog.has_writer = writer.is_ok();
        }
    }
}

impl Line {
    fn catch_up(&self) {
        loop {
            let mut backlog = self.backlog.lock().expect(POISONED);
            let bytes = std::mem::take(&mut backlog.bytes);
            if bytes.is_empty() {
                backlog.has_writer = false;
                return;
            }
            drop(backlog);
            let _ = (&*self.socket).write_all(&bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use dsec_image::Digest;

    use super::*;

    #[test]
    fn notices_keep_their_order_past_a_full_socket() {
        let (ours, mut shard) = UnixStream::pair().unwrap();
        let (outbox, layer) = (Outbox::new(ours.into()), "0".repeat(64).parse::<Digest>().unwrap());
        let notices = || (0..20_000).map(|chunk| Notice::Missed { layer, chunk });
        notices().for_each(|notice| outbox.send([notice]));
        drop(outbox);

        let mut received = Vec::new();
        shard.read_to_end(&mut received).unwrap();
        assert!(received == notices().flat_map(|notice| message::encode(&notice, &[])).collect::<Vec<_>>());
    }
}
