//! `multipart/form-data`, taken apart as it comes.

use memchr::memmem;

/// RFC 2046's.
const MAX_BOUNDARY_BYTES: usize = 70;

/// Of one part. They hold its path.
const MAX_HEAD_BYTES: usize = 16 * 1024;
const MAX_HEADERS: usize = 16;

#[derive(Debug, PartialEq, Eq)]
pub enum Piece {
    /// A part begins.
    Part {
        name: Option<String>,
        file_name: Option<String>,
    },
    Data(Vec<u8>),
    EndOfPart,
    /// No part follows.
    End,
}

/// It holds no more than the last bytes that it was fed, and one part's headers.
#[derive(Debug)]
pub struct Multipart {
    delimiter: Vec<u8>,
    buffer: Vec<u8>,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Preamble,
    AfterDelimiter,
    InPart,
}

impl Multipart {
    pub fn new(content_type: &str) -> Result<Self, String> {
        let boundary =
            parameter(content_type, "boundary").filter(|it| (1..=MAX_BOUNDARY_BYTES).contains(&it.len()));
        let delimiter = format!("\r\n--{}", boundary.ok_or("the Content-Type has no valid boundary")?).into();
        // So that the first delimiter is like all others.
        Ok(Self { delimiter, buffer: b"\r\n".into(), state: State::Preamble })
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.extend(bytes);
    }

    /// `None` asks for more bytes.
    pub fn next_piece(&mut self) -> Result<Option<Piece>, String> {
        if self.state == State::AfterDelimiter {
            return self.head();
        }
        let found = memmem::find(&self.buffer, &self.delimiter);
        // Without one, the last bytes may be its start.
        let length = found.unwrap_or(self.buffer.len().saturating_sub(self.delimiter.len() - 1));
        let data: Vec<_> = self.buffer.drain(..length).collect();
        if self.state == State::InPart && !data.is_empty() {
            return Ok(Some(Piece::Data(data)));
        }
        if found.is_none() {
            return Ok(None);
        }
        self.buffer.drain(..self.delimiter.len());
        match std::mem::replace(&mut self.state, State::AfterDelimiter) {
            State::InPart => Ok(Some(Piece::EndOfPart)),
            _ => self.head(),
        }
    }

    fn head(&mut self) -> Result<Option<Piece>, String> {
        let lines = match &self.buffer[..] {
            [b'-', b'-', ..] => return Ok(Some(Piece::End)),
            [b'\r', b'\n', lines @ ..] => &lines[..lines.len().min(MAX_HEAD_BYTES)],
            [] | [_] => return Ok(None),
            _ => return Err("a boundary does not end its line".into()),
        };
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let parsed =
            httparse::parse_headers(lines, &mut headers).map_err(|error| format!("a part has {error}"))?;
        let httparse::Status::Complete((length, headers)) = parsed else {
            let is_full = lines.len() == MAX_HEAD_BYTES;
            return if is_full {
                Err(format!("a part's headers are over {MAX_HEAD_BYTES} bytes"))
            } else {
                Ok(None)
            };
        };
        let find = |name: &str| headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
        if find("content-transfer-encoding")
            .is_some_and(|header| !header.value.eq_ignore_ascii_case(b"binary"))
        {
            return Err("a part's Content-Transfer-Encoding is not supported".into());
        }
        let disposition = find("content-disposition").map_or(Ok(""), |header| str::from_utf8(header.value));
        let disposition = disposition.map_err(|_| "a part's name is not UTF-8")?;
        let part = Piece::Part {
            name: parameter(disposition, "name"),
            file_name: parameter(disposition, "filename"),
        };
        self.buffer.drain(..2 + length);
        self.state = State::InPart;
        Ok(Some(part))
    }
}

/// Of a header such as `form-data; name="file"`.
fn parameter(header: &str, name: &str) -> Option<String> {
    let (mut fields, mut rest, mut is_quoted) = (vec![String::new()], header.chars().peekable(), false);
    while let Some(character) = rest.next() {
        match character {
            '"' => is_quoted = !is_quoted,
            ';' if !is_quoted => fields.push(String::new()),
            ' ' | '\t' if !is_quoted => {}
            // Some clients escape a backslash, and some do not.
            '\\' => fields.last_mut()?.push(rest.next_if(|next| matches!(next, '\\' | '"')).unwrap_or('\\')),
            other => fields.last_mut()?.push(other),
        }
    }
    let mut pairs = fields.iter().filter_map(|field| field.split_once('='));
    pairs.find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|(_, value)| value.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_makes_no_difference_where_the_body_is_cut() {
        let body =
            b"skipped\r\n--b\r\nContent-Disposition: form-data; name=file; filename=\"a; \\\\b\"\r\n\r\n\
                     x\r\n--\r\n--b\r\n\r\n\r\n--b--\r\n";
        for size in 1..=body.len() {
            let (mut parts, mut seen) =
                (Multipart::new("multipart/form-data; boundary=\"b\"").unwrap(), String::new());
            let mut chunks = body.chunks(size);
            loop {
                match parts.next_piece().unwrap() {
                    None => parts.feed(chunks.next().unwrap()),
                    Some(Piece::Part { file_name, .. }) => {
                        seen += &format!("<{}>", file_name.unwrap_or_default())
                    }
                    Some(Piece::Data(data)) => seen += str::from_utf8(&data).unwrap(),
                    Some(Piece::EndOfPart) => seen += "|",
                    Some(Piece::End) => break,
                }
            }
            assert_eq!(seen, "<a; \\b>x\r\n--|<>|");
        }
    }
}
