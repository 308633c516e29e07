//! Layers' blobs, in a place that has no rename and no conditional delete.
//!
//! ```text
//! layers/<digest>.<copy>           a blob
//! layers/<digest>.<copy>.<mark>    condemns it:   pending ─┬─▶ restored ─▶ (mark deleted)
//!                                                          └─▶ purged ─▶ (blob deleted) ─▶ (mark deleted)
//! ```
//!
//! A mark leaves `pending` by a conditional write, so only one verdict is ever given, and anyone may carry it out.
//! No key is used twice, so a delete or a write that arrives late harms nothing. Nothing stays once a layer has gone.

use std::collections::HashSet;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use object_store::{PutMode, UpdateVersion};
use serde::{Deserialize, Serialize};

use super::client::{Client, Listed};
use crate::objects::{Condemned, LAYERS, Object, RemoteObject, Temp, layer_key, nonce};
use crate::{Digest, Error, record};

/// Read as a blob is opened. It holds the index of a layer of up to 700 MiB.
const TAIL_BYTES: u64 = 128 << 10;
const MAX_MARK_BYTES: u64 = 4096;

/// Ends the name of a copy that replaces the others. Its writer deletes those, so none of them may delete it.
const REPAIR: &str = "r";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "lowercase")]
enum Mark {
    Pending,
    Restored,
    /// A sweep whose answer was lost can tell its own verdict by this.
    Purged {
        by: String,
    },
}

#[derive(Clone, Debug)]
pub struct Layers(pub Arc<Client>);

/// What a list showed. Blobs are in the order of their names, and so roughly of their age.
struct Listing {
    blobs: Vec<Listed>,
    marks: Vec<String>,
}

impl Listing {
    fn uncondemned(self) -> impl Iterator<Item = Listed> {
        let condemned: HashSet<_> = self.marks.iter().map(|mark| blob_of(mark).to_owned()).collect();
        self.blobs.into_iter().filter(move |blob| !condemned.contains(&blob.name))
    }
}

impl Layers {
    pub fn all(&self) -> Result<Vec<Digest>, Error> {
        let mut layers: Vec<_> =
            self.list(None)?.uncondemned().filter_map(|blob| layer_of(&blob.name)).collect();
        layers.dedup();
        Ok(layers)
    }

    pub fn has(&self, layer: &Digest) -> Result<bool, Error> {
        Ok(self.blobs(layer)?.next().is_some())
    }

    /// A list is no snapshot: it may show a purged blob without its mark. The read that follows it would fail then.
    pub fn open(&self, layer: &Digest) -> Result<Option<Object>, Error> {
        let mut gone = None;
        // One that goes meanwhile may have been replaced.
        while let Some(blob) = self.blobs(layer)?.next().filter(|blob| Some(&blob.name) != gone.as_ref()) {
            if let Some(object) = self.open_blob(layer, &blob.name, blob.size_bytes)? {
                return Ok(Some(object));
            }
            gone = Some(blob.name);
        }
        Ok(None)
    }

    pub fn add(&self, layer: &Digest, blob: Temp) -> Result<Option<Temp>, Error> {
        // A condemned one may have readers, and is as good as a new one.
        if self.take_back(layer)? {
            return Ok(Some(blob));
        }
        let own = self.upload(layer, &blob, "")?;
        // Of nodes that added the layer at once, each yields to the lowest name. The claim keeps that one.
        let mut blobs = self.blobs(layer)?;
        match blobs.next() {
            Some(first) if first.name < own => self.0.delete(&key(&own)).map(|()| Some(blob)),
            // One that began later may have ended sooner, and not seen this. Its readers go on in a twin.
            Some(first) if first.name == own => {
                let mut twins =
                    blobs.filter(|it| it.size_bytes == first.size_bytes && !it.name.ends_with(REPAIR));
                twins.try_for_each(|twin| self.0.delete(&key(&twin.name))).map(|()| None)
            }
            _ => Ok(None),
        }
    }

    pub fn replace(&self, layer: &Digest, blob: &Temp) -> Result<(), Error> {
        let older = self.list(Some(layer))?.blobs;
        self.upload(layer, blob, REPAIR)?;
        older.iter().try_for_each(|blob| self.0.delete(&key(&blob.name)))
    }

    pub fn condemn(&self, layer: &Digest) -> Result<(), Error> {
        self.blobs(layer)?.try_for_each(|blob| {
            // Each try has a name of its own, or one that was held up could bring back a mark after its verdict.
            let mark = async || {
                let name = format!("{}.{}", blob.name, nonce());
                self.0.put_once(&key(&name), record::encode(&Mark::Pending).into(), PutMode::Overwrite).await
            };
            self.0.repeat("condemn", &key(&blob.name), mark).map(drop)
        })
    }

    pub fn condemned(&self, layer: Option<&Digest>) -> Result<Vec<Condemned>, Error> {
        let marks = self.list(layer)?.marks.into_iter();
        Ok(marks.filter_map(|id| Some(Condemned { layer: layer_of(&id)?, id })).collect())
    }

    pub fn open_condemned(&self, Condemned { layer, id }: &Condemned) -> Result<Option<Object>, Error> {
        if let Some((Mark::Purged { .. }, _)) = self.read_mark(id)? {
            return Ok(None);
        }
        let blob = blob_of(id);
        self.0.size_bytes(&key(blob))?.map_or(Ok(None), |size_bytes| self.open_blob(layer, blob, size_bytes))
    }

    pub fn restore(&self, blob: &Condemned) -> Result<(), Error> {
        self.decide(&blob.id, &Mark::Restored).map(drop)
    }

