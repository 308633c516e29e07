use dsec_proto::limits::MAX_HANDSHAKE_BYTES;
use dsec_proto::message::{Hello, Welcome};
use dsec_proto::mux::{Event, MAX_VERSION, MIN_VERSION, Mux};
use dsec_proto::{Code, Result};

use crate::support::{connected, deliver, encoded, events, request};

const ESTABLISHED: Event = Event::Established { version: MAX_VERSION };

/// What the caller hears when it offers `given` to a callee that expects `expected`.
fn greet(expected: Option<&str>, given: Option<&str>) -> Result<Vec<Event>, Code> {
    let mut caller = Mux::caller(given.map(Into::into)).unwrap();
    let mut callee = Mux::callee(expected.map(Into::into));
    caller.open(request()).unwrap();
    let heard_by_callee = deliver(&mut caller, &mut callee);
    let heard = deliver(&mut callee, &mut caller);
    assert_eq!(heard_by_callee.err(), heard.as_ref().err().cloned());
    heard.map_err(|fault| fault.code)
}

fn offer(min_version: u16, max_version: u16) -> Result<Vec<Event>, Code> {
    let hello = encoded(0, false, Hello { min_version, max_version, ..Hello::default() });
    events(&mut Mux::callee(None), &hello).map_err(|fault| fault.code)
}

#[test]
fn the_right_token_or_no_need_of_one_is_welcomed() {
    for (expected, given) in [(None, None), (None, Some("spare")), (Some("secret"), Some("secret"))] {
        assert_eq!(greet(expected, given), Ok(vec![ESTABLISHED]));
    }
}

#[test]
fn any_other_token_is_refused() {
    for given in [None, Some(""), Some("secre"), Some("secret "), Some("Secret")] {
        assert_eq!(greet(Some("secret"), given), Err(Code::Unauthenticated));
    }
}

#[test]
fn a_newer_caller_is_met_at_the_newest_common_version() {
    assert_eq!(offer(MIN_VERSION, MAX_VERSION + 5), Ok(vec![ESTABLISHED]));
}

#[test]
fn no_common_version_is_unsupported() {
    assert_eq!(offer(MAX_VERSION + 1, MAX_VERSION + 5), Err(Code::Unsupported));
    assert_eq!(offer(0, MIN_VERSION - 1), Err(Code::Unsupported));
    let welcome = encoded(0, false, Welcome { version: MAX_VERSION + 1 });
    assert_eq!(events(&mut Mux::caller(None).unwrap(), &welcome).unwrap_err().code, Code::Unsupported);
}

#[test]
fn calls_may_follow_the_greeting_without_waiting() {
    let mut caller = Mux::caller(None).unwrap();
    let call = caller.open(request()).unwrap();
    let heard = deliver(&mut caller, &mut Mux::callee(None));
    let cost = u32::try_from(encoded(call, false, request()).len() - 4).unwrap();
    assert_eq!(heard, Ok(vec![ESTABLISHED, Event::Opened { call, request: request(), project: None, cost }]));
}

#[test]
fn a_call_before_the_greeting_is_refused() {
    let heard = events(&mut Mux::callee(None), &encoded(1, false, request()));
    assert_eq!(heard.unwrap_err().code, Code::Protocol);
}

#[test]
fn a_second_greeting_is_refused() {
    let heard = deliver(&mut Mux::caller(None).unwrap(), &mut connected().1);
    assert_eq!(heard.unwrap_err().code, Code::Protocol);
}

#[test]
fn only_a_greeted_peer_may_announce_a_large_frame() {
    let prefix = u32::try_from(MAX_HANDSHAKE_BYTES + 1).unwrap().to_le_bytes();
    assert_eq!(events(&mut Mux::callee(None), &prefix).unwrap_err().code, Code::Protocol);
    assert_eq!(events(&mut connected().1, &prefix), Ok(Vec::new()));
}
