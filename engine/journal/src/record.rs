//! A record is one frame of the journal's schema.

use std::sync::Arc;

use dsec_proto::frame::{self, Decoder, Frame};
use dsec_proto::journal::Body;
use dsec_proto::limits::MAX_FRAME_BYTES;
use dsec_proto::{Fault, Result};

/// Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record(pub(crate) Arc<[u8]>);

impl Record {
    pub fn new(body: impl Into<Body>) -> Result<Self> {
        Self::keeping(body.into()).map(|(record, _)| record)
    }

    /// Also gives the message back.
    pub fn keeping(body: Body) -> Result<(Self, Body)> {
        let (frame, mut bytes) = (Frame::<Body>::new(0, false, body), Vec::new());
        frame::encode(&frame, &mut bytes)?;
        Ok((Self(bytes.into()), frame.body))
    }

    /// For one that has come from another node or from the store. [`Self::body`] checks it.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn body(&self) -> Result<Body> {
        let mut decoder = Decoder::default();
        decoder.feed(&self.0);
        let frame = decoder.next(MAX_FRAME_BYTES)?;
        frame.map(|(frame, _)| frame.body).ok_or_else(|| Fault::internal("a record is cut short"))
    }

    /// For a record that is known to hold a `T`.
    pub(crate) fn read<T: TryFrom<Body, Error = Fault>>(&self) -> T {
        self.body().and_then(T::try_from).expect("it was read or made as one")
    }

    pub fn size_bytes(&self) -> u64 {
        self.0.len() as u64
    }
}