    pub fn purge(&self, blob: &Condemned) -> Result<Option<u64>, Error> {
        let size_bytes = self.0.size_bytes(&key(blob_of(&blob.id)))?;
        self.decide(&blob.id, &Mark::Purged { by: nonce() }).map(|is_ours| size_bytes.filter(|_| is_ours))
    }

    /// Gives the verdict `wanted` unless there is one, and carries out whichever stands. Says whether that is `wanted`.
    fn decide(&self, mark: &str, wanted: &Mark) -> Result<bool, Error> {
        let verdict = loop {
            match self.read_mark(mark)? {
                None => return Ok(false),
                Some((Mark::Pending, version)) => {
                    if self.0.put(&key(mark), record::encode(wanted).into(), PutMode::Update(version))? {
                        break wanted.clone();
                    }
                }
                Some((verdict, _)) => break verdict,
            }
        };
        if verdict != Mark::Restored {
            self.0.delete(&key(blob_of(mark)))?;
        }
        self.0.delete(&key(mark)).map(|()| verdict == *wanted)
    }

    /// Says whether the layer has a blob after that.
    fn take_back(&self, layer: &Digest) -> Result<bool, Error> {
        let Listing { blobs, marks } = self.list(Some(layer))?;
        marks.iter().try_for_each(|mark| self.decide(mark, &Mark::Restored).map(drop))?;
        if marks.is_empty() { Ok(!blobs.is_empty()) } else { self.has(layer) }
    }

    fn read_mark(&self, mark: &str) -> Result<Option<(Mark, UpdateVersion)>, Error> {
        let key = key(mark);
        let decode =
            |(json, version): (Vec<u8>, _)| Ok((record::decode(&json, &self.0.locate(&key))?, version));
        self.0.get(&key, MAX_MARK_BYTES)?.map(decode).transpose()
    }

    fn upload(&self, layer: &Digest, blob: &Temp, suffix: &str) -> Result<String, Error> {
        let name = format!(
            "{layer}.{:012x}{}{suffix}",
            UNIX_EPOCH.elapsed().unwrap_or_default().as_millis(),
            nonce()
        );
        self.0.upload(&key(&name), blob).map(|()| name)
    }

    fn open_blob(&self, layer: &Digest, name: &str, size_bytes: u64) -> Result<Option<Object>, Error> {
        // No range is valid in an empty object.
        let range = size_bytes.saturating_sub(TAIL_BYTES)..size_bytes;
        let tail = if range.is_empty() { Some(Bytes::new()) } else { self.0.get_range(&key(name), range)? };
        let (layers, layer, name) = (self.clone(), *layer, Mutex::new(name.to_owned()));
        Ok(tail.map(|tail| Object::Remote(Arc::new(Reader { layers, layer, name, size_bytes, tail }))))
    }

    fn blobs(&self, layer: &Digest) -> Result<impl Iterator<Item = Listed>, Error> {
        Ok(self.list(Some(layer))?.uncondemned())
    }

    fn list(&self, layer: Option<&Digest>) -> Result<Listing, Error> {
        let mut objects = self.0.list(LAYERS, &layer.map(Digest::to_string).unwrap_or_default())?.objects;
        objects.sort_by(|a, b| a.name.cmp(&b.name));
        let (blobs, marks): (_, Vec<_>) =
            objects.into_iter().partition(|it| it.name.matches('.').count() < 2);
        Ok(Listing { blobs, marks: marks.into_iter().map(|mark| mark.name).collect() })
    }
}

#[derive(Debug)]
struct Reader {
    layers: Layers,
    layer: Digest,
    /// If this copy yields to another or is repaired, reads go on in that one. Every chunk is verified anyway.
    name: Mutex<String>,
    size_bytes: u64,
    tail: Bytes,
}

impl RemoteObject for Reader {
    fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let end = offset.checked_add(buffer.len() as u64).filter(|end| *end <= self.size_bytes);
        let range = offset..end.ok_or(io::ErrorKind::UnexpectedEof)?;
        let to_end = usize::try_from(self.size_bytes - offset).unwrap_or(usize::MAX);
        let bytes = match self.tail.len().checked_sub(to_end) {
            _ if buffer.is_empty() => return Ok(()),
            Some(start) => self.tail.slice(start..),
            None => self.fetch(range).map_err(io::Error::other)?,
        };
        io::Read::read_exact(&mut &bytes[..], buffer)
    }
}

impl Reader {
    fn fetch(&self, range: std::ops::Range<u64>) -> Result<Bytes, Error> {
        let current = || self.name.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            let name = current().clone();
            if let Some(bytes) = self.layers.0.get_range(&key(&name), range.clone())? {
                return Ok(bytes);
            }
            let is_twin = |blob: &Listed| blob.size_bytes == self.size_bytes && blob.name != name;
            let twin = self.layers.list(Some(&self.layer))?.blobs.into_iter().find(is_twin);
            let gone = || Error::Io {
                action: "read",
                path: self.layers.0.locate(&layer_key(&self.layer)),
                cause: io::ErrorKind::NotFound.into(),
            };
            *current() = twin.ok_or_else(gone)?.name;
        }
    }
}

fn key(name: &str) -> String {
    format!("{LAYERS}/{name}")
}

fn layer_of(name: &str) -> Option<Digest> {
    name.split_once('.')?.0.parse().ok()
}

fn blob_of(mark: &str) -> &str {
    mark.rsplit_once('.').map_or(mark, |(blob, _)| blob)
}
