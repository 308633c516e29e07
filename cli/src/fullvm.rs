//! `dsec console`, `dsec screenshot`, `dsec forward`, and the agent's files for a disk.

use std::io::{self, IsTerminal, Write};
use std::net::Ipv4Addr;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dsec_sdk::{Client, Sandbox};
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;

use crate::shell::RawMode;
use crate::{output, sandboxes};

const PROGRAM: &str = "usr/local/sbin/dsec-agent";
const UNIT: &str = "etc/systemd/system/dsec-agent.service";
const WANTED: &str = "etc/systemd/system/multi-user.target.wants/dsec-agent.service";

/// Ctrl-], as in telnet.
const LEAVE: u8 = 0x1d;
const POLL_PERIOD: Duration = Duration::from_millis(30);

#[derive(Debug, clap::Args)]
pub struct ConsoleArgs {
    /// Stay on it, and pass on what is typed, until Ctrl-]
    #[arg(short, long)]
    interactive: bool,
    /// A full VM's id, or the start of it
    id: String,
}

#[derive(Debug, clap::Args)]
pub struct ScreenshotArgs {
    /// A full VM's id, or the start of it
    id: String,
    /// Where the PNG goes
    file: PathBuf,
}

#[derive(Debug, clap::Args)]
pub struct ForwardArgs {
    /// A sandbox's id, or the start of it
    id: String,
    /// The sandbox's port
    port: NonZeroU16,
    /// The port of 127.0.0.1 to listen on [default: any that is free]
    local_port: Option<u16>,
}

async fn find(id: &str) -> Result<Sandbox> {
    sandboxes::find(&Client::from_env().await?, id).await
}

pub async fn console(ConsoleArgs { interactive, id }: ConsoleArgs) -> Result<()> {
    let vm = find(&id).await?;
    if !interactive {
        let shown = vm.read_console(0, None).await?.data;
        // What a boot prints would clear the user's screen.
        let plain = anstream::adapter::strip_bytes(&shown).into_vec();
        return output::lines(
            plain.split(|byte| *byte == b'\n').map(|line| output::escaped(line.trim_ascii_end())),
        );
    }
    let _raw = io::stdin().is_terminal().then(RawMode::enter).transpose()?;
    let show = async {
        let mut offset = 0;
        loop {
            let shown = vm.read_console(offset, None).await?;
            io::stdout().write_all(&shown.data).and_then(|()| io::stdout().flush())?;
            offset = shown.end;
            tokio::time::sleep(POLL_PERIOD).await;
        }
    };
    let pass_on = async {
        let (mut stdin, mut buffer) = (tokio::io::stdin(), [0; 4096]);
        loop {
            let length = stdin.read(&mut buffer).await?;
            let end = buffer[..length].iter().position(|byte| *byte == LEAVE);
            vm.write_console(&buffer[..end.unwrap_or(length)]).await?;
            if length == 0 || end.is_some() {
                return Ok(());
            }
        }
    };
    futures_lite::future::or(show, pass_on).await
}

pub async fn screenshot(ScreenshotArgs { id, file }: ScreenshotArgs) -> Result<()> {
    let png = find(&id).await?.screenshot().await?;
    std::fs::write(&file, png).with_context(|| format!("cannot write {file:?}"))
}

pub async fn forward(ForwardArgs { id, port, local_port }: ForwardArgs) -> Result<()> {
    let (sandbox, local_port) = (find(&id).await?, local_port.unwrap_or(0));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local_port)).await;
    let listener = listener.with_context(|| format!("cannot listen on port {local_port}"))?;
    output::lines([listener.local_addr()?.to_string()])?;
    match sandbox.forward(listener, port.get()).await {}
}

/// It has no folders, so that it changes none of those that the disk has.
pub fn write_agent_tar() -> Result<()> {
    ensure!(!io::stdout().is_terminal(), "this writes a tar: send it to a file, or to `tar -x -C ROOT`");
    let mut tar = tar::Builder::new(io::stdout().lock());
    let header = |kind, mode, bytes: usize| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(bytes as u64);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(1);
        header
    };
    for (path, mode, content) in
        [(PROGRAM, 0o755, crate::AGENT), (UNIT, 0o644, include_bytes!("dsec-agent.service"))]
    {
        tar.append_data(&mut header(tar::EntryType::Regular, mode, content.len()), path, content)?;
    }
    tar.append_link(&mut header(tar::EntryType::Symlink, 0o777, 0), WANTED, format!("/{UNIT}"))?;
    Ok(tar.into_inner()?.flush()?)
}
