//! TLS over any [`Socket`].

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection};

use crate::limits::CHUNK_BYTES;
use crate::socket::Socket;
use crate::{Code, Fault, Result};

/// Names a PEM file of the authorities to trust, in place of the system's.
pub const AUTHORITIES_VARIABLE: &str = "DSEC_TLS_CA";

/// A server's certificate and key.
#[derive(Clone, Debug)]
pub struct Identity(Arc<ServerConfig>);

impl Identity {
    pub fn read(certificate: &Path, key: &Path) -> Result<Self> {
        let chain = certificates(certificate)?;
        let secret = PrivateKeyDer::from_pem_file(key)
            .map_err(|error| Fault::invalid(format!("cannot read a private key from {key:?}: {error}")))?;
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret))
            .map_err(|error| Fault::invalid(format!("cannot use {certificate:?} with {key:?}: {error}")))?;
        Ok(Self(config.into()))
    }
}

/// The authorities that a client trusts.
#[derive(Clone, Debug)]
pub struct Trust(Arc<ClientConfig>);

impl Trust {
    pub fn from_env() -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            match std::env::var_os(AUTHORITIES_VARIABLE).filter(|path| !path.is_empty()) {
                Some(path) => certificates(path.as_ref())?,
                None => rustls_native_certs::load_native_certs().certs,
            },
        );
        let builder = ClientConfig::builder_with_provider(provider());
        let builder = builder.with_safe_default_protocol_versions().map_err(Fault::internal)?;
        Ok(Self(builder.with_root_certificates(roots).with_no_client_auth().into()))
    }
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds far faster than aws-lc")]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let refusal = |why: String| Fault::invalid(format!("cannot read certificates from {path:?}: {why}"));
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(refusal("it has none in PEM form".into())),
        found => found.map_err(|error| refusal(error.to_string())),
    }
}

/// A socket that may be encrypted.
#[derive(Debug)]
pub struct Stream<S> {
    socket: S,
    /// The mutex lets a client's task move between threads.
    session: Option<Box<Mutex<Session>>>,
}

#[derive(Debug)]
struct Session {
    connection: Connection,
    unread: VecDeque<u8>,
    /// Bytes that are encrypted, and count as written once the socket has taken them.
    accepted: usize,
}

impl<S: Socket> Stream<S> {
    pub fn plain(socket: S) -> Self {
        Self { socket, session: None }
    }

    pub async fn accept(socket: S, identity: &Identity) -> Result<Self> {
        let connection = ServerConnection::new(identity.0.clone()).map_err(Fault::internal)?;
        Self::shake_hands(socket, connection.into()).await.map_err(|error| handshake_failure(&error))
    }

    /// `address` is `HOST:PORT`, and the certificate must be for that host.
    pub async fn connect(socket: S, trust: &Trust, address: &str) -> Result<Self> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned())
            .map_err(|error| Fault::invalid(format!("{host}: {error}")))?;
        let connection = ClientConnection::new(trust.0.clone(), name).map_err(Fault::internal)?;
        Self::shake_hands(socket, connection.into()).await.map_err(|error| handshake_failure(&error))
    }

    fn session(&self) -> Option<MutexGuard<'_, Session>> {
        self.session.as_ref().map(|session| session.lock().unwrap_or_else(PoisonError::into_inner))
    }

    async fn shake_hands(socket: S, connection: Connection) -> io::Result<Self> {
        let mut session = Session { connection, unread: VecDeque::new(), accepted: 0 };
        while session.connection.is_handshaking() || session.connection.wants_write() {
            let step = if session.connection.wants_write() {
                socket.writable().await.and_then(|()| session.flush(&socket))
            } else {
                socket.readable().await.and_then(|()| session.fill(&socket))
            };
            step.or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(()) } else { Err(error) })?;
        }
        Ok(Self { socket, session: Some(Box::new(session.into())) })
    }
}

fn handshake_failure(error: &io::Error) -> Fault {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(why)) => Fault::new(
            Code::Unauthenticated,
            format!(
                "its certificate is not trusted: {why}; {AUTHORITIES_VARIABLE} names the authorities to trust"
            ),
        ),
        _ => Fault::new(Code::Unavailable, format!("the TLS handshake failed: {error}")),
    }
}

impl Session {
    fn fill(&mut self, socket: &impl Socket) -> io::Result<()> {
        let mut received = Vec::with_capacity(CHUNK_BYTES);
        if socket.try_read(&mut received)? == 0 {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the peer closed the connection"));
        }
        let mut rest = &received[..];
        while self.connection.read_tls(&mut rest)? > 0 {
            if let Err(error) = self.connection.process_new_packets() {
                // The alert tells the peer why.
                let _ = self.flush(socket);
                return Err(io::Error::other(error));
            }
            // It ends in `WouldBlock`, once all has been taken.
            let _ = io::copy(&mut self.connection.reader(), &mut self.unread);
            if rest.is_empty() {
                break;
            }
        }
        Ok(())
    }

    fn flush(&mut self, socket: &impl Socket) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(&mut Writer(socket))?;
        }
        Ok(())
    }
}

struct Writer<'a, S>(&'a S);

impl<S: Socket> Write for Writer<'_, S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.try_write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<S: Socket> Socket for Stream<S> {
    async fn readable(&self) -> io::Result<()> {
        if self.session().is_some_and(|session| !session.unread.is_empty()) {
            return Ok(());
        }
        self.socket.readable().await
    }

    async fn writable(&self) -> io::Result<()> {
        self.socket.writable().await
    }

    fn try_read(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        let Some(mut session) = self.session() else { return self.socket.try_read(buffer) };
        if session.unread.is_empty() {
            session.fill(&self.socket)?;
        }
        let length = session.unread.len().min(buffer.capacity() - buffer.len());
        buffer.extend_from_slice(&session.unread.make_contiguous()[..length]);
        session.unread.drain(..length);
        if session.unread.is_empty() {
            session.unread = VecDeque::new();
        }
        if length == 0 { Err(ErrorKind::WouldBlock.into()) } else { Ok(length) }
    }

    /// After `WouldBlock`, it must be given the same bytes again.
    fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        let Some(mut session) = self.session() else { return self.socket.try_write(bytes) };
        if session.accepted == 0 {
            session.accepted = session.connection.writer().write(bytes)?;
        }
        session.flush(&self.socket).map(|()| std::mem::take(&mut session.accepted))
    }
}
