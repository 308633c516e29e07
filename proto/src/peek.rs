//! Where a frame of the public API ends and where it goes, without the cost of decoding it. Whoever gets it verifies it.

use crate::SandboxId;
use crate::mux::CallId;

const PREFIX_BYTES: usize = size_of::<u32>();

/// The places of fields in `Frame` and in `Exec`, and the tag of that in `Body`. None can change within a version.
const CALL: usize = 0;
const LAST: usize = 1;
const BODY_TAG: usize = 2;
const BODY: usize = 3;
const SANDBOX: usize = 0;
const EXEC_TAG: u8 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub call: CallId,
    pub last: bool,
}

/// The length of the frame that `bytes` begin with, with its prefix, and without.
pub fn lengths(bytes: &[u8]) -> Option<(usize, usize)> {
    let length = u32::from_le_bytes(*bytes.first_chunk()?) as usize;
    Some((PREFIX_BYTES + length, length))
}

/// Of a whole frame, unless that is malformed.
pub fn header(frame: &[u8]) -> Option<Header> {
    let root = Place::root(frame)?;
    let call = root.field(CALL)?.map_or(Some([0; 8]), Place::read)?;
    let last = root.field(LAST)?.map_or(Some([0]), Place::read)?;
    Some(Header { call: u64::from_le_bytes(call), last: last != [0] })
}

/// If the frame is a command, as most that open a call are.
pub fn commands_sandbox(frame: &[u8]) -> Option<SandboxId> {
    let root = Place::root(frame)
        .filter(|root| root.field(BODY_TAG).flatten().and_then(Place::read) == Some([EXEC_TAG]))?;
    let Place { bytes, at } = root.field(BODY)??.follow()?.field(SANDBOX)??.follow()?;
    let (length, text) = bytes.get(at..)?.split_first_chunk()?;
    str::from_utf8(text.get(..u32::from_le_bytes(*length) as usize)?).ok()?.parse().ok()
}

/// In unverified FlatBuffers. Whatever leads outside them gives `None`.
#[derive(Clone, Copy)]
struct Place<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Place<'a> {
    fn root(frame: &'a [u8]) -> Option<Self> {
        Self { bytes: frame.get(PREFIX_BYTES..)?, at: 0 }.follow()
    }

    fn read<const N: usize>(self) -> Option<[u8; N]> {
        self.bytes.get(self.at..)?.first_chunk().copied()
    }

    fn follow(self) -> Option<Self> {
        Some(Self { at: self.at + u32::from_le_bytes(self.read()?) as usize, ..self })
    }

    /// Of the table that is here. The inner `None` is for a field that is left out.
    fn field(self, index: usize) -> Option<Option<Self>> {
        let vtable = self.at.checked_add_signed(-(i32::from_le_bytes(self.read()?) as isize))?;
        let entry =
            |slot| Self { at: vtable + slot, ..self }.read().map(|it| usize::from(u16::from_le_bytes(it)));
        // A vtable begins with its own length and its table's.
        let slot = 4 + 2 * index;
        let offset = if slot < entry(0)? { entry(slot)? } else { 0 };
        Some((offset > 0).then_some(Self { at: self.at + offset, ..self }))
    }
}

#[cfg(test)]
mod tests {
    use crate::Body;
    use crate::frame::{self, Decoder, Frame};
    use crate::message::Exec;

    use super::*;

    #[test]
    fn it_agrees_with_the_decoder_on_every_frame_that_the_decoder_takes() {
        let id = SandboxId::new([1; 10], 2, 3);
        let exec = Exec { sandbox: id.to_string(), ..Exec::default() };
        for (call, last) in [(0, false), (0, true), (7, false), (u64::MAX, true)] {
            let mut whole = Vec::new();
            frame::encode(&Frame::<Body>::new(call, last, exec.clone()), &mut whole).unwrap();
            assert_eq!(lengths(&whole).unwrap().0, whole.len());
            assert_eq!(commands_sandbox(&whole), Some(id));
            assert_eq!(header(&whole), Some(Header { call, last }));
            for (place, byte) in
                (PREFIX_BYTES..whole.len()).flat_map(|at| (0..=255).map(move |byte| (at, byte)))
            {
                let (mut damaged, mut decoder) = (whole.clone(), Decoder::default());
                damaged[place] = byte;
                decoder.feed(&damaged);
                let (peeked, sandbox) = (header(&damaged), commands_sandbox(&damaged));
                if let Ok(Some((Frame { call, last, body, .. }, _))) = decoder.next::<Body>(usize::MAX) {
                    assert_eq!(peeked, Some(Header { call, last }));
                    assert_eq!(sandbox, body.as_exec().and_then(|exec| exec.sandbox.parse().ok()));
                }
            }
        }
    }
}
