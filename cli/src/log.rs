//! `dsec log`.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, SecondsFormat, Utc};
use dsec_sdk::{Client, Exit, Mark, Refusal, Sandbox, Status, Step};
use serde_json::{Value, json};

use crate::output::{self, escaped};
use crate::{ps, sandboxes};

const FOLLOW_PERIOD: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print JSON Lines: one command with its result on each
    #[arg(long)]
    json: bool,
    /// Print only where it came from, and its checkpoints, rollbacks and moves
    #[arg(long, conflicts_with = "main")]
    marks: bool,
    /// Print the output of its main process, and not its commands
    #[arg(long, conflicts_with = "json")]
    main: bool,
    /// Go on until the sandbox ends, and print each command as it ends. Text also shows those that still run
    #[arg(short, long, conflicts_with_all = ["marks", "main"])]
    follow: bool,
    /// A sandbox's id, or the start of it
    id: String,
}

pub async fn run(args: Args) -> Result<()> {
    let client = Client::from_env().await?;
    let sandbox = sandboxes::find_even_if_ended(&client, &args.id).await?;
    if args.main {
        let logs = sandbox.logs().await?;
        let lines = logs.split_inclusive(|byte| *byte == b'\n');
        return output::lines(lines.map(|line| escaped(line.strip_suffix(b"\n").unwrap_or(line))));
    }
    let mut trajectory = sandbox.trajectory();
    if args.follow {
        return follow(&sandbox, args.json).await;
    } else if args.json && args.marks {
        return sandbox.marks().await?.iter().try_for_each(|mark| output::json_line(&mark_to_json(mark)));
    } else if args.json {
        while let Some(step) = trajectory.next_step().await? {
            output::json_line(&to_json(&step))?;
        }
        return Ok(());
    }
    let mut marks = sandbox.marks().await?.into_iter().peekable();
    while !args.marks
        && let Some(step) = trajectory.next_step().await?
    {
        let earlier = std::iter::from_fn(|| marks.next_if(|mark| mark.after_step < step.number));
        output::lines(earlier.map(|mark| mark_to_text(&mark)).chain([to_text(&step)]))?;
    }
    output::lines(marks.map(|mark| mark_to_text(&mark)))
}

async fn follow(sandbox: &Sandbox, as_json: bool) -> Result<()> {
    let print = |step: &Step| match as_json {
        true if step.outcome.is_none() => Ok(()),
        true => output::json_line(&to_json(step)),
        false => output::lines([to_text(step)]),
    };
    let (mut next, mut running, mut last_mark) = (1, BTreeSet::new(), SystemTime::UNIX_EPOCH);
    while !output::has_lost_its_reader() {
        // Asked first, so that the last round sees all that there will be.
        let end_reason = sandbox.summary().await?.end_reason;
        for number in std::mem::take(&mut running) {
            match sandbox.trajectory().only(number..=number).next_step().await? {
                Some(step) if step.outcome.is_some() => print(&step)?,
                Some(_) => _ = running.insert(number),
                // One that never started is withdrawn, and its number may come again.
                None if number + 1 == next => next = number,
                None => {}
            }
        }
        let marks = if as_json { Vec::new() } else { sandbox.marks().await? };
        let mut marks = marks.into_iter().filter(move |mark| mark.time > last_mark).peekable();
        let mut print_marks = |before: u64| {
            let earlier = std::iter::from_fn(|| marks.next_if(|mark| mark.after_step < before));
            output::lines(earlier.inspect(|mark| last_mark = mark.time).map(|mark| mark_to_text(&mark)))
        };
        let mut trajectory = sandbox.trajectory().only(next..=u64::MAX);
        while let Some(step) = trajectory.next_step().await? {
            print_marks(step.number).and_then(|()| print(&step))?;
            running.extend(step.outcome.is_none().then_some(step.number));
            next = step.number + 1;
        }
        print_marks(u64::MAX)?;
        if let Some(reason) = end_reason.filter(|_| running.is_empty()) {
            eprintln!("dsec: {}", escaped(reason.to_string().as_bytes()));
            break;
        }
        tokio::time::sleep(FOLLOW_PERIOD).await;
    }
    Ok(())
}

fn mark_to_text(mark: &Mark) -> String {
    let parts = [("", &mark.checkpoint), ("from ", &mark.parent), ("to the node ", &mark.node)];
    let details =
        parts.into_iter().filter_map(|(before, value)| Some(format!(" {before}{}", value.as_ref()?)));
    format!("*   {}  {}{}\n", timestamp(mark.time), mark.kind, details.collect::<String>())
}

pub fn mark_to_json(Mark { kind, after_step, time, checkpoint, parent, node, .. }: &Mark) -> Value {
    let unix_s = output::since_epoch(*time).as_secs_f64();
    json!({ "kind": kind, "after_step": after_step, "unix_s": unix_s, "checkpoint": checkpoint, "parent": parent, "node": node })
}

