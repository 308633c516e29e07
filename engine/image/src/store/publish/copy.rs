//! Copies one store into another, while both are in use.

use std::os::unix::fs::FileExt;
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use super::draft::Draft;
use super::notes::CONVERTED;
use crate::blob::Blob;
use crate::error::IoResultExt;
use crate::objects::{IMAGES, Object, Temp, layer_key};
use crate::store::lease::Leases;
use crate::store::uses::Reports;
use crate::store::{Listed, MAX_RECORD_BYTES, Store};
use crate::{Digest, Error, Image, ImageId, Layer, parallel, record};

const RECORDS_AT_ONCE: usize = 4;
const PIECE_BYTES: usize = 8 << 20;

/// What a copy wrote. What was there already does not count.
#[derive(Debug, Default)]
pub struct Copied {
    /// Of images, compositions and checkpoints.
    pub records: u64,
    pub layers: u64,
    pub stored_bytes: u64,
    /// The keys of records that were not copied, because the destination's are newer.
    pub kept: Vec<String>,
    /// The keys of records that are damaged or have a damaged layer.
    pub damaged: Vec<(String, Error)>,
}

/// What the destination has under a record's key.
#[derive(PartialEq)]
enum Present {
    Nothing,
    NoNewer(Vec<u8>),
    Newer,
}

struct Transfer<'a> {
    from: &'a Store,
    to: &'a Store,
    /// Of the source.
    reports: Reports,
    leases: Leases,
    counted: Mutex<Copied>,
    /// Images share their lower layers, so those who want one take turns, and the first copies it.
    turns: [Mutex<()>; 256],
}

impl Store {
    /// Copies every project's records and their layers, verifying each. It deletes nothing, and may be run again.
    ///
    /// A record follows its layers, so the destination never has a part of an image.
    pub fn copy_to(&self, destination: &Store) -> Result<Copied, Error> {
        let turns = std::array::from_fn(|_| Mutex::default());
        let copy = Transfer {
            from: self,
            to: destination,
            reports: self.reports(SystemTime::now())?,
            leases: self.leases(SystemTime::now())?,
            counted: Mutex::default(),
            turns,
        };
        let records = self.keys_by_project(IMAGES)?.into_iter().filter(|key| key.ends_with(".json"));
        parallel::try_map(RECORDS_AT_ONCE, records, |key| match copy.record(&key) {
            // One bad image does not keep the others back.
            Err(error @ (Error::Corrupt { .. } | Error::LayerNotFound(_))) => {
                if self.objects.exists(&key)? {
                    copy.count(|copied| copied.damaged.push((key, error)));
                }
                Ok(())
            }
            outcome => outcome,
        })?;
        destination.for_each(self.keys_by_project(CONVERTED)?, |key| {
            let Some(note) = self.objects.get(&key, MAX_RECORD_BYTES)? else { return Ok(()) };
            destination.objects.put_new(&key, destination.stage_json(&note)?)
        })?;
        Ok(copy.counted.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Transfer<'_> {
    fn record(&self, key: &str) -> Result<(), Error> {
        let Some(json) = self.from.objects.get(key, MAX_RECORD_BYTES)? else { return Ok(()) };
        let image: Image = record::decode(&json, &self.from.objects.locate(key))?;
        let draft = Draft::new(self.to);
        if self.look_at_destination(key, &image)? != Present::Newer {
            image.layers.iter().try_for_each(|layer| self.layer(&draft, layer))?;
            // That may have taken minutes, in which a node may have given the name to another image.
            match self.look_at_destination(key, &image)? {
                Present::Nothing => self.to.objects.put_new(key, self.to.stage_json(&json)?)?,
                Present::NoNewer(other) if other != json => {
                    self.to.objects.put(key, self.to.stage_json(&json)?)?
                }
                _ => return self.last_use(key),
            }
            self.count(|copied| copied.records += 1);
            self.last_use(key)?;
        }
        Ok(())
    }

    /// Or an image would expire as if it had never been used.
    fn last_use(&self, key: &str) -> Result<(), Error> {
        let Some(id) = ImageId::of_key(key) else { return Ok(()) };
        let Some(Listed { image, usage, .. }) = self.from.examine(&id, &self.reports, &self.leases)? else {
            return Ok(());
        };
        usage.last.map_or(Ok(()), |last| self.to.note_last_use(&id, last))?;
        image.expires(usage.last).map_or(Ok(()), |due| self.to.schedule(&id, due))
    }

    fn look_at_destination(&self, key: &str, image: &Image) -> Result<Present, Error> {
        let Some(json) = self.to.objects.get(key, MAX_RECORD_BYTES)? else { return Ok(Present::Nothing) };
        if record::decode::<Image>(&json, &self.to.objects.locate(key))?.created_unix_s > image.created_unix_s
        {
            self.count(|copied| copied.kept.push(key.to_owned()));
            return Ok(Present::Newer);
        }
        Ok(Present::NoNewer(json))
    }

    fn layer(&self, draft: &Draft, layer: &Layer) -> Result<(), Error> {
        let digest = &layer.digest;
        let _turn =
            self.turns[usize::from(digest.0.as_bytes()[0])].lock().unwrap_or_else(PoisonError::into_inner);
        match draft.claim_and_open(digest) {
            Err(Error::LayerNotFound(_) | Error::Corrupt { .. }) => {}
            present => return present.map(drop),
        }
        let file = draft.temp("blob")?;
        let stored_bytes = self.download(digest, &file)?;
        draft.add(file, layer.clone())?;
        self.count(|copied| {
            copied.layers += 1;
            copied.stored_bytes += stored_bytes;
        });
        self.from.profile(digest).map_or(Ok(()), |chunks| self.to.save_profile(digest, &chunks))
    }

    fn download(&self, layer: &Digest, file: &Temp) -> Result<u64, Error> {
        let (blob, source) = (self.from.open_blob(layer)?, self.from.objects.locate(&layer_key(layer)));
        let (stored_bytes, (object, _)) = (blob.stored_bytes(), blob.into_parts());
        let mut buffer = vec![0; PIECE_BYTES];
        for offset in (0..stored_bytes).step_by(PIECE_BYTES) {
            let piece = &mut buffer
                [..usize::try_from(stored_bytes - offset).map_or(PIECE_BYTES, |left| left.min(PIECE_BYTES))];
            object.read_exact_at(piece, offset).during("read", &source)?;
            file.file().write_all_at(piece, offset).during("write", file.path())?;
        }
        let copy =
            Blob::open(Object::File(file.file().try_clone().during("open", file.path())?), source, layer)?;
        copy.read(0..copy.size_bytes(), |_, _| Ok(())).map(|()| stored_bytes)
    }

    fn count(&self, change: impl FnOnce(&mut Copied)) {
        change(&mut self.counted.lock().unwrap_or_else(PoisonError::into_inner));
    }
}
