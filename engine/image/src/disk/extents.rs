//! The merged index: which level of the chain has the last word on each byte of the disk.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Error, Layer, MAX_EXTENTS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Source {
    /// The top is the level after the last layer, so sealing it changes no extent.
    pub level: usize,
    /// The offset in that level's file, or `None` for zeros.
    pub at: Option<u64>,
}

impl Source {
    fn skip(self, bytes: u64) -> Self {
        Self { at: self.at.map(|at| at + bytes), ..self }
    }
}

/// Bytes of the disk that have one source, or none.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub start: u64,
    pub bytes: usize,
    pub source: Option<Source>,
}

impl Run {
    pub fn range(self) -> Range<u64> {
        self.start..self.start + self.bytes as u64
    }
}

/// Maps each extent's start to its end and source. None overlap, and none continues the one before it.
#[derive(Debug, Default)]
pub(super) struct Extents(BTreeMap<u64, (u64, Source)>);

impl Extents {
    pub fn of<'a>(layers: impl IntoIterator<Item = &'a Layer>) -> Result<Self, Error> {
        let mut extents = Self::default();
        for (level, layer) in layers.into_iter().enumerate() {
            for entry in &layer.index.entries {
                extents.set(entry.range.clone(), Source { level, at: entry.at })?;
            }
        }
        Ok(extents)
    }

    /// Where the run that holds `offset` ends, and the source of that byte if any level has it.
    pub fn find(&self, offset: u64) -> (u64, Option<Source>) {
        match self.0.range(..=offset).next_back() {
            Some((start, &(end, source))) if offset < end => (end, Some(source.skip(offset - start))),
            _ => (self.0.range(offset..).next().map_or(u64::MAX, |(&start, _)| start), None),
        }
    }

    /// All of `range`, which must fit in memory. It searches twice at most, however many runs there are.
    pub fn runs(&self, mut range: Range<u64>) -> impl Iterator<Item = Run> {
        let mut later = None;
        let mut is_first = true;
        std::iter::from_fn(move || {
            let start = Some(range.start).filter(|_| !range.is_empty())?;
            let (end, source) = if std::mem::take(&mut is_first) {
                self.find(start)
            } else {
                let later = later.get_or_insert_with(|| self.0.range(start..).peekable());
                match later.next_if(|(next, _)| **next == start) {
                    Some((_, &(end, source))) => (end, Some(source)),
                    None => (later.peek().map_or(u64::MAX, |(next, _)| **next), None),
                }
            };
            range.start = end.min(range.end);
            Some(Run {
                start,
                bytes: usize::try_from(range.start - start).expect("it fits in memory"),
                source,
            })
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = (Range<u64>, Source)> {
        self.0.iter().map(|(&start, &(end, source))| (start..end, source))
    }

    pub fn at_level(&self, level: usize) -> impl Iterator<Item = (Range<u64>, Option<u64>)> {
        self.iter().filter(move |(_, source)| source.level == level).map(|(range, source)| (range, source.at))
    }

    pub fn set(&mut self, range: Range<u64>, source: Source) -> Result<(), Error> {
        if range.is_empty() {
            return Ok(());
        }
        if self.0.len() + 2 > MAX_EXTENTS {
            return Err(Error::Scattered);
        }
        self.split(range.start);
        self.split(range.end);
        self.0.extract_if(range.clone(), |_, _| true).for_each(drop);
        self.0.insert(range.start, (range.end, source));
        self.join(range.end);
        self.join(range.start);
        Ok(())
    }

    fn split(&mut self, offset: u64) {
        if let Some((start, (end, source))) = self.0.range_mut(..offset).next_back()
            && offset < *end
        {
            let rest = (std::mem::replace(end, offset), source.skip(offset - start));
            self.0.insert(offset, rest);
        }
    }

    fn join(&mut self, offset: u64) {
        if let Some(&(next_end, next)) = self.0.get(&offset)
            && let Some((start, (end, source))) = self.0.range_mut(..offset).next_back()
            && *end == offset
            && source.skip(offset - start) == next
        {
            *end = next_end;
            self.0.remove(&offset);
        }
    }
}
