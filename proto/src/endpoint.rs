//! Where a node or a gateway listens.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::Fault;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    /// `unix://PATH`
    Unix(PathBuf),
    /// `tcp://HOST:PORT`
    Tcp(String),
    /// `tls://HOST:PORT`
    Tls(String),
}

impl Endpoint {
    /// One or more, with commas between them. A path may hold commas too, so each later one needs its `://`.
    pub fn parse_all(text: &str) -> Result<Vec<Self>, Fault> {
        let mut parts: Vec<String> = Vec::new();
        for piece in text.split(',') {
            match parts.last_mut() {
                Some(path) if path.trim_start().starts_with("unix://") && !piece.contains("://") => {
                    path.extend([",", piece]);
                }
                Some(_) if piece.trim().is_empty() => {}
                _ => parts.push(piece.into()),
            }
        }
        parts.iter().map(|part| part.parse()).collect()
    }
}

/// The local socket.
impl Default for Endpoint {
    fn default() -> Self {
        Self::Unix("/run/dsec/dsec.sock".into())
    }
}

impl FromStr for Endpoint {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let has_port =
            |address: &str| address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        match text.trim().split_once("://") {
            Some(("unix", path)) if !path.is_empty() => Ok(Self::Unix(path.into())),
            Some(("tcp", address)) if has_port(address) => Ok(Self::Tcp(address.into())),
            Some(("tls", address)) if has_port(address) => Ok(Self::Tls(address.into())),
            _ => Err(Fault::invalid(format!(
                "the endpoint '{text}' is neither unix://PATH nor tcp://HOST:PORT nor tls://HOST:PORT"
            ))),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(formatter, "unix://{}", path.display()),
            Self::Tcp(address) => write!(formatter, "tcp://{address}"),
            Self::Tls(address) => write!(formatter, "tls://{address}"),
        }
    }
}
