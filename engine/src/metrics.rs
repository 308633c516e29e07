//! `Measure` and `ListUsage`.

use std::rc::Rc;

use dsec_proto::{Body, Call, Result};

use crate::shard::Shard;

pub async fn answer(_shard: &Rc<Shard>, _call: &Call, request: Body) -> Result<Body> {
    Err(request.unexpected())
}

pub async fn answer_for_shard(_shard: &Rc<Shard>, _call: &Call, request: Body) -> Result<Body> {
    Err(request.unexpected())
}