/// Every line of a command or its output has a margin, so that none can pass for a heading.
fn to_text(step: &Step) -> String {
    let mut text = escaped(heading(step).as_bytes());
    let argv = step.argv.iter().flatten().map(|word| quoted(word));
    let write = step.path.as_ref().map(|path| format!("> {}", quoted(path)));
    let command = step.script.clone().or(write).unwrap_or_else(|| argv.collect::<Vec<_>>().join(" "));
    for (margin, bytes) in [('$', command.as_bytes()), ('|', &step.stdout), ('!', &step.stderr)] {
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            let _ = write!(text, "\n{margin} {}", escaped(line.strip_suffix(b"\n").unwrap_or(line)));
        }
    }
    for Refusal { kind, target, count, .. } in &step.refusals {
        let _ = write!(text, "\nx refused {kind} {} ({count}x)", escaped(target.as_bytes()));
    }
    text + "\n"
}

fn heading(step: &Step) -> String {
    let outcome = match &step.outcome {
        None => "running".to_owned(),
        Some(Ok(exit)) => format!("{} ({}) after {:.1?}", status(exit), exit.code, exit.duration),
        Some(Err(error)) => format!("no result: {error}"),
    };
    let exit = exit_of(step);
    let notes = [
        step.key.as_ref().map(|key| format!("key {}", quoted(key))),
        step.session.map(|number| format!("session {number}")),
        step.cwd.as_ref().map(|cwd| format!("in {}", quoted(cwd))),
        step.user.as_ref().map(|user| format!("as {}", quoted(user))),
        exit.filter(|exit| exit.stalled > exit.duration / 10)
            .map(|exit| format!("held back for {:.1?}", exit.stalled)),
        step.streamed.then(|| "streamed".into()),
        exit.is_some_and(|exit| exit.truncated).then(|| "truncated".into()),
        exit.is_some_and(|exit| exit.shell_replaced).then(|| "shell replaced".into()),
        step.incomplete.then(|| "not kept in full".into()),
    ];
    let start = format!("#{}  {}  {outcome}", step.number, timestamp(step.started));
    notes.into_iter().flatten().fold(start, |heading, note| heading + ", " + &note)
}

pub fn to_json(step: &Step) -> Value {
    let exit = exit_of(step);
    let error = step.outcome.as_ref().and_then(|outcome| outcome.as_ref().err()).map(ps::error_to_json);
    let refusals = step.refusals.iter().map(|Refusal { kind, target, count, first, .. }| {
        json!({ "kind": kind, "target": target, "count": count, "first_unix_s": output::since_epoch(*first).as_secs_f64() })
    });
    let mut line = json!({
        "number": step.number,
        "started_unix_s": output::since_epoch(step.started).as_secs_f64(),
        "key": step.key,
        "argv": step.argv,
        "script": step.script,
        "path": step.path,
        "env": step.env,
        "cwd": step.cwd,
        "user": step.user,
        "timeout_s": step.timeout.map(|timeout| timeout.as_secs_f64()),
        "session": step.session,
        "streamed": step.streamed,
        "status": exit.map(status),
        "exit_code": exit.map(|exit| exit.code),
        "duration_s": exit.map(|exit| exit.duration.as_secs_f64()),
        "cpu_s": exit.map(|exit| exit.cpu.as_secs_f64()),
        "stalled_s": exit.map(|exit| exit.stalled.as_secs_f64()),
        "max_rss_bytes": exit.map(|exit| exit.max_rss_bytes),
        "truncated": exit.is_some_and(|exit| exit.truncated),
        "shell_replaced": exit.is_some_and(|exit| exit.shell_replaced),
        "error": error,
        "incomplete": step.incomplete,
        "refusals": refusals.collect::<Vec<_>>(),
    });
    for (name, bytes) in [("stdout", &step.stdout), ("stderr", &step.stderr)] {
        line[name] = String::from_utf8_lossy(bytes).into();
        if str::from_utf8(bytes).is_err() {
            line[format!("{name}_base64")] = BASE64_STANDARD.encode(bytes).into();
        }
    }
    line
}

fn exit_of(step: &Step) -> Option<&Exit> {
    step.outcome.as_ref()?.as_ref().ok()
}

fn status(exit: &Exit) -> &'static str {
    match exit.status {
        Status::Exited => "exited",
        Status::Signaled => "signaled",
        Status::TimedOut => "timed_out",
        Status::OutOfMemory => "out_of_memory",
        _ => "ended",
    }
}

fn timestamp(time: SystemTime) -> String {
    let seconds = output::since_epoch(time).as_secs().cast_signed();
    let time = DateTime::<Utc>::from_timestamp(seconds, 0).unwrap_or_default();
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}

/// As a shell would take it.
fn quoted(word: &str) -> String {
    let is_plain = |character: char| character.is_alphanumeric() || "%+,-./:=@_".contains(character);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
