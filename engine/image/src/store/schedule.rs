//! When to look next at each name that expires, so that finding those that are due takes one list.
//!
//! An entry is a hint. It follows its record, and each sweep adds those that are missing and deletes the strays.

use std::collections::HashSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::Store;
use crate::name::ImageId;
use crate::objects::IMAGES;
use crate::{Error, Image, record};

const EXPIRING: &str = "expiring";

pub(super) struct Entry {
    pub key: String,
    pub due: SystemTime,
}

impl Store {
    pub(super) fn schedule(&self, id: &ImageId, due: SystemTime) -> Result<(), Error> {
        let since_epoch = due.duration_since(UNIX_EPOCH).unwrap_or_default();
        let due_unix_s = since_epoch.as_secs() + u64::from(since_epoch.subsec_nanos() > 0);
        let key = format!("{EXPIRING}/{due_unix_s}.{}", hash(&id.key(IMAGES)));
        self.objects.put_heartbeat(&key, &record::encode(id))
    }

    pub(super) fn scheduled(&self) -> Result<Vec<Entry>, Error> {
        let entry = |name: String| {
            let due = UNIX_EPOCH.checked_add(Duration::from_secs(name.split_once('.')?.0.parse().ok()?))?;
            Some(Entry { key: format!("{EXPIRING}/{name}"), due })
        };
        Ok(self.objects.list(EXPIRING)?.into_iter().filter_map(entry).collect())
    }

    /// `entries` were listed before the records were read. `expiring` has the keys of those that expire, and when.
    pub(super) fn mend_schedule(
        &self,
        entries: &[Entry],
        expiring: &[(&str, SystemTime)],
    ) -> Result<(), Error> {
        let wanted = HashSet::<String>::from_iter(expiring.iter().map(|(key, _)| hash(key)));
        self.for_each(entries.iter().filter(|entry| !wanted.contains(entry.hash())), |entry| {
            let id = self.read_hint::<ImageId>(&entry.key)?;
            self.objects.delete(&entry.key)?;
            // The name may have been published since, with an entry of the same key.
            let Some(id) = id else { return Ok(()) };
            let due = self.read_hint::<Image>(&id.key(IMAGES))?.and_then(|image| image.expires(None));
            due.map_or(Ok(()), |due| self.schedule(&id, due))
        })?;
        let present = HashSet::<&str>::from_iter(entries.iter().map(Entry::hash));
        let missing = expiring.iter().filter(|(key, _)| !present.contains(hash(key).as_str()));
        let missing = missing.filter_map(|(key, due)| Some((ImageId::of_key(key)?, *due)));
        self.for_each(missing, |(id, due)| self.schedule(&id, due)).map(drop)
    }
}

impl Entry {
    fn hash(&self) -> &str {
        self.key.rsplit('.').next().unwrap_or_default()
    }
}

fn hash(record_key: &str) -> String {
    blake3::hash(record_key.as_bytes()).to_hex()[..32].to_owned()
}
