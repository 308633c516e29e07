//! The host of each HTTP/1 request.
//!
//! Bodies are followed only to find the next request. Where servers could disagree on where one ends, a request could
//! hide in it, so that is refused.

use httparse::{EMPTY_HEADER, Request, Status};

use super::opening::Opening;
use super::step::{Kind, Outcome, Step, authority, number};
use crate::rules::Claim;

pub const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

const MAX_HEADERS: usize = 256;

/// So much of an unexpected body is looked at.
const SAMPLE_BYTES: usize = 1024;

pub const MALFORMED: &str = "malformed HTTP";
pub const NO_HOST: &str = "HTTP without a Host";
const AMBIGUOUS: &str = "an ambiguous HTTP body";

#[derive(Debug, Default)]
pub struct Http {
    next: Part,
    /// The request asked for an upgrade or a tunnel. The answer is not read, so the next bytes tell if it got one.
    may_switch: bool,
    /// The host of the last `CONNECT`.
    pub tunnel: Option<String>,
}

#[derive(Clone, Copy, Debug, Default)]
enum Part {
    #[default]
    Head,
    /// Of a method that seldom has one. A server that does not expect it reads it as the next request.
    UnexpectedBody(u64),
    ChunkSize,
    ChunkEnd,
    Trailer,
}

impl Http {
    pub fn step(&mut self, input: &[u8], claims: &mut Vec<Claim>) -> Outcome {
        match self.next {
            Part::Head if self.may_switch => Ok(Step::Switch(Kind::Unknown)),
            Part::Head if matches!(input[0], b'\r' | b'\n') => {
                Ok(Step::pass(input.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count()))
            }
            Part::Head if input.starts_with(HTTP2_PREFACE) => Ok(Step::Switch(Kind::Http2)),
            Part::Head if HTTP2_PREFACE.starts_with(input) => Ok(Step::Hold),
            Part::Head => self.head(input, claims),
            Part::UnexpectedBody(length) => self.unexpected_body(input, length),
            Part::ChunkSize | Part::ChunkEnd | Part::Trailer => self.chunked_line(input),
        }
    }

    fn head(&mut self, input: &[u8], claims: &mut Vec<Claim>) -> Outcome {
        let mut headers = [EMPTY_HEADER; MAX_HEADERS];
        let mut request = Request::new(&mut headers);
        let Status::Complete(bytes) = request.parse(input).map_err(|_| MALFORMED)? else {
            return Ok(Step::Hold);
        };
        let (method, target) = request.method.zip(request.path).ok_or(MALFORMED)?;
        let proxied = proxied(method, target)?;
        let host = only(&request, "host")?.filter(|host| !host.is_empty()).map(|host| authority(host).0);
        if host.is_none() && proxied.is_none() {
            return Err(NO_HOST);
        }
        // Some servers go by the target and some by the header, so both count.
        let host = host.filter(|host| proxied.as_ref().is_none_or(|(name, _)| name != host));
        self.tunnel = proxied.as_ref().filter(|_| method == "CONNECT").map(|(name, _)| name.clone());
        self.may_switch = self.tunnel.is_some() || values(&request, "upgrade").next().is_some();
        claims.extend(proxied.map(|(name, port)| Claim::Proxied(name, port)));
        claims.extend(host.map(Claim::Site));

        let length =
            only(&request, "content-length")?.map(|text| number(text).ok_or(AMBIGUOUS)).transpose()?;
        let is_chunked =
            |coding: &[u8]| coding.eq_ignore_ascii_case(b"chunked") && request.version == Some(1);
        let mut body = 0;
        match (length, only(&request, "transfer-encoding")?) {
            (None | Some(0), None) => {}
            _ if !input[..bytes].split_inclusive(|&byte| byte == b'\n').all(is_strict_line) => {
                return Err(AMBIGUOUS);
            }
            (Some(length), None) if matches!(method, "POST" | "PUT" | "PATCH") => body = length,
            (Some(length), None) => self.next = Part::UnexpectedBody(length),
            (None, Some(coding)) if is_chunked(coding) => self.next = Part::ChunkSize,
            _ => return Err(AMBIGUOUS),
        }
        Ok(Step::Pass(body.saturating_add(bytes as u64)))
    }

    fn unexpected_body(&mut self, input: &[u8], length: u64) -> Outcome {
        let sampled = usize::try_from(length).map_or(SAMPLE_BYTES, |length| length.min(SAMPLE_BYTES));
        match Opening::default().step(&input[..sampled.min(input.len())])? {
            Step::Peek if input.len() < sampled => return Ok(Step::Hold),
            Step::Peek if length == sampled as u64 => {}
            Step::Finish => {}
            _ => return Err(AMBIGUOUS),
        }
        self.next = Part::Head;
        Ok(Step::Pass(length))
    }

    fn chunked_line(&mut self, input: &[u8]) -> Outcome {
        let Some(end) = input.iter().position(|&byte| byte == b'\n') else { return Ok(Step::Hold) };
        let (line, mut data) = (&input[..=end], 0);
        self.next = match self.next {
            _ if !is_strict_line(line) => return Err(AMBIGUOUS),
            Part::ChunkSize if line[0].is_ascii_hexdigit() => {
                let Ok(Status::Complete((_, size))) = httparse::parse_chunk_size(line) else {
                    return Err(AMBIGUOUS);
                };
                data = size;
                if size == 0 { Part::Trailer } else { Part::ChunkEnd }
            }
            Part::ChunkEnd if line == b"\r\n" => Part::ChunkSize,
            Part::Trailer if line == b"\r\n" => Part::Head,
            Part::Trailer if is_field(line) => Part::Trailer,
            _ => return Err(AMBIGUOUS),
        };
        Ok(Step::Pass(data.saturating_add(line.len() as u64)))
    }
}

/// The host and port in a request's target, if it has them.
fn proxied(method: &str, target: &str) -> Result<Option<(String, u16)>, &'static str> {
    let (host, usual_port) = match target.split_once("://") {
        _ if method == "CONNECT" && !target.starts_with('/') => (target, 443),
        _ if target.starts_with('/') || target == "*" => return Ok(None),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (rest, 80),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (rest, 443),
        _ => return Err(MALFORMED),
    };
    let host = if method == "CONNECT" { host } else { host.split(['/', '?']).next().unwrap_or_default() };
    let (name, port) = authority(host.as_bytes());
    Ok(Some((name, port.unwrap_or(usual_port))))
}

fn values<'a>(request: &Request<'_, 'a>, name: &str) -> impl Iterator<Item = &'a [u8]> {
    request.headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name)).map(|it| it.value)
}

/// Of two, some servers take the first and some the last.
fn only<'a>(request: &Request<'_, 'a>, name: &str) -> Result<Option<&'a [u8]>, &'static str> {
    let mut values = values(request, name);
    let first = values.next();
    if values.next().is_some() { Err("a repeated HTTP header") } else { Ok(first) }
}

fn is_strict_line(line: &[u8]) -> bool {
    line.strip_suffix(b"\r\n").is_some_and(|text| !text.contains(&b'\r'))
}

fn is_field(line: &[u8]) -> bool {
    let (block, mut field) = ([line, b"\r\n"].concat(), [EMPTY_HEADER]);
    matches!(
        httparse::parse_headers(&block, &mut field),
        Ok(Status::Complete((_, [field]))) if !field.name.eq_ignore_ascii_case("host")
    )
}
