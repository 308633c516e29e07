//! What `dsec log --json` writes, as commands to replay.

use std::path::Path;

use serde::Deserialize;

use super::read_text;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub struct Command {
    /// Since the last one's result.
    pub think: f64,
    pub cpu: f64,
}

const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_SECONDS: f64 = 30.0 * 86_400.0;

#[derive(Deserialize)]
struct Step {
    number: u64,
    started_unix_s: f64,
    /// Null for one that had no result.
    duration_s: Option<f64>,
}

/// A folder's files are taken in the order of their names. A step whose number does not rise begins another sandbox.
pub fn read(path: &Path) -> Result<Vec<Vec<Command>>> {
    let failure = |problem: String| Error::Scenario(format!("{}: {problem}", path.display()));
    if path.is_dir() {
        let entries =
            std::fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut files: Vec<std::path::PathBuf> = entries.map_err(|error| failure(error.to_string()))?;
        files.retain(|file| {
            file.is_file() && !file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
        });
        files.sort();
        return Ok(files.iter().map(|file| read(file)).collect::<Result<Vec<_>>>()?.concat());
    }
    let (mut sandboxes, mut last) = (Vec::<Vec<Command>>::new(), (u64::MAX, 0.0));
    for step in serde_json::Deserializer::from_str(&read_text(path, MAX_FILE_BYTES)?).into_iter() {
        let Step { number, started_unix_s, duration_s } =
            step.map_err(|error| failure(format!("it is not from `dsec log --json`: {error}")))?;
        if number <= last.0 {
            sandboxes.push(Vec::new());
            last.1 = started_unix_s;
        }
        let [think, cpu] =
            [started_unix_s - last.1, duration_s.unwrap_or(0.0)].map(|time| time.clamp(0.0, MAX_SECONDS));
        sandboxes.last_mut().expect("the first step begins one").push(Command { think, cpu });
        last = (number, started_unix_s + cpu);
    }
    Ok(sandboxes)
}
