//! Times, as Docker writes them.

use std::time::{Duration, UNIX_EPOCH};

use chrono::{DateTime, SecondsFormat, Utc};

pub fn now_unix_s() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

pub fn since_epoch(unix_s: f64) -> Duration {
    Duration::try_from_secs_f64(unix_s).unwrap_or_default().min(Duration::from_secs(u32::MAX.into()))
}

/// Zero stands for never, which is the year 1 to Go.
pub fn rfc3339(unix_s: f64) -> String {
    match since_epoch(unix_s) {
        Duration::ZERO => "0001-01-01T00:00:00Z".into(),
        time => DateTime::<Utc>::from(UNIX_EPOCH + time).to_rfc3339_opts(SecondsFormat::Nanos, true),
    }
}

/// Seconds since 1970, a date, or a length of time before now such as `24h`.
pub fn parse(text: &str) -> Option<f64> {
    let date = || Some(DateTime::parse_from_rfc3339(text).ok()?.timestamp_micros() as f64 / 1e6);
    let ago = || Some(now_unix_s() - dsec_sdk::wire::parse_nanoseconds(text).ok()? as f64 / 1e9);
    text.parse().ok().or_else(date).or_else(ago)
}

/// As in `Up 3 minutes`.
pub fn age(unix_s: f64) -> String {
    match since_epoch(now_unix_s() - unix_s).as_secs() {
        0 => "Less than a second".into(),
        1 => "1 second".into(),
        seconds @ ..120 => format!("{seconds} seconds"),
        seconds @ ..7200 => format!("{} minutes", seconds / 60),
        seconds @ ..172_800 => format!("{} hours", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}
