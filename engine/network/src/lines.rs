//! The shards' connections to the router. Each has a thread while it is in use, and none while it is idle.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use dsec_linux::channel::Channel;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::lock;

/// How long a thread waits for its line's next request.
const LINGER: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };
/// While the host is out of descriptors or memory.
const RETRY_PERIOD: Duration = Duration::from_millis(100);

const LISTENER: u64 = u64::MAX;

struct Lines<F> {
    epoll: OwnedFd,
    /// By descriptor.
    idle: Mutex<HashMap<u64, Arc<Channel>>>,
    answer: F,
}

/// Starts to accept lines. `answer` takes one request from a line, and says whether that is still open.
pub fn serve(listener: OwnedFd, answer: impl Fn(&Channel) -> bool + Send + Sync + 'static) -> io::Result<()> {
    let lines =
        Arc::new(Lines { epoll: epoll::create(CreateFlags::CLOEXEC)?, idle: Mutex::default(), answer });
    epoll::add(&lines.epoll, &listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
    let watch = move || {
        let mut events = Vec::with_capacity(64);
        loop {
            let _ = epoll::wait(&lines.epoll, spare_capacity(&mut events), None);
            for key in events.drain(..).map(|event| event.data.u64()) {
                let outcome = match key {
                    LISTENER => Channel::accept(&listener).map(|line| lines.rest(line.into())),
                    key => lines.wake(key),
                };
                outcome.unwrap_or_else(|_| thread::sleep(RETRY_PERIOD));
            }
        }
    };
    thread::Builder::new().spawn(watch).map(drop)
}

impl<F: Fn(&Channel) -> bool + Send + Sync + 'static> Lines<F> {
    fn rest(self: &Arc<Self>, line: Arc<Channel>) {
        let (key, mut idle) = (line.as_raw_fd().cast_unsigned().into(), lock(&self.idle));
        // A line that cannot be watched is closed, and its shard connects anew.
        if epoll::add(&self.epoll, &line, EventData::new_u64(key), EventFlags::IN).is_ok() {
            idle.insert(key, line);
        }
    }

    fn wake(self: &Arc<Self>, key: u64) -> io::Result<()> {
        let mut idle = lock(&self.idle);
        let (lines, line) = (self.clone(), idle[&key].clone());
        if thread::Builder::new().spawn(move || lines.attend(line)).is_err() && (self.answer)(&idle[&key]) {
            // The host is out of tasks. A shard would take silence for a hung router, and end it with all links.
            return Ok(());
        }
        idle.remove(&key).map_or(Ok(()), |line| Ok(epoll::delete(&self.epoll, line)?))
    }

    fn attend(self: &Arc<Self>, line: Arc<Channel>) {
        while rustix::event::poll(&mut [PollFd::new(&line, PollFlags::IN)], Some(&LINGER))
            .is_ok_and(|ready| ready > 0)
        {
            if !(self.answer)(&line) {
                return;
            }
        }
        self.rest(line);
    }
}
