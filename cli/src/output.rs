//! Tables and JSON.

use std::io::{self, ErrorKind, Write};
use std::time::SystemTime;

use anyhow::Result;
use indicatif::HumanDuration;
use serde_json::Value;
use tabwriter::TabWriter;

pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<()> {
    let mut table = TabWriter::new(Vec::new()).padding(3);
    writeln!(table, "{}", header.join("\t"))?;
    for row in rows {
        // Labels are other people's text, and must not move the cursor.
        writeln!(table, "{}", row.map(|cell| cell.replace(char::is_control, "?")).join("\t"))?;
    }
    print(&table.into_inner()?)
}

pub fn json(items: impl Iterator<Item = Value>) -> Result<()> {
    print(format!("{:#}\n", items.collect::<Value>()).as_bytes())
}

pub fn lines(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
    lines.into_iter().try_for_each(|line| print(format!("{}\n", line.as_ref()).as_bytes()))
}

pub fn ago(time: SystemTime) -> String {
    format!("{} ago", HumanDuration(time.elapsed().unwrap_or_default()))
}

pub fn since_epoch(time: SystemTime) -> std::time::Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

/// A reader such as `head` may leave early.
fn print(bytes: &[u8]) -> Result<()> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome?),
    }
}
