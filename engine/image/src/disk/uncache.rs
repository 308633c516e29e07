//! Keeps the top out of the host's page cache. A guest caches its own disk, so the host's copy is a second one.
//!
//! `O_DIRECT` would not do: a guest may change a page while it is written, which btrfs later takes for damage.

use std::fs::File;
use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};
use std::thread;
use std::time::Duration;

use rustix::fs::{Advice, fadvise};

/// One advice starts to write the dirty pages, and a later one drops them. The waits between them double.
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LAST_WAIT: Duration = Duration::from_secs(8);

/// Its thread starts with the first use, since a monitor must have only one until it is jailed.
#[derive(Debug, Default)]
pub(super) struct Uncacher(OnceLock<SyncSender<()>>);

impl Uncacher {
    /// `top` must be the same each time. Only memory depends on this, so it reports no failure.
    pub fn note_use(&self, top: &File) {
        let start = || {
            let (note, uses) = sync_channel(1);
            let _ = top.try_clone().and_then(|top| thread::Builder::new().spawn(move || run(&top, &uses)));
            note
        };
        let _ = self.0.get_or_init(start).try_send(());
    }
}

fn run(top: &File, uses: &Receiver<()>) {
    while uses.recv().is_ok() {
        let mut wait = FIRST_WAIT;
        while wait <= LAST_WAIT {
            thread::sleep(wait);
            wait = match uses.try_recv() {
                Ok(()) => FIRST_WAIT,
                Err(TryRecvError::Empty) => wait * 2,
                Err(TryRecvError::Disconnected) => return,
            };
            let _ = fadvise(top, 0, None, Advice::DontNeed);
        }
    }
}
