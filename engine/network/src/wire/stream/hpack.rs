//! As much of HPACK (RFC 7541) as finds a block's host.
//!
//! No other value is decoded or kept, so a block costs time in proportion to its size, whatever it would expand to.

use std::collections::VecDeque;
use std::sync::Arc;

use httlib_huffman::DecoderSpeed;

use super::step::authority;

const STATIC_ENTRIES: usize = 61;

/// Four times as many as fit in a table of the usual size. Entries are numbered from the newest, so it does no harm
/// to keep some that the server has dropped.
const MAX_ENTRIES: usize = 512;

#[derive(Clone, Debug)]
pub enum Field {
    /// `:authority` or `host`.
    Host(Arc<str>),
    /// Any other that begins with a colon. Only a request has them.
    Pseudo,
    Other,
}

#[derive(Debug, Default)]
pub struct Decoder {
    entries: VecDeque<Field>,
}

impl Decoder {
    pub fn decode(&mut self, mut block: &[u8]) -> Option<Vec<Field>> {
        let mut fields = Vec::new();
        while let Some(&first) = block.first() {
            match first {
                0x80.. => fields.push(self.entry(integer(&mut block, 7)?)?),
                0x40.. => {
                    let field = self.literal(&mut block, 6)?;
                    self.entries.truncate(MAX_ENTRIES - 1);
                    self.entries.push_front(field.clone());
                    fields.push(field);
                }
                0x20.. => _ = integer(&mut block, 5)?,
                _ => fields.push(self.literal(&mut block, 4)?),
            }
        }
        Some(fields)
    }

    fn entry(&self, index: usize) -> Option<Field> {
        match index {
            0 => None,
            1 | 38 => Some(Field::Host("".into())),
            2..=14 => Some(Field::Pseudo),
            15..=STATIC_ENTRIES => Some(Field::Other),
            _ => self.entries.get(index - STATIC_ENTRIES - 1).cloned(),
        }
    }

    fn literal(&self, block: &mut &[u8], prefix_bits: u32) -> Option<Field> {
        let named = match integer(block, prefix_bits)? {
            0 => match &Text::read(block)?.decode()?.to_ascii_lowercase()[..] {
                b":authority" | b"host" => Field::Host("".into()),
                [b':', ..] => Field::Pseudo,
                _ => Field::Other,
            },
            index => self.entry(index)?,
        };
        let value = Text::read(block)?;
        Some(if let Field::Host(_) = named {
            Field::Host(authority(&value.decode()?).0.into())
        } else {
            named
        })
    }
}

struct Text<'a> {
    bytes: &'a [u8],
    is_huffman: bool,
}

impl<'a> Text<'a> {
    fn read(block: &mut &'a [u8]) -> Option<Self> {
        let (is_huffman, length) = (*block.first()? >= 0x80, integer(block, 7)?);
        Some(Self { bytes: block.split_off(..length)?, is_huffman })
    }

    fn decode(&self) -> Option<Vec<u8>> {
        if !self.is_huffman {
            return Some(self.bytes.to_vec());
        }
        let mut text = Vec::new();
        httlib_huffman::decode(self.bytes, &mut text, DecoderSpeed::FourBits).ok().map(|()| text)
    }
}

/// It begins in the low bits of a byte. If those are all set, it goes on in sevens.
fn integer(block: &mut &[u8], prefix_bits: u32) -> Option<usize> {
    let full = (1 << prefix_bits) - 1;
    let mut value = usize::from(*block.split_off_first()?) & full;
    if value < full {
        return Some(value);
    }
    for shift in [0, 7, 14, 21, 28] {
        let byte = usize::from(*block.split_off_first()?);
        value += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
