//! A client that takes the streams of a container's process.

use std::rc::Rc;

use dsec_proto::message::Stream;
use dsec_sdk::{Follow, JobEvent};
use hyper::StatusCode;

use super::keys::{self, InputEnd};
use crate::daemon::container::{Container, Status};
use crate::failure::{Failure, Result};
use crate::http::{self, Duplex, Output, Reply, Request};

#[derive(Debug)]
struct Wanted {
    past: bool,
    live: bool,
    stdin: bool,
    stdout: bool,
    stderr: bool,
    detach_keys: Vec<u8>,
}

/// One that is not running is attached to from its next start.
pub fn attach(container: Rc<Container>, request: Request) -> Result<Reply> {
    container.check_present()?;
    if container.status() == Status::Paused {
        container.check_running()?;
    }
    let config = container.record().config.clone();
    let wanted = Wanted {
        past: request.flag("logs"),
        live: request.flag("stream"),
        stdin: request.flag("stdin") && config.open_stdin,
        stdout: request.flag("stdout"),
        stderr: request.flag("stderr"),
        detach_keys: Some(keys::parse(request.text("detachKeys"))?)
            .filter(|_| config.tty)
            .unwrap_or_default(),
    };
    let (attached, before) = (container.attached.subscribe(), container.state.borrow().clone());
    Ok(http::hijack(request, config.tty, move |Duplex { mut input, mut output }| async move {
        let (_attached, mut offset) = (attached, None);
        if wanted.past && before.job != 0 {
            let past = Follow { offset: Some(0), so_far: true, is_passive: true, ..Follow::default() };
            offset = Some(pass_output(&container, past, &wanted, &mut output).await?);
        }
        if !wanted.live {
            return Ok(());
        }
        if !before.status.has_process() {
            let next = container.until(|state| {
                state.job > before.job || matches!(state.status, Status::Removed | Status::Dead)
            });
            let Some(state) = output.unless_gone(next).await.filter(|state| state.job > before.job) else {
                return Ok(());
            };
            offset = Some(state.start_offset);
        }
        let leader = container.leader();
        let feed = async {
            if wanted.stdin {
                let end = keys::feed(&mut input, &leader, &wanted.detach_keys).await?;
                if end == InputEnd::Detached || config.tty || !config.stdin_once {
                    return Ok(());
                }
                leader.close_stdin().await?;
            }
            std::future::pending().await
        };
        tokio::select! {
            passed = pass_output(&container, Follow { offset, ..Follow::default() }, &wanted, &mut output) => passed.map(drop),
            fed = feed => fed,
        }
    }))
}

pub async fn resize(container: &Container, request: &Request) -> Result<Reply> {
    container.check_running()?;
    if let Some((rows, columns)) = size(request)?.filter(|_| container.record().config.tty) {
        container.leader().resize(rows, columns).await?;
    }
    Ok(http::empty(StatusCode::OK))
}

/// Clients that have no terminal themselves send zeros.
pub fn size(request: &Request) -> Result<Option<(u16, u16)>> {
    let size = request
        .parsed("h")?
        .zip(request.parsed("w")?)
        .ok_or_else(|| Failure::invalid("a resize needs h and w"))?;
    Ok(Some(size).filter(|(rows, columns)| *rows > 0 && *columns > 0))
}

/// Gives the offset that it has reached.
async fn pass_output(
    container: &Container,
    how: Follow,
    wanted: &Wanted,
    output: &mut Output,
) -> Result<u64> {
    let (_reader, mut stream) = (container.readers.subscribe(), container.leader().follow(how).await?);
    while let Some(event) = output.unless_gone(stream.next_event()).await {
        match event? {
            JobEvent::Output(piece)
                if if piece.stream == Stream::Stderr { wanted.stderr } else { wanted.stdout } =>
            {
                output.send(piece.stream, &piece.data).await;
            }
            JobEvent::Output(_) => {}
            JobEvent::End(job) => return Ok(job.end_offset),
        }
    }
    Ok(0)
}
