//! `docker logs`, which goes by lines.

use std::collections::VecDeque;
use std::rc::Rc;

use dsec_proto::message::Stream;
use dsec_sdk::{Follow, JobEvent, JobOutput, JobStream};
use hyper::StatusCode;
use tokio::sync::{Semaphore, mpsc};

use crate::daemon::container::Container;
use crate::failure::{Failure, Result};
use crate::http::{self, Reply, Request, Sink};
use crate::time::rfc3339;

/// The pieces of output that may wait for a slow client.
const READ_AHEAD: usize = 4;

#[derive(Debug)]
struct Lines {
    sink: Sink,
    has_frames: bool,
    has_times: bool,
    streams: Vec<Stream>,
    since: f64,
    until: f64,
    /// For `tail`: how many are wanted, and the latest so many. They are sent once the past has been read.
    held: Option<(usize, VecDeque<Vec<u8>>)>,
    /// For each stream, whether its last piece left a line open.
    is_in_line: [bool; 2],
    /// The offset that comes next, unless output has been dropped.
    expected: u64,
}

pub async fn logs(container: Rc<Container>, request: &Request) -> Result<Reply> {
    container.check_present()?;
    if !container.record().behaviour.has_logs {
        return Err(Failure::new(
            StatusCode::NOT_IMPLEMENTED,
            "configured logging driver does not support reading",
        ));
    }
    let named = [("stdout", Stream::Stdout), ("stderr", Stream::Stderr)];
    let streams: Vec<_> =
        named.into_iter().filter(|(name, _)| request.flag(name)).map(|(_, stream)| stream).collect();
    if streams.is_empty() {
        return Err(Failure::invalid("Bad parameters: you must choose at least one stream"));
    }
    let (since, until) = (request.time("since")?.unwrap_or(0.0), request.time("until")?.unwrap_or(f64::MAX));
    let held =
        request.text("tail").and_then(|count| count.parse().ok()).map(|count| (count, VecDeque::new()));
    let (follows, has_times, has_frames) =
        (request.flag("follow"), request.flag("timestamps"), !container.record().config.tty);
    let how = Follow { offset: Some(0), so_far: !follows, is_passive: true, ..Follow::default() };
    let reader = container.readers.subscribe();
    let has_run = container.state.borrow().job != 0;
    let output = if has_run { Some(container.sandbox.job(0).follow(how).await?) } else { None };
    let kind = if has_frames {
        "application/vnd.docker.multiplexed-stream"
    } else {
        "application/vnd.docker.raw-stream"
    };
    Ok(http::stream(kind, |sink| async move {
        let Some(output) = output else { return Ok(()) };
        let (past_end, (sender, mut pieces)) = (output.info().end_offset, mpsc::unbounded_channel());
        let mut lines = Lines {
            sink,
            has_frames,
            has_times,
            streams,
            since,
            until,
            held,
            is_in_line: [false; 2],
            expected: 0,
        };
        let room = Semaphore::new(READ_AHEAD);
        let write = async {
            loop {
                if lines.expected >= past_end {
                    lines.release().await?;
                }
                match pieces.recv().await.transpose()? {
                    Some(piece @ JobOutput { unix_s, .. }) if unix_s <= until => lines.add(piece).await?,
                    _ => return lines.release().await,
                }
                room.add_permits(1);
            }
        };
        let read = async {
            read_ahead(&container, output, sender, &room).await;
            drop(reader);
            std::future::pending().await
        };
        tokio::select! {
            written = write => written,
            never = read => never,
        }
    }))
}

/// Once the container is being removed, it takes all that is left. docker-py reads only after that removal.
async fn read_ahead(
    container: &Container,
    mut output: JobStream,
    pieces: mpsc::UnboundedSender<Result<JobOutput>>,
    room: &Semaphore,
) {
    loop {
        tokio::select! {
            biased;
            Ok(permit) = room.acquire() => permit.forget(),
            _ = container.until(|state| state.is_being_removed && !state.status.has_process()) => {}
        }
        match output.next_event().await {
            Ok(JobEvent::Output(piece)) => _ = pieces.send(Ok(piece)),
            Ok(JobEvent::End(_)) => return,
            Err(error) => return drop(pieces.send(Err(error.into()))),
        }
    }
}

impl Lines {
    async fn add(&mut self, JobOutput { stream, data, offset, unix_s }: JobOutput) -> Result<()> {
        let dropped =
            offset.saturating_sub(std::mem::replace(&mut self.expected, offset + data.len() as u64));
        if dropped > 0 {
            let notice = format!("dsec: {dropped} bytes of output are no longer kept\n");
            self.send(self.streams[self.streams.len() - 1], unix_s, notice.as_bytes()).await?;
        }
        if self.streams.contains(&stream) && (self.since..=self.until).contains(&unix_s) {
            for line in data.split_inclusive(|byte| *byte == b'\n') {
                self.send(stream, unix_s, line).await?;
            }
        }
        Ok(())
    }

    async fn send(&mut self, stream: Stream, unix_s: f64, text: &[u8]) -> Result<()> {
        let goes_on = std::mem::replace(
            &mut self.is_in_line[usize::from(stream == Stream::Stderr)],
            !text.ends_with(b"\n"),
        );
        let time = if self.has_times && !goes_on { rfc3339(unix_s) + " " } else { String::new() };
        let bytes = http::frame(self.has_frames.then_some(stream.0), &[time.as_bytes(), text].concat());
        let Some((count, held)) = &mut self.held else { return self.sink.send(bytes).await };
        match held.back_mut().filter(|_| goes_on) {
            Some(line) => line.extend(bytes),
            None => held.push_back(bytes),
        }
        held.drain(..held.len().saturating_sub(*count));
        Ok(())
    }

    async fn release(&mut self) -> Result<()> {
        for line in self.held.take().into_iter().flat_map(|(_, held)| held) {
            self.sink.send(line).await?;
        }
        Ok(())
    }
}
