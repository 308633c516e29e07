//! JSON in requests and replies. Each request's type denies unknown fields, so that none is ignored.

use std::time::{Duration, UNIX_EPOCH};

use chrono::{DateTime, SecondsFormat};
use hyper::StatusCode;
use hyper::body::Incoming;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::{Error, Result};
use crate::http::memory::{Budgets, Held};
use crate::http::reply::{self, Reply};

pub const MAX_JSON_BYTES: usize = 8 << 20;

/// How long a request waits for memory.
const MEMORY_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn read_bytes(budgets: &Budgets, body: Incoming) -> Result<Held> {
    Ok(budgets.requests.read(body, MAX_JSON_BYTES, MEMORY_TIMEOUT).await?)
}

/// No text at all counts as an empty object.
pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    let mut json = serde_json::Deserializer::from_slice(if text.is_empty() { b"{}" } else { text });
    let malformed =
        |error: String| Error::invalid(format!("the body is not the JSON of this request: {error}"));
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        if error.inner().to_string().starts_with("unknown field") {
            return Error::unsupported(&error.path().to_string(), "dsec has nothing like it");
        }
        malformed(error.to_string())
    })?;
    json.end().map_err(|error| malformed(error.to_string()))?;
    Ok(value)
}

/// For a field that clients may send even when they want nothing by it.
pub fn require_empty(field: &str, value: &Value, why: &str) -> Result<()> {
    let is_empty = match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        other => other.is_null(),
    };
    if is_empty { Ok(()) } else { Err(Error::unsupported(field, why)) }
}

pub fn reply(budgets: &Budgets, status: StatusCode, value: &impl Serialize) -> Result<Reply> {
    Ok(reply::json(status, budgets.replies.write(value)?))
}

pub fn no_content() -> Reply {
    let mut reply = Reply::default();
    *reply.status_mut() = StatusCode::NO_CONTENT;
    reply
}

pub fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn micros(unix_s: f64) -> i64 {
    Duration::try_from_secs_f64(unix_s).unwrap_or_default().as_micros().try_into().unwrap_or(i64::MAX)
}

/// As RFC 3339 has it.
pub fn timestamp(unix_us: i64) -> String {
    DateTime::from_timestamp_micros(unix_us).unwrap_or_default().to_rfc3339_opts(SecondsFormat::Micros, true)
}
