//! Tells a stream's protocol by its first bytes.
//!
//! It takes for HTTP or TLS whatever a lenient server would, and their strict readers then refuse what is odd. It
//! holds nothing back, since another protocol may send a few letters and wait for an answer.

use super::step::{Kind, MAX_HELD_BYTES, Outcome, Step};

/// Enough of a word to tell `HTTP/`.
const WORD_BYTES: usize = 5;

#[derive(Debug, Default)]
pub struct Opening {
    /// Bytes of the input that have been looked at.
    read: usize,
    /// The line is so long that its start has been let go.
    is_cut: bool,
    words: usize,
    word: Vec<u8>,
    /// The last bytes, whatever word they are of.
    last: [u8; 3],
    method_has_lower_case: bool,
    is_get: bool,
}

impl Opening {
    pub fn step(&mut self, input: &[u8]) -> Outcome {
        if !self.is_cut && matches!(input[0], 20..=23 | 0x80..) {
            let Some(&start) = input.first_chunk() else { return Ok(Step::Peek) };
            if is_tls(start) {
                return Ok(Step::Switch(Kind::Tls));
            } else if is_ssl2_hello(input) {
                return Ok(Step::Finish);
            }
        }
        match input[self.read..].iter().find_map(|&byte| self.is_request_line(byte)) {
            Some(true) if self.is_cut => Err("an overlong HTTP request"),
            Some(true) => Ok(Step::Switch(Kind::Http)),
            Some(false) => Ok(Step::Finish),
            None if input.len() > MAX_HELD_BYTES => {
                (self.read, self.is_cut) = (0, true);
                Ok(Step::pass(input.len()))
            }
            None => {
                self.read = input.len();
                Ok(Step::Peek)
            }
        }
    }

    /// Takes the first line's next byte, and answers once it can.
    fn is_request_line(&mut self, byte: u8) -> Option<bool> {
        self.last = [self.last[1], self.last[2], byte];
        if is_blank(byte) {
            self.word.clear();
            return (byte == b'\n' && self.words > 0).then_some(false);
        }
        self.words += usize::from(self.word.is_empty());
        if self.word.len() < WORD_BYTES {
            self.word.push(byte);
        }
        if self.words == 1 {
            self.method_has_lower_case |= byte.is_ascii_lowercase();
            self.is_get = self.word.eq_ignore_ascii_case(b"GET");
            return (!is_token(byte)).then_some(false);
        }
        // HTTP/0.9 has no version. nginx still serves it, and proxies take its method in any case.
        let is_path = self.word == b"/" && !self.method_has_lower_case;
        let is_url = self.is_get && self.last == *b"://";
        ((self.words == 2 && (is_path || is_url)) || self.word.eq_ignore_ascii_case(b"HTTP/")).then_some(true)
    }
}

/// SSL 2's form of a ClientHello, which OpenSSL still takes and which has no place for a name.
pub fn is_ssl2_hello(input: &[u8]) -> bool {
    matches!(input, [0x80..=0xff, _, 1, 3, 0..=4, ..])
}

/// A ClientHello, or an alert or an empty record, which servers skip before one. Go's takes any version below 16.
fn is_tls(start: [u8; 6]) -> bool {
    matches!(start, [22, 0..16, _, _, _, 1] | [21, 0..16, _, 0, 2, _] | [20..=23, 3, _, 0, 0, _])
}

/// What any server splits a request line at. Python's has the most.
fn is_blank(byte: u8) -> bool {
    char::from(byte).is_whitespace() || matches!(byte, 0x1c..=0x1f)
}

fn is_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}
