//! Tables and JSON.

use std::fmt::Write as _;
use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use anyhow::Result;
use indicatif::HumanDuration;
use serde_json::Value;
use tabwriter::TabWriter;

static READER_HAS_LEFT: AtomicBool = AtomicBool::new(false);

pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<()> {
    print(&tabulate(header, rows)?)
}

pub fn tabulate<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Result<String> {
    let mut table = TabWriter::new(Vec::new()).padding(3);
    writeln!(table, "{}", header.join("\t"))?;
    for row in rows {
        // Labels are other people's text, and must not move the cursor.
        writeln!(table, "{}", row.map(|cell| cell.replace(is_command, "?")).join("\t"))?;
    }
    Ok(String::from_utf8(table.into_inner()?)?)
}

pub fn json(items: impl Iterator<Item = Value>) -> Result<()> {
    print(&format!("{:#}\n", items.collect::<Value>()))
}

pub fn json_line(item: &Value) -> Result<()> {
    lines([json_text(item)])
}

/// Escapes more than JSON must, so that the text is as harmless to a terminal, and one line to any reader.
pub fn json_text(item: &Value) -> String {
    let mut line = String::new();
    for character in item.to_string().chars() {
        if is_command(character) {
            let _ = write!(line, "\\u{:04x}", u32::from(character));
        } else {
            line.push(character);
        }
    }
    line
}

pub fn lines(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
    lines.into_iter().try_for_each(|line| print(&format!("{}\n", line.as_ref())))
}

/// One line of untrusted bytes, with escapes for all that is not plain text.
pub fn escaped(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match u8::try_from(character) {
                _ if character == '\t' || !is_command(character) => text.push(character),
                Ok(byte @ ..0x80) => text.extend(byte.escape_ascii().map(char::from)),
                _ => text.extend(character.escape_unicode()),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// Whether a terminal may obey it, and not show it: controls, separators of lines and changes of direction.
fn is_command(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn ago(time: SystemTime) -> String {
    format!("{} ago", HumanDuration(time.elapsed().unwrap_or_default()))
}

pub fn since_epoch(time: SystemTime) -> std::time::Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

/// A reader such as `head` may leave early.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
            READER_HAS_LEFT.store(true, Ordering::Relaxed);
            Ok(())
        }
        outcome => Ok(outcome?),
    }
}

pub fn has_lost_its_reader() -> bool {
    READER_HAS_LEFT.load(Ordering::Relaxed)
}
