//! What the readers of the protocols have in common.

/// A request's head, or a ClientHello. Servers seldom take more than half of this.
pub const MAX_HELD_BYTES: usize = 64 << 10;

/// More than any valid name has.
const MAX_NAME_CHARS: usize = 255;

/// What a reader makes of the bytes at the front of a stream. An error says why no site can be told.
pub type Outcome = Result<Step, &'static str>;

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// It is done with so many bytes, which need not all have come.
    Pass(u64),
    /// It needs these again with more, and they must wait for that.
    Hold,
    /// It needs these again with more, but no server acts on them alone, so they may go.
    Peek,
    /// These bytes begin another protocol.
    Switch(Kind),
    /// Nothing more in the stream can name a site.
    Finish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Unknown,
    Http,
    Http2,
    Tls,
}

impl Step {
    pub fn pass(bytes: usize) -> Self {
        Self::Pass(bytes as u64)
    }
}

pub fn name(text: &[u8]) -> String {
    let text = text.strip_suffix(b".").unwrap_or(text);
    text.iter().take(MAX_NAME_CHARS).map(|byte| char::from(byte.to_ascii_lowercase())).collect()
}

/// `HOST[:PORT]`. Anything else is given whole as the name, which no rule then matches.
pub fn authority(text: &[u8]) -> (String, Option<u16>) {
    let split = || {
        let colon = text.iter().rposition(|&byte| byte == b':')?;
        Some((name(&text[..colon]), Some(u16::try_from(number(&text[colon + 1..])?).ok()?)))
    };
    split().unwrap_or_else(|| (name(text), None))
}

/// `parse` alone would take a sign.
pub fn number(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok().filter(|text| !text.starts_with('+'))?.parse().ok()
}
