//! The grammar of a rule's key: `HOST[:PORTS][/tcp|/udp]`.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::addresses::is_single;

const MAX_KEY_BYTES: usize = 320;
const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl fmt::Display for Protocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Tcp { "tcp" } else { "udp" })
    }
}

/// Names are in lower case, with no dot at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Host {
    /// `*`: every name and every address.
    Any,
    Name(String),
    /// `*.example.com`: the names beneath it at any depth, but not itself.
    Beneath(String),
    Range(IpNet),
}

impl Host {
    pub fn has_name(&self, name: &str) -> bool {
        match self {
            Self::Any => true,
            Self::Name(own) => own == name,
            Self::Beneath(parent) => name.strip_suffix(parent).is_some_and(|rest| rest.ends_with('.')),
            Self::Range(_) => false,
        }
    }

    pub fn has_range(&self, range: IpNet) -> bool {
        *self == Self::Any || matches!(self, Self::Range(own) if own.contains(&range))
    }

    /// Only itself covers a single address, since naming one opens it even if it is guarded.
    pub fn covers(&self, other: &Self) -> bool {
        self == other
            || match other {
                Self::Any => false,
                Self::Name(name) => self.has_name(name),
                Self::Beneath(parent) => !matches!(self, Self::Name(_)) && self.has_name(parent),
                Self::Range(range) => !is_single(*range) && self.has_range(*range),
            }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ports {
    pub first: u16,
    pub last: u16,
    /// Both, if absent.
    pub protocol: Option<Protocol>,
}

impl Ports {
    pub const ALL: Self = Self { first: 1, last: u16::MAX, protocol: None };

    pub fn contains(self, protocol: Protocol, port: u16) -> bool {
        self.protocol.is_none_or(|only| only == protocol) && (self.first..=self.last).contains(&port)
    }

    pub fn covers(self, other: Self) -> bool {
        (self.protocol.is_none() || self.protocol == other.protocol)
            && self.first <= other.first
            && other.last <= self.last
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Target {
    pub host: Host,
    pub ports: Vec<Ports>,
}

/// An error says what is wrong in words that follow the key.
type Parsed<T> = Result<T, String>;

impl Target {
    pub fn parse(key: &str) -> Parsed<Self> {
        let key = key.trim().to_ascii_lowercase();
        check_characters(&key)?;
        let (rest, protocol) = match key.rsplit_once('/') {
            Some((rest, "tcp")) => (rest, Some(Protocol::Tcp)),
            Some((rest, "udp")) => (rest, Some(Protocol::Udp)),
            _ => (key.as_str(), None),
        };
        let (host, ports) = split_ports(rest)?;
        let host = parse_host(host)?;
        let ports = match ports {
            Some(ports) => ports.split(',').map(|span| parse_span(span, protocol)).collect::<Parsed<_>>()?,
            None => vec![Ports { protocol, ..Ports::ALL }],
        };
        Ok(Self { host, ports })
    }
}

fn check_characters(key: &str) -> Parsed<()> {
    Err(if key.is_empty() {
        "is empty".into()
    } else if key.len() > MAX_KEY_BYTES {
        format!("is longer than {MAX_KEY_BYTES} bytes")
    } else if let Some((_, rest)) = key.split_once("://") {
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        let host = authority.rsplit('@').next().unwrap_or_default();
        format!("is a URL, and a rule cannot tell paths apart; write {host:?}")
    } else if !key.is_ascii() {
        "is not ASCII; write an international name in its xn-- form".into()
    } else if key.contains(char::is_whitespace) {
        "has a space in it; give each target a key of its own, such as \"example.com:80,443/tcp\"".into()
    } else {
        return Ok(());
    })
}

fn split_ports(text: &str) -> Parsed<(&str, Option<&str>)> {
    if let Some(rest) = text.strip_prefix('[') {
        return match rest.split_once(']') {
            Some((host, "")) if host.contains(':') => Ok((host, None)),
            Some((host, ports)) if host.contains(':') && ports.starts_with(':') => {
                Ok((host, Some(&ports[1..])))
            }
            _ => {
                Err("must have its IPv6 address or range in the brackets, as \"[2001:db8::/32]:443\" has"
                    .into())
            }
        };
    }
    Ok(match text.split_once(':') {
        Some((host, ports)) if !ports.contains(':') => (host, Some(ports)),
        _ => (text, None),
    })
}

fn parse_host(text: &str) -> Parsed<Host> {
    if text == "*" {
        return Ok(Host::Any);
    }
    if let Ok(address) = text.parse::<IpAddr>() {
        return Ok(Host::Range(address.into()));
    }
    if let Some((address, length)) = text.split_once('/') {
        return match address.parse() {
            Ok(address) => parse_range(address, length).map(Host::Range),
            Err(_) => parse_host(address).and_then(|_| {
                Err(format!(
                    "has \"/{length}\" after a name, where only /tcp or /udp can be; write {address:?}"
                ))
            }),
        };
    }
    if text.contains(':') {
        return Err("is not an IPv6 address; with a port, one is written \"[2001:db8::1]:443\"".into());
    }
    let name = text.strip_suffix('.').unwrap_or(text);
    match name.strip_prefix("*.") {
        Some(parent) => check_name(parent).map(|()| Host::Beneath(parent.into())),
        None => check_name(name).map(|()| Host::Name(name.into())),
    }
}

fn parse_range(address: IpAddr, length: &str) -> Parsed<IpNet> {
    let range = number(length).and_then(|length| IpNet::new(address, length).ok());
    match range {
        None => Err(format!("has \"/{length}\", which is not a prefix length of its address, /tcp or /udp")),
        Some(range) if range != range.trunc() => Err(format!(
            "has bits set beyond its prefix; write \"{}\" for the range, or \"{address}\" for one host",
            range.trunc()
        )),
        Some(range) => Ok(range),
    }
}

fn check_name(name: &str) -> Parsed<()> {
    // A resolver reads a name such as 0x7f.1 as an address.
    let is_numeric = |label: &str| label.starts_with("0x") || label.bytes().all(|byte| byte.is_ascii_digit());
    Err(if name.is_empty() {
        "has no host; \"*\" stands for any".into()
    } else if name.contains('*') {
        "can have * only as its whole first label, as \"*.example.com\" has; a range is written \"10.0.0.0/8\"".into()
    } else if name.starts_with('.') {
        format!("begins with a dot; write \"*{name}\" for the names beneath it")
    } else if let Some(odd) = name.chars().find(|&letter| letter != '.' && !is_name_letter(letter)) {
        format!("has {odd:?}, which no host name can have")
    } else if name.len() > MAX_NAME_BYTES {
        format!("has a name of more than {MAX_NAME_BYTES} bytes")
    } else if name.split('.').any(|label| !(1..=MAX_LABEL_BYTES).contains(&label.len())) {
        format!("must have from 1 to {MAX_LABEL_BYTES} bytes between its dots")
    } else if name.rsplit('.').next().is_some_and(is_numeric) {
        "is neither a host name nor an IP address".into()
    } else {
        return Ok(());
    })
}

/// Whether a rule could name it.
pub(crate) fn is_name(name: &str) -> bool {
    check_name(name).is_ok()
}

fn is_name_letter(letter: char) -> bool {
    matches!(letter, 'a'..='z' | '0'..='9' | '-' | '_')
}

fn parse_span(text: &str, protocol: Option<Protocol>) -> Parsed<Ports> {
    let (first, last) =
        if text == "*" { ("1", "65535") } else { text.split_once('-').unwrap_or((text, text)) };
    match (number(first), number(last)) {
        (Some(first @ 1..), Some(last)) if first <= last => Ok(Ports { first, last, protocol }),
        _ => Err(format!("has {text:?} where a port from 1 to 65535, or a range such as 8000-8100, must be")),
    }
}

/// `parse` alone would take a sign.
fn number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}
