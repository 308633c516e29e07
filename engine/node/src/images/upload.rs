//! A client's upload as a blocking reader.

use std::io::{self, Read};

use tokio::sync::mpsc;

/// `None` marks the end, so an upload that is cut off is an error.
pub struct Upload {
    incoming: mpsc::Receiver<Option<Vec<u8>>>,
    current: io::Cursor<Vec<u8>>,
    complete: bool,
}

impl Upload {
    pub fn new(incoming: mpsc::Receiver<Option<Vec<u8>>>) -> Self {
        Self { incoming, current: io::Cursor::default(), complete: false }
    }
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.current.read(buffer)?;
            if length > 0 || buffer.is_empty() || self.complete {
                return Ok(length);
            }
            match self.incoming.blocking_recv().ok_or_else(|| io::Error::other("the upload was cut off"))? {
                Some(bytes) => self.current = io::Cursor::new(bytes),
                None => self.complete = true,
            }
        }
    }
}
