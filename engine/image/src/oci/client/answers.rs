//! Reading a registry's headers and tokens. This does no I/O, and is fuzzed.

use std::time::{Duration, SystemTime};

use http_auth::ChallengeParser;
use reqwest::Url;
use serde::Deserialize;

/// A registry that asks for a longer wait is tried again after this.
pub const MAX_RETRY_AFTER: Duration = Duration::from_mins(15);

/// How a registry wants to be told who is asking.
#[derive(Debug, PartialEq, Eq)]
pub enum Challenge {
    Basic,
    /// With a token from `realm`.
    Bearer {
        realm: Url,
        service: Option<String>,
    },
}

/// From the values of `WWW-Authenticate`. A token is preferred.
pub fn challenge<'a>(headers: impl IntoIterator<Item = &'a str>) -> Option<Challenge> {
    let offers = headers.into_iter().flat_map(|header| ChallengeParser::new(header).map_while(Result::ok));
    let known = offers.filter_map(|offer| {
        let parameter = |wanted: &str| {
            let found = offer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.to_unescaped())
        };
        match &*offer.scheme.to_ascii_lowercase() {
            "basic" => Some(Challenge::Basic),
            "bearer" => Some(Challenge::Bearer {
                realm: parameter("realm")?.parse().ok()?,
                service: parameter("service"),
            }),
            _ => None,
        }
    });
    known.min_by_key(|challenge| *challenge == Challenge::Basic)
}

/// From a token service's answer. It is safe to send as a header.
pub fn token(json: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Grant {
        token: Option<String>,
        access_token: Option<String>,
    }
    let Grant { token, access_token } = serde_json::from_slice(json).ok()?;
    let token = access_token.into_iter().chain(token).find(|token| !token.is_empty())?;
    token.bytes().all(|byte| byte.is_ascii_graphic()).then_some(token)
}

/// `Retry-After` is seconds or a date. A date counts from the answer's own `Date`, as clocks may differ.
pub fn retry_after(value: &str, date: Option<&str>, now: SystemTime) -> Option<Duration> {
    let wait = if !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_digit()) {
        value.parse().map_or(MAX_RETRY_AFTER, Duration::from_secs)
    } else {
        let sent = date.and_then(|date| httpdate::parse_http_date(date).ok()).unwrap_or(now);
        httpdate::parse_http_date(value).ok()?.duration_since(sent).unwrap_or_default()
    };
    Some(wait.min(MAX_RETRY_AFTER))
}

/// The first byte that a `Content-Range` names.
pub fn range_start(value: &str) -> Option<u64> {
    value.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_preferred_to_a_password() {
        let bearer = r#"bearer Realm="https://auth.example/t",service="a,b",scope="repository:x:pull,push""#;
        let expected = Challenge::Bearer {
            realm: "https://auth.example/t".parse().unwrap(),
            service: Some("a,b".into()),
        };
        assert_eq!(challenge([r#"Basic realm="x""#, bearer]), Some(expected));
        assert_eq!(challenge([r#"Negotiate, Basic realm="x""#]), Some(Challenge::Basic));
        assert_eq!(challenge([r#"Bearer service="x""#, "\""]), None);
    }

    #[test]
    fn a_token_has_either_name() {
        for (json, expected) in [
            (r#"{"token": "a"}"#, Some("a")),
            (r#"{"token": "", "access_token": "b", "expires_in": "soon"}"#, Some("b")),
            (r#"{"token": "a", "access_token": ""}"#, Some("a")),
            (r#"{"token": "two\nlines"}"#, None),
            ("{}", None),
        ] {
            assert_eq!(token(json.as_bytes()).as_deref(), expected, "{json}");
        }
    }

    #[test]
    fn a_wait_is_seconds_or_a_date() {
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:00 GMT").unwrap();
        for (value, date, seconds) in [
            ("120", None, Some(120)),
            ("99999999999999999999999", None, Some(900)),
            ("Sun, 06 Nov 1994 08:49:37 GMT", None, Some(37)),
            ("Sunday, 06-Nov-94 08:49:37 GMT", Some("?"), Some(37)),
            ("Sun Nov  6 08:49:37 1994", Some("Sun, 06 Nov 1994 08:49:30 GMT"), Some(7)),
            ("Sun, 06 Nov 1994 08:00:00 GMT", None, Some(0)),
            ("-1", None, None),
            ("", None, None),
        ] {
            assert_eq!(retry_after(value, date, now), seconds.map(Duration::from_secs), "{value}");
        }
    }
}
