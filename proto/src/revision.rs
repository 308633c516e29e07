//! Creates and function calls with options that an older callee must refuse, and not overlook.

use crate::message::{Body, RevisedWork};

/// The latest that this build knows.
const REVISION: u32 = 1;

pub fn wrap_work(request: Body) -> Body {
    let (sandbox, call) = match request {
        Body::Create(create) if create.privileged || create.gpus > 0 => (Some(create), None),
        Body::FnCall(call) if call.gpus > 0 => (None, Some(call)),
        plain => return plain,
    };
    RevisedWork { sandbox, call, revision: REVISION }.into()
}

pub fn unwrap_work(sent: Body) -> Body {
    let Body::RevisedWork(work) = sent else { return sent };
    match *work {
        RevisedWork { revision: ..=REVISION, sandbox: Some(create), .. } => Body::Create(create),
        RevisedWork { revision: ..=REVISION, call: Some(call), .. } => Body::FnCall(call),
        _ => Body::NONE,
    }
}
