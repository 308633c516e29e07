//! A client's input, and the keys by which it leaves a terminal.

use dsec_sdk::Job;

use crate::failure::{Failure, Result};
use crate::http::Input;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputEnd {
    Closed,
    Detached,
}

/// Such as `ctrl-p,ctrl-q`, which is the default.
pub fn parse(text: Option<&str>) -> Result<Vec<u8>> {
    let key = |key: &str| match (key.as_bytes(), key.strip_prefix("ctrl-").map(str::as_bytes)) {
        ([plain], _) => Some(*plain),
        (_, Some([letter @ (b'a'..=b'z' | b'@' | b'['..=b'_')])) => Some(letter & 0x1f),
        _ => (key == "DEL").then_some(0x7f),
    };
    let text = text.unwrap_or("ctrl-p,ctrl-q");
    text.split(',')
        .map(key)
        .collect::<Option<_>>()
        .ok_or_else(|| Failure::invalid(format!("Invalid detach keys ({text:.64}) provided")))
}

/// With no `keys`, it runs to the end of the input.
pub async fn feed(input: &mut Input, job: &Job, keys: &[u8]) -> Result<InputEnd> {
    let mut held = Vec::new();
    while let Some(bytes) = input.next().await {
        held.extend(bytes);
        let found =
            (!keys.is_empty()).then(|| held.windows(keys.len()).position(|window| window == keys)).flatten();
        // What may be the start of the keys waits for the rest.
        let begun = (1..keys.len()).rev().find(|length| held.ends_with(&keys[..*length])).unwrap_or(0);
        let rest = held.split_off(found.unwrap_or(held.len() - begun));
        job.write_stdin(&std::mem::replace(&mut held, rest)).await?;
        if found.is_some() {
            return Ok(InputEnd::Detached);
        }
    }
    job.write_stdin(&held).await?;
    Ok(InputEnd::Closed)
}
