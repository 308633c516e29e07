//! The messages of a Connect stream. Each follows a byte of flags and four of length.

const HEAD_BYTES: usize = 5;

const MESSAGE: u8 = 0;
const END_OF_STREAM: u8 = 2;

pub fn message(json: &[u8]) -> Vec<u8> {
    wrap(MESSAGE, json)
}

pub fn end_of_stream(json: &[u8]) -> Vec<u8> {
    wrap(END_OF_STREAM, json)
}

fn wrap(flags: u8, json: &[u8]) -> Vec<u8> {
    let length = u32::try_from(json.len()).expect("no frame of the node's is that long");
    [&[flags][..], &length.to_be_bytes(), json].concat()
}

/// Cuts a client's stream into its messages.
#[derive(Debug)]
pub struct Envelopes {
    buffer: Vec<u8>,
    /// How much of that has been given out.
    start: usize,
    limit_bytes: usize,
}

impl Envelopes {
    /// The limit is on each message.
    pub fn new(limit_bytes: usize) -> Self {
        Self { buffer: Vec::new(), start: 0, limit_bytes }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.start));
        self.buffer.extend(bytes);
    }

    /// `None` asks for more bytes.
    pub fn next_message(&mut self) -> Result<Option<&[u8]>, String> {
        let Some((&[flags, length @ ..], rest)) = self.buffer[self.start..].split_first_chunk::<HEAD_BYTES>()
        else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(length) as usize;
        if flags != MESSAGE {
            return Err(format!(
                "a message has the flags {flags}: it must be in an envelope, and not compressed"
            ));
        }
        if length > self.limit_bytes {
            return Err(format!("a message is over the limit of {} bytes", self.limit_bytes));
        }
        Ok(rest.get(..length).inspect(|_| self.start += HEAD_BYTES + length))
    }

    /// At the end of the stream.
    pub fn finish(&self) -> Result<(), String> {
        if self.start == self.buffer.len() {
            Ok(())
        } else {
            Err("the body does not end where its message does".into())
        }
    }
}
