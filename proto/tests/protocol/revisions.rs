use dsec_proto::Body;
use dsec_proto::message::{Action, Create, Exec, FnCall, Revised, RevisedWork, StartJob};
use dsec_proto::mux::Event;

use crate::support::{connected, decode, encoded, events};

/// What is on the wire for `request`, and what its callee is given.
fn send(request: &Body) -> (Body, Body) {
    let (mut caller, mut callee) = connected();
    caller.open(request.clone()).unwrap();
    let bytes = caller.take_outgoing();
    (decode([&bytes[..]]).unwrap().remove(0).body, opened(events(&mut callee, &bytes).unwrap()))
}

fn opened(mut events: Vec<Event>) -> Body {
    match events.remove(0) {
        Event::Opened { request, .. } => request,
        other => panic!("{other:?}"),
    }
}

#[test]
fn only_a_command_with_a_later_field_has_a_message_that_an_older_callee_lacks() {
    let plain = Body::from(Exec::default());
    assert_eq!(send(&plain), (plain.clone(), plain));

    let merged = Exec { merge_output: true, ..Exec::default() };
    let waits = Exec { action: Action::Wait, ..Exec::default() };
    for request in [merged.clone().into(), waits.into(), StartJob { command: merged.into() }.into()] {
        let (sent, given) = send(&request);
        assert_eq!((sent.name(), given), ("Revised", request));
    }
}

#[test]
fn a_revision_from_the_future_is_an_unknown_message() {
    let request = Revised { revision: Exec::REVISION + 1, ..Revised::default() };
    assert_eq!(opened(events(&mut connected().1, &encoded(1, false, request)).unwrap()), Body::NONE);
}

#[test]
fn work_that_needs_a_gpu_or_a_real_root_has_a_message_that_an_older_callee_lacks() {
    for plain in [Body::from(Create::default()), FnCall::default().into()] {
        assert_eq!(send(&plain), (plain.clone(), plain));
    }
    for request in [
        Create { gpus: 1, ..Create::default() }.into(),
        Create { privileged: true, ..Create::default() }.into(),
        FnCall { gpus: 1, ..FnCall::default() }.into(),
    ] {
        let (sent, given) = send(&request);
        assert_eq!((sent.name(), given), ("RevisedWork", request));
    }
    let request = RevisedWork { revision: u32::MAX, sandbox: Some(Box::default()), call: None };
    assert_eq!(opened(events(&mut connected().1, &encoded(1, false, request)).unwrap()), Body::NONE);
}
