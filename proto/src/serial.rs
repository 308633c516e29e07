//! Connections to an agent over a serial line, for guests that have no vsock.

/// Text never holds it.
const ESCAPE: u8 = 0xc1;
const LITERAL: u8 = b'=';
const CLOSE: u8 = b'.';
const OPEN: u8 = b'+';

/// Tells one connection from all others. It is written in hexadecimal, so that it holds no escape.
pub type Token = [u8; 16];

/// One connection after another over a serial line, which has no ends of its own.
///
/// The host opens each with a new token, and drops all that it reads until the guest has echoed that. A
/// snapshot may cut the line at any byte, and the next mark is still read as one.
#[derive(Debug, Default)]
pub struct Line {
    /// The mark that is being read, from its escape.
    mark: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Open(Token),
    Data(Vec<u8>),
    Close,
}

impl Event {
    pub fn open(random: u64) -> Self {
        Self::Open(format!("{random:016x}").into_bytes().try_into().expect("it has 16 digits"))
    }

    pub fn encode(&self, line: &mut Vec<u8>) {
        match self {
            Self::Open(token) => line.extend([ESCAPE, OPEN].iter().chain(token)),
            Self::Close => line.extend([ESCAPE, CLOSE]),
            Self::Data(data) => {
                for run in data.split_inclusive(|&byte| byte == ESCAPE) {
                    line.extend_from_slice(run);
                    line.extend(run.ends_with(&[ESCAPE]).then_some(LITERAL));
                }
            }
        }
    }
}

impl Line {
    pub fn decode(&mut self, mut bytes: &[u8]) -> Vec<Event> {
        let mut events = Vec::new();
        let add_data = |events: &mut Vec<_>, more: &[u8]| match events.last_mut() {
            Some(Event::Data(data)) => data.extend_from_slice(more),
            _ => events.push(Event::Data(more.into())),
        };
        while let Some((&byte, rest)) = bytes.split_first() {
            if byte == ESCAPE {
                self.mark.clear();
            } else if self.mark.is_empty() {
                let length = bytes.iter().position(|&byte| byte == ESCAPE).unwrap_or(bytes.len());
                add_data(&mut events, &bytes[..length]);
                bytes = &bytes[length..];
                continue;
            }
            self.mark.push(byte);
            bytes = rest;
            match &self.mark[1..] {
                [] => continue,
                [OPEN, token @ ..] => match token.try_into() {
                    Ok(token) => events.push(Event::Open(token)),
                    Err(_) => continue,
                },
                [LITERAL] => add_data(&mut events, &[ESCAPE]),
                _ => events.push(Event::Close),
            }
            self.mark.clear();
        }
        events
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_is_read_whole_wherever_the_last_was_cut() {
        let events = [Event::open(7), Event::Data(vec![1, ESCAPE, ESCAPE, OPEN, ESCAPE]), Event::Close];
        let mut bytes = Vec::new();
        events.iter().for_each(|event| event.encode(&mut bytes));
        for cut in 0..bytes.len() {
            let mut line = Line::default();
            line.decode(&bytes[..cut]);
            assert_eq!(line.decode(&bytes), events, "cut at {cut}");
        }
    }
}
