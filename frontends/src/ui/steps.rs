//! A trajectory. The list has no output, and the page asks for that of each step as it comes into view.

use std::collections::VecDeque;
use std::io;

use dsec_proto::link::Received;
use dsec_proto::message::{Chunk, Exec, Exit, ReadTrajectory, Refusal, Step, Stream};
use dsec_proto::{Body as Message, Call};
use dsec_sdk::Client;
use hyper::StatusCode;
use hyper::body::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::describe;
use super::error::{Error, Result};
use crate::http::body::Body;
use crate::http::reply::{self, Reply};

/// In one answer.
const MAX_STEPS: usize = 2000;
/// Of a command, in the list.
const MAX_COMMAND_BYTES: usize = 2 << 10;
const MAX_VARIABLES: usize = 16;
const MAX_NAME_CHARS: usize = 256;

/// A preview has this much of each end of a stream.
const END_BYTES: usize = 4 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Place {
    sandbox: String,
    step: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wanted {
    sandbox: String,
    step: u64,
    part: Part,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Part {
    Command,
    Stdout,
    Stderr,
}

/// From `step` on.
pub async fn list(client: &Client, Place { sandbox, step }: Place) -> Result<Value> {
    let request = ReadTrajectory { sandbox, first_step: step, last_step: None, without_output: true };
    let (call, mut steps) = (client.call(request).await?, Vec::new());
    while steps.len() < MAX_STEPS
        && let Some(next) = next_step(&call).await?
    {
        if next.number >= step {
            steps.push(describe_step(&next));
        }
    }
    Ok(json!({ "has_more": steps.len() == MAX_STEPS, "steps": steps }))
}

pub async fn preview(client: &Client, Place { sandbox, step }: Place) -> Result<Value> {
    let (call, step) = open(client, sandbox, step).await?;
    let (mut stdout, mut stderr) = (Ends::default(), Ends::default());
    while let Some(Chunk { stream, data }) = next_chunk(&call).await? {
        let ends = if stream == Stream::Stderr { &mut stderr } else { &mut stdout };
        ends.add(&data);
    }
    Ok(json!({ "stdout": stdout.describe(), "stderr": stderr.describe(), "is_incomplete": step.incomplete }))
}

/// All of one part of a step, as it is.
pub async fn text(client: &Client, Wanted { sandbox, step, part }: Wanted) -> Result<Reply> {
    let (call, step) = open(client, sandbox, step).await?;
    let body = match part {
        Part::Command => Bytes::from(command_line(&step.command)).into(),
        Part::Stdout | Part::Stderr => Body::stream(|sink| async move {
            while let Some(Chunk { stream, data }) = next_chunk(&call).await.map_err(io::Error::other)? {
                if (stream == Stream::Stderr) == (part == Part::Stderr) {
                    sink.send(data).await;
                }
            }
            Ok(())
        }),
    };
    Ok(reply::of_type("application/octet-stream", StatusCode::OK, body))
}

/// The step's output comes next on the call.
async fn open(client: &Client, sandbox: String, number: u64) -> Result<(Call, Step)> {
    let request =
        ReadTrajectory { sandbox, first_step: number, last_step: Some(number), without_output: false };
    let call = client.call(request).await?;
    while let Some(step) = next_step(&call).await? {
        if step.number == number {
            return Ok((call, step));
        }
    }
    Err(Error::new(StatusCode::NOT_FOUND, format!("the trajectory has no step {number}")))
}

/// An older node sends all steps with all their output, whatever was asked for.
async fn next_step(call: &Call) -> dsec_proto::Result<Option<Step>> {
    loop {
        match call.receive().await? {
            Received::More(Message::Step(step)) => return Ok(Some(*step)),
            Received::More(Message::Chunk(_)) => {}
            Received::Last(Message::Done(_)) => return Ok(None),
            other => return Err(other.into_body().unexpected()),
        }
    }
}

async fn next_chunk(call: &Call) -> dsec_proto::Result<Option<Chunk>> {
    match call.receive().await? {
        Received::More(Message::Chunk(chunk)) => Ok(Some(*chunk)),
        Received::More(Message::Step(_)) | Received::Last(Message::Done(_)) => Ok(None),
        other => Err(other.into_body().unexpected()),
    }
}

fn describe_step(step: &Step) -> Value {
    let (command, line) = (&*step.command, command_line(&step.command));
    let short = |name: &String| format!("{name:.MAX_NAME_CHARS$}");
    let describe_refusal = |refusal: &Refusal| json!({ "kind": refusal.kind.label(), "target": refusal.target, "count": refusal.count });
    json!({
        "number": step.number,
        "started": step.started_unix_s,
        "command": line[..line.floor_char_boundary(MAX_COMMAND_BYTES)],
        "command_bytes": line.len(),
        "fingerprint": fingerprint(command, &line),
        "is_clipped": line.len() > MAX_COMMAND_BYTES,
        "cwd": command.cwd.as_ref().map(short),
        "user": command.user.as_ref().map(short),
        // Their values may be secrets, and a screen is often shared.
        "variables": command.env.iter().take(MAX_VARIABLES).map(|pair| short(&pair.name)).collect::<Vec<_>>(),
        "timeout_s": command.timeout_s,
        "session": command.session,
        "exit": step.exit.as_deref().map(describe_exit),
        "fault": step.fault.as_deref().map(describe::fault),
        "refusals": step.refusals.iter().flatten().map(describe_refusal).collect::<Vec<_>>(),
    })
}

/// The same for two steps with the same command, however long they are.
fn fingerprint(command: &Exec, line: &str) -> String {
    blake3::hash(format!("{} {line}", command.action.label()).as_bytes()).to_hex()[..32].to_owned()
}

fn describe_exit(exit: &Exit) -> Value {
    json!({
        "status": exit.status.label().unwrap_or("other"),
        "code": exit.exit_code,
        "duration_s": exit.duration_s,
        "cpu_s": exit.cpu_s,
        "stalled_s": exit.stalled_s,
        "max_rss_bytes": exit.max_rss_bytes,
        "dropped_bytes": exit.stdout_dropped_bytes.saturating_add(exit.stderr_dropped_bytes),
    })
}

/// As it would be typed at a shell.
fn command_line(command: &Exec) -> String {
    let quoted = |word: &String| {
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "%+,-./:=@_".contains(letter);
        if !word.is_empty() && word.chars().all(is_plain) {
            word.clone()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    };
    match (&command.script, &command.argv, &command.destination) {
        (Some(script), ..) => script.clone(),
        (_, Some(argv), _) => argv.iter().map(quoted).collect::<Vec<_>>().join(" "),
        (.., Some(to)) => format!("# {} {}", if to.is_archive { "upload to" } else { "write" }, to.path),
        _ => format!("# {}", command.action.label()),
    }
}

/// The start and the end of a stream.
#[derive(Default)]
struct Ends {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total_bytes: usize,
}

impl Ends {
    fn add(&mut self, data: &[u8]) {
        self.total_bytes += data.len();
        let (first, rest) = data.split_at(data.len().min(END_BYTES - self.head.len()));
        self.head.extend(first);
        self.tail.extend(&rest[rest.len().saturating_sub(END_BYTES)..]);
        self.tail.drain(..self.tail.len().saturating_sub(END_BYTES));
    }

    /// With nothing left out, it is all in `head`, so that no character is cut in two.
    fn describe(mut self) -> Value {
        if self.total_bytes <= 2 * END_BYTES {
            self.head.extend(self.tail.drain(..));
        }
        let (head, tail) = (describe::text(&self.head), describe::text(self.tail.make_contiguous()));
        json!({ "bytes": self.total_bytes, "head": head, "tail": tail })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ends_of(text: &str, piece_bytes: usize) -> Value {
        let mut ends = Ends::default();
        text.as_bytes().chunks(piece_bytes).for_each(|piece| ends.add(piece));
        ends.describe()
    }

    #[test]
    fn a_preview_has_both_ends_however_the_output_is_cut() {
        let long: String = (0..10_000).map(|number| format!("{number}\n")).collect();
        let short = format!("a{}", "é".repeat(END_BYTES - 1));
        for piece_bytes in [1, 1000, END_BYTES + 1, 1 << 16] {
            let (head, tail) = (&long[..END_BYTES], &long[long.len() - END_BYTES..]);
            assert_eq!(
                ends_of(&long, piece_bytes),
                json!({ "bytes": long.len(), "head": head, "tail": tail })
            );
            assert_eq!(
                ends_of(&short, piece_bytes),
                json!({ "bytes": short.len(), "head": short, "tail": "" })
            );
        }
    }
}
