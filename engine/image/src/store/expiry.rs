//! Which names go: those that have outlived their time to live, and those that a user prunes.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime};

use super::schedule::Entry;
use super::uses::Listed;
use super::{Collected, Store};
use crate::{Digest, Error, ImageId};

/// What one look at the schedule did.
#[derive(Debug, Default)]
pub struct Expired {
    pub names: Vec<ImageId>,
    pub collected: Collected,
    /// Whether any name was due, although it may have been used since.
    pub any_was_due: bool,
    pub next_due: Option<SystemTime>,
}

/// Which unused images to prune. An image must pass every part. With none, it must have expired.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Since its last use, or since it was made if it has had none.
    pub unused_for: Option<Duration>,
    pub prefix: Option<String>,
    pub labels: Vec<(String, String)>,
}

/// What to do about an entry that is due.
enum Verdict {
    Remove(ImageId),
    Later(SystemTime),
    /// The name has gone or no longer expires, or the entry is damaged.
    Sweep,
}

impl Listed {
    fn has_expired(&self, now: SystemTime) -> bool {
        self.image.expires(self.usage.last).is_some_and(|due| due <= now)
    }
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.unused_for.is_none() && self.prefix.is_none() && self.labels.is_empty()
    }

    fn passes(&self, found: &Listed, now: SystemTime) -> bool {
        let Listed { image, usage, is_shared } = found;
        let unused_for = now.duration_since(usage.last.unwrap_or(image.created())).unwrap_or_default();
        // A temporary name may be all that keeps a step of a build that is under way.
        let must_have_expired = self.is_empty() || image.is_temporary();
        !(*is_shared || usage.is_in_use)
            && (!must_have_expired || found.has_expired(now))
            && self.unused_for.is_none_or(|least| unused_for >= least)
            && self.prefix.as_ref().is_none_or(|prefix| image.name.starts_with(prefix))
            && self.labels.iter().all(|(name, value)| image.config.labels.get(name) == Some(value))
    }
}

impl Store {
    /// Removes the names that have expired, and frees their layers. If none is due, this takes one list.
    pub fn expire(&self, now: SystemTime) -> Result<Expired, Error> {
        let (due, later): (Vec<_>, Vec<_>) = self.scheduled()?.into_iter().partition(|it| it.due <= now);
        let next_due = later.iter().map(|entry| entry.due).min();
        let mut expired = Expired { any_was_due: !due.is_empty(), next_due, ..Expired::default() };
        // Another node that is at work will most likely do all of it.
        if due.is_empty() || !self.removals()?.is_empty() {
            return Ok(expired);
        }
        let (reports, leases) = (self.reports(now)?, self.leases(now)?);
        let judge = |entry: &Entry| {
            let Some(id) = self.read_hint::<ImageId>(&entry.key)? else {
                return self.objects.delete(&entry.key).map(|()| Verdict::Sweep);
            };
            let Some(Listed { image, usage, .. }) = self.examine(&id, &reports, &leases)? else {
                return Ok(Verdict::Sweep);
            };
            match image.expires(if usage.is_in_use { Some(now) } else { usage.last }) {
                Some(due) if due <= now => Ok(Verdict::Remove(id)),
                Some(due) => match self.schedule(&id, due) {
                    // The entry stays, and the other names make room.
                    Err(Error::DiskFull { .. }) => Ok(Verdict::Later(due)),
                    moved => {
                        moved.and_then(|()| self.objects.delete(&entry.key)).map(|()| Verdict::Later(due))
                    }
                },
                None => Ok(Verdict::Sweep),
            }
        };
        let mut needs_sweep = false;
        for verdict in self.for_each(&due, judge)? {
            match verdict {
                Verdict::Remove(id) => expired.names.push(id),
                Verdict::Later(due) => {
                    expired.next_due = Some(expired.next_due.map_or(due, |it| it.min(due)))
                }
                Verdict::Sweep => needs_sweep = true,
            }
        }
        expired.names.sort();
        expired.names.dedup();
        let removed = self.remove_unused(&expired.names, now, |found| found.has_expired(now))?;
        expired.names = removed.into_iter().map(|(id, _)| id).collect();
        if needs_sweep || !expired.names.is_empty() {
            expired.collected = self.free_unnamed(now)?;
        }
        Ok(expired)
    }

    /// Sweeps if any of the [unnamed layers](Self::unnamed_layers) has lost its last lease.
    pub fn free_given_up(&self, unnamed: &HashSet<Digest>, now: SystemTime) -> Result<Collected, Error> {
        let leases = if unnamed.is_empty() { HashMap::new() } else { self.leases(now)? };
        if unnamed.iter().all(|layer| leases.contains_key(layer)) {
            return Ok(Collected::default());
        }
        self.free_unnamed(now)
    }

    /// Sweeps if a writer has died, which may have left layers, or a name that is not on the schedule.
    pub fn free_abandoned(&self, now: SystemTime) -> Result<Collected, Error> {
        if self.objects.remove_abandoned()? { self.free_unnamed(now) } else { Ok(Collected::default()) }
    }

    /// The project's own images that are not in use and pass `filter`. A use that began less than a
    /// [period](super::REPORT_PERIOD) ago may not be known yet.
    pub fn prunable(&self, project: &str, filter: &Filter, now: SystemTime) -> Result<Vec<Listed>, Error> {
        let (mut images, leases) = (Vec::new(), self.leases(now)?);
        for found in self.list(project, now)? {
            if filter.passes(&found, now) && !self.may_run_unreported(&found.image, &leases)? {
                images.push(found);
            }
        }
        Ok(images)
    }

    /// Removes what [`Self::prunable`] gave, but for the names that have been used or given to another image since.
    pub fn prune(&self, project: &str, images: &[Listed], filter: &Filter) -> Result<Vec<Listed>, Error> {
        let ids =
            images.iter().map(|it| ImageId::new(project, &it.image.name)).collect::<Result<Vec<_>, _>>()?;
        let chosen = HashMap::<_, _>::from_iter(images.iter().map(|it| (&it.image.name, &it.image)));
        let now = SystemTime::now();
        let qualifies = |found: &Listed| {
            chosen.get(&found.image.name) == Some(&&found.image) && filter.passes(found, now)
        };
        let removed = self.remove_unused(&ids, now, qualifies);
        if !ids.is_empty() {
            self.sweep_or_warn();
        }
        Ok(removed?.into_iter().map(|(_, found)| found).collect())
    }

    /// Which layers of `images` have left the store, whoever's sweep took them.
    pub fn freed_of(&self, images: &[Listed]) -> Result<Collected, Error> {
        let layers = images.iter().flat_map(|it| &it.image.layers);
        let mut gone = HashMap::<_, _>::from_iter(layers.map(|layer| (layer.digest, layer.stored_bytes)));
        self.objects.layers()?.iter().for_each(|layer| _ = gone.remove(layer));
        let one = |stored_bytes| Collected { layers: 1, stored_bytes };
        Ok(gone.into_values().map(one).fold(Collected::default(), std::ops::Add::add))
    }
}
