//! What a flow says of the site that it wants. Many sites may share an address, so the address does not tell.

use std::net::SocketAddr;

use super::Protocol;

/// On these, a shared address serves whichever site is asked for, so what cannot be read does not pass.
pub const WEB_PORTS: [u16; 2] = [80, 443];

/// A name is the sandbox's own text, in lower case and with no dot at the end. It need not be a valid one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Claim {
    /// TLS's server name, or HTTP's `Host`.
    Site(String),
    /// The target of `CONNECT`, or a whole URL, as a proxy is asked for.
    Proxied(String, u16),
    /// The protocol chooses a site, and which one cannot be told. The text says why.
    Unreadable(&'static str),
    /// The protocol is not known to choose a site.
    OtherProtocol,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict<'a> {
    Allow,
    Deny,
    /// It is allowed if this name has the flow's address. Asked for a name that is not theirs, most servers answer
    /// with their default site.
    AllowIfAddressOf(&'a str),
}

impl Claim {
    /// How it is shown among refusals.
    pub fn attempt(&self, protocol: Protocol, to: SocketAddr) -> String {
        match self {
            Self::Site(name) => format!("{protocol} {name}:{}", to.port()),
            Self::Proxied(name, port) => format!("{protocol} {name}:{port}"),
            Self::Unreadable(why) => format!("{protocol} {to} ({why})"),
            Self::OtherProtocol => format!("{protocol} {to} (not HTTP, TLS or SSH)"),
        }
    }
}
