//! What a registry says beside images, and the names that clients have it asked for. `tar` covers manifests.
#![no_main]

use std::time::UNIX_EPOCH;

use dsec_image::registry_answers::{self as answers, MAX_RETRY_AFTER};
use dsec_image::{Prefix, Registries};

const ALLOWED: &str = "mirror.example/team";

libfuzzer_sys::fuzz_target!(init: dsec_fuzz::sow(seeds()), |input: &[u8]| {
    assert!(answers::token(input).is_none_or(|token| !token.is_empty() && !token.contains(char::is_control)));
    let Ok(text) = str::from_utf8(input) else { return };
    answers::challenge(text.lines());
    answers::range_start(text);
    let (value, date) = text.split_once('\n').map_or((text, None), |(value, date)| (value, Some(date)));
    assert!(answers::retry_after(value, date, UNIX_EPOCH).is_none_or(|wait| wait <= MAX_RETRY_AFTER));

    if let Ok(prefix) = text.parse::<Prefix>() {
        assert_eq!(prefix.to_string().parse(), Ok(prefix));
    }
    let registries = Registries::new("none").confined(Some(&[ALLOWED.parse().unwrap()]), &[]);
    if registries.check_pull(text).is_ok() {
        let name = text.to_ascii_lowercase();
        let rest = name.strip_prefix(ALLOWED).unwrap();
        assert!(rest.is_empty() || rest.starts_with(['/', ':', '@']));
        assert!(!rest.contains("/.") && !rest.contains(['?', '#', '%', '\\']));
    }
});

fn seeds() -> [Vec<u8>; 5] {
    [
        r#"Basic realm="a", Bearer realm="https://auth.example/token",service="a\"b""#,
        r#"{"token": "a", "access_token": "b"}"#,
        "Sun, 06 Nov 1994 08:49:37 GMT\nSunday, 06-Nov-94 08:49:30 GMT",
        "bytes 1-2/3",
        "mirror.example/team/app:1",
    ]
    .map(Vec::from)
}
