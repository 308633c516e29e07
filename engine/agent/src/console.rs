//! The input and output of a job, which callers take up and leave while it runs.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use dsec_proto::limits::CHUNK_BYTES;
use dsec_proto::message::{JobOutput, Stream, WriteJob};
use tokio::sync::{Mutex, Notify, mpsc};

use crate::clock;

/// What an entry costs beyond its bytes.
const ENTRY_BYTES: usize = 96;

#[derive(Debug)]
pub struct Console {
    pub log: Rc<Log>,
    /// Hands the input to the command, a piece at a time. `None` is its end.
    sender: mpsc::Sender<Option<Vec<u8>>>,
    receiver: Mutex<mpsc::Receiver<Option<Vec<u8>>>>,
    last_attempt: Mutex<String>,
}

impl Console {
    pub fn new(log: Rc<Log>) -> Self {
        let (sender, receiver) = mpsc::channel(2);
        Self { log, sender, receiver: receiver.into(), last_attempt: Mutex::default() }
    }

    /// Input after the end of input is dropped. If this is cancelled, nothing has been written.
    pub async fn write(&self, WriteJob { data, closes, attempt, .. }: WriteJob) {
        let mut last_attempt = self.last_attempt.lock().await;
        if *last_attempt != attempt
            && let Ok(room) = self.sender.reserve_many(1 + usize::from(closes)).await
        {
            room.zip([Some(data), None]).for_each(|(room, piece)| room.send(piece));
            *last_attempt = attempt;
        }
    }

    pub async fn next_input(&self) -> Option<Vec<u8>> {
        let mut receiver = self.receiver.lock().await;
        let piece = receiver.recv().await.flatten();
        if piece.is_none() {
            receiver.close();
        }
        piece
    }
}

/// The latest output, each write with its stream and its time.
#[derive(Debug, Default)]
pub struct Log {
    entries: RefCell<VecDeque<JobOutput>>,
    cap_bytes: usize,
    held_bytes: Cell<usize>,
    end: Cell<u64>,
    /// How far those have read who must miss nothing.
    places: RefCell<Vec<Weak<Cell<u64>>>>,
    /// There is more output, or a reader has moved on.
    changed: Notify,
}

#[derive(Debug)]
pub struct Reader {
    log: Rc<Log>,
    place: Rc<Cell<u64>>,
}

impl Log {
    pub fn new(cap_bytes: usize) -> Rc<Self> {
        Rc::new(Self { cap_bytes, ..Self::default() })
    }

    pub fn end(&self) -> u64 {
        self.end.get()
    }

    /// Waits while it is too full, and its oldest entry is still needed.
    pub async fn push(&self, stream: Stream, bytes: &[u8]) {
        for data in bytes.chunks(CHUNK_BYTES) {
            let offset = self.end.replace(self.end() + data.len() as u64);
            let entry = JobOutput { stream, data: data.to_vec(), offset, unix_s: clock::unix_s() };
            self.entries.borrow_mut().push_back(entry);
            self.held_bytes.update(|held| held + data.len() + ENTRY_BYTES);
            self.changed.notify_waiters();
            while self.held_bytes.get() > self.cap_bytes {
                if !self.drop_oldest() {
                    self.changed.notified().await;
                }
            }
        }
    }

    /// The writer waits for a reader that `holds_back`.
    pub fn reader(self: &Rc<Self>, offset: u64, holds_back: bool) -> Reader {
        let (place, mut places) = (Rc::new(Cell::new(offset)), self.places.borrow_mut());
        places.retain(|place| place.strong_count() > 0);
        places.extend(holds_back.then(|| Rc::downgrade(&place)));
        Reader { log: self.clone(), place }
    }

    fn drop_oldest(&self) -> bool {
        let least = self.places.borrow().iter().filter_map(Weak::upgrade).map(|place| place.get()).min();
        let is_read = |entry: &mut JobOutput| least.is_none_or(|least| least >= end_of(entry));
        let oldest = self.entries.borrow_mut().pop_front_if(is_read);
        oldest.map(|entry| self.held_bytes.update(|held| held - entry.data.len() - ENTRY_BYTES)).is_some()
    }
}

impl Reader {
    /// What comes next before `end`, of all that is still kept.
    pub fn next_before(&self, end: u64) -> Option<JobOutput> {
        let (entries, place) = (self.log.entries.borrow(), self.place.get());
        let entry = entries.get(entries.partition_point(|entry| end_of(entry) <= place))?;
        let offset = Some(place.max(entry.offset)).filter(|offset| *offset < end)?;
        let data = entry.data[usize::try_from(offset - entry.offset).ok()?..].to_vec();
        self.place.set(end_of(entry));
        self.log.changed.notify_waiters();
        Some(JobOutput { data, offset, ..*entry })
    }

    pub async fn changed(&self) {
        self.log.changed.notified().await;
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.log.changed.notify_waiters();
    }
}

fn end_of(entry: &JobOutput) -> u64 {
    entry.offset + entry.data.len() as u64
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    fn read_all(reader: &Reader) -> Vec<(u64, Vec<u8>)> {
        std::iter::from_fn(|| reader.next_before(u64::MAX)).map(|entry| (entry.offset, entry.data)).collect()
    }

    #[test]
    fn a_passive_reader_sees_by_the_offsets_what_it_has_missed() {
        let log = Log::new(2 * (ENTRY_BYTES + 2));
        let (early, midway) = (log.reader(0, false), log.reader(5, false));
        [b"ab", b"cd", b"ef"].iter().for_each(|bytes| block_on(log.push(Stream::Stdout, *bytes)));
        assert_eq!(read_all(&early), [(2, b"cd".into()), (4, b"ef".into())]);
        assert_eq!(read_all(&midway), [(5, b"f".into())]);
    }

    #[test]
    fn the_writer_waits_for_a_reader_that_must_miss_nothing() {
        let log = Log::new(0);
        let reader = log.reader(0, true);
        let mut push = std::pin::pin!(log.push(Stream::Stdout, b"ab"));
        assert!(block_on(poll_once(&mut push)).is_none());
        assert_eq!(read_all(&reader), [(0, b"ab".into())]);
        assert!(block_on(poll_once(&mut push)).is_some());
    }
}
