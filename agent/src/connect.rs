//! A `Connect` call: a TCP connection to a service on the sandbox's loopback.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr};

use dsec_proto::message::{Chunk, Connected, EndOfInput, Stream};
use dsec_proto::{Call, Code, Fault, Result};
use futures_lite::future;
use tokio::net::TcpStream;

use crate::pipe::Pipe;

pub async fn relay(call: &Call, port: u16) -> Result<()> {
    if port == 0 {
        return Err(Fault::invalid("a port must be from 1 to 65535, not 0"));
    }
    let broken = |error: io::Error| Fault {
        errno: error.raw_os_error().unwrap_or(libc::EPIPE),
        ..Fault::new(Code::Service, format!("port {port} of the sandbox: {error}"))
    };
    let service = connect(port).await.map_err(broken)?;
    call.send(Connected {}).await?;

    // A service may answer and hang up with input unread, and its answer must still arrive. So a failed
    // write only ends the writing, and is reported once all has been read.
    let (read_all, write_failed) = (tokio::sync::SetOnce::new(), tokio::sync::SetOnce::new());
    let inward = async {
        while let Some(Chunk { data, .. }) = call.next_item().await? {
            if let Err(error) = service.write_all(&data).await {
                let _ = write_failed.set(());
                read_all.wait().await;
                return Err(broken(error));
            }
        }
        // This fails only after a reset, which the reading reports.
        let _ = rustix::net::shutdown(&service, rustix::net::Shutdown::Write);
        Ok(())
    };
    let outward = async {
        loop {
            match service.read().await.map_err(broken)? {
                bytes if bytes.is_empty() => break,
                data => call.send(Chunk { stream: Stream::Data, data }).await?,
            }
        }
        // The write has taken the error of a reset, and this end must not pass for a clean one.
        if !write_failed.initialized() {
            call.send(EndOfInput {}).await?;
        }
        let _ = read_all.set(());
        Ok(())
    };
    future::try_zip(inward, outward).await.map(drop)
}

async fn connect(port: u16) -> io::Result<Pipe> {
    let stream = match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        // The first error stands, as a host may have no IPv6 at all.
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await.map_err(|_| error)?
        }
        outcome => outcome?,
    };
    stream.set_nodelay(true)?;
    Pipe::new(stream.into_std()?.into())
}
