//! Finds the sites that a TCP stream asks for, in what the sandbox sends. The answers are never read.
//!
//! ```text
//!    ┌──── after an upgrade or CONNECT ────┐
//!    ▼                                     │
//! opening ─┬─▶ HTTP/1 ─────────────────────┴─▶ HTTP/2
//!          ├─▶ TLS ──▶ finished
//!          └─▶ finished: another protocol
//! ```

mod hpack;
mod http;
mod http2;
mod opening;
mod step;
#[cfg(test)]
mod tests;
mod tls;

use std::net::IpAddr;

use crate::rules::Claim;
use http::Http;
use http2::Http2;
use opening::{Opening, is_ssl2_hello};
pub use step::MAX_HELD_BYTES;
use step::{Kind, Outcome, Step};
use tls::Tls;

#[derive(Debug, Default)]
pub struct Inspector {
    protocols: Protocols,
    /// From the first byte that the reader still needs.
    buffer: Vec<u8>,
    /// How much of the buffer has been given out.
    released: usize,
    /// Bytes yet to come that the reader does not need, such as a body's.
    unread: u64,
}

#[derive(Debug, Default)]
pub struct Inspected {
    pub claims: Vec<Claim>,
    /// The stream's next bytes. They may go on if all the claims are allowed.
    pub bytes: Vec<u8>,
}

#[derive(Debug, Default)]
struct Protocols {
    reader: Reader,
    /// The stream began as HTTP, and asked to go on as something else.
    has_switched: bool,
    tunnel: Option<String>,
}

#[derive(Debug)]
enum Reader {
    Opening(Opening),
    Http(Http),
    Http2(Http2),
    Tls(Tls),
    Finished,
}

impl Default for Reader {
    fn default() -> Self {
        Self::Opening(Opening::default())
    }
}

impl Inspector {
    pub fn feed(&mut self, bytes: &[u8]) -> Inspected {
        self.buffer.extend_from_slice(bytes);
        let (mut claims, mut done, mut holds) = (Vec::new(), 0, false);
        loop {
            let left = self.buffer.len() - done;
            let skipped = usize::try_from(self.unread).map_or(left, |unread| unread.min(left));
            (done, self.unread) = (done + skipped, self.unread - skipped as u64);
            if done == self.buffer.len() {
                break;
            }
            match self.protocols.step(&self.buffer[done..], &mut claims) {
                Step::Pass(count) => self.unread = count,
                Step::Switch(_) | Step::Finish => {}
                step @ (Step::Hold | Step::Peek) => {
                    holds = step == Step::Hold;
                    break;
                }
            }
        }
        claims.dedup();
        let (start, end) = (self.released, if holds { done.max(self.released) } else { self.buffer.len() });
        let bytes = self.buffer[start..end].to_vec();
        // An idle connection keeps no memory.
        if done > 0 {
            self.buffer = self.buffer.split_off(done);
        }
        self.released = end - done;
        Inspected { claims, bytes }
    }

    /// Whether bytes are waiting for the rest of a request's head or a ClientHello.
    pub fn is_holding(&self) -> bool {
        self.released < self.buffer.len()
    }

    /// Gives those bytes out after all. They are still read.
    pub fn release(&mut self) -> &[u8] {
        &self.buffer[std::mem::replace(&mut self.released, self.buffer.len())..]
    }

    /// If so, the rest of the stream need not be fed.
    pub fn is_finished(&self) -> bool {
        matches!(self.protocols.reader, Reader::Finished)
    }
}

impl Protocols {
    /// `input` is not empty.
    fn step(&mut self, input: &[u8], claims: &mut Vec<Claim>) -> Step {
        let known = claims.len();
        let step = self.read(input, claims).unwrap_or_else(|why| {
            // A tunnel to an address needs a rule for that, which opens every site there.
            let is_address = |host: &String| host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
            let is_open =
                matches!(self.reader, Reader::Tls(_)) && self.tunnel.as_ref().is_some_and(is_address);
            claims.extend((!is_open).then_some(Claim::Unreadable(why)));
            Step::Finish
        });
        // In a tunnel, the client names again the site that its `CONNECT` did.
        let is_tunnels =
            |claim: &mut Claim| matches!(claim, Claim::Site(name) if self.tunnel.as_ref() == Some(name));
        claims.extract_if(known.., is_tunnels).for_each(drop);

        match step {
            Step::Switch(Kind::Unknown) => {
                if let Reader::Http(http) = std::mem::take(&mut self.reader) {
                    self.tunnel = http.tunnel.or(self.tunnel.take());
                }
                self.has_switched = true;
            }
            Step::Switch(Kind::Http) => self.reader = Reader::Http(Http::default()),
            Step::Switch(Kind::Http2) => self.reader = Reader::Http2(Http2::default()),
            Step::Switch(Kind::Tls) => self.reader = Reader::Tls(Tls::default()),
            Step::Finish => self.reader = Reader::Finished,
            Step::Pass(_) | Step::Hold | Step::Peek => {}
        }
        step
    }

    fn read(&mut self, input: &[u8], claims: &mut Vec<Claim>) -> Outcome {
        let step = match &mut self.reader {
            Reader::Opening(opening) => match opening.step(input)? {
                // After an upgrade, a WebSocket's frame can look like such a hello.
                Step::Finish if is_ssl2_hello(input) && (self.tunnel.is_some() || !self.has_switched) => {
                    return Err("TLS without a server name");
                }
                Step::Finish if self.has_switched || input.starts_with(b"SSH-") => Step::Finish,
                Step::Finish => {
                    claims.push(Claim::OtherProtocol);
                    Step::Finish
                }
                step => step,
            },
            Reader::Http(http) => http.step(input, claims)?,
            Reader::Http2(http2) => http2.step(input, claims)?,
            Reader::Tls(tls) => tls.step(input, claims)?,
            Reader::Finished => Step::pass(input.len()),
        };
        if step == Step::Hold && input.len() > MAX_HELD_BYTES {
            Err("no name within 64 KiB")
        } else {
            Ok(step)
        }
    }
}
