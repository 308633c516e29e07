//! Removes names that are unused, with no lock and no conditional delete.
//!
//! ```text
//! removal:  announce the names ─▶ read their uses and records ─▶ delete those that qualify ─▶ withdraw
//! publish:  write the record ─▶ wait out removals of the name ─▶ write it again if it has gone
//! use:      write the report ─▶ wait out removals of the name ─▶ look the name up again
//! ```
//!
//! Each side writes before it reads, so at least one sees the other. A removal that is announced later sees the new
//! record or the use. One that was announced earlier is waited for, and what it did is undone or reported.
//!
//! Removal is how one makes room, so it needs none. On a full store the announcement is empty, and covers every name.
//! Then, and while a node has no room for its report, an image counts as in use if its top layer has any lease.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::Store;
use super::lease::Leases;
use super::uses::{Listed, Reports};
use crate::error::IoResultExt;
use crate::name::ImageId;
use crate::objects::{IMAGES, REMOVALS, nonce};
use crate::{Error, Image};

const MAX_NAMES: usize = 128;
/// A removal begins no delete after this long.
const MAX_TIME: Duration = Duration::from_secs(30);
/// One that is older has died. This leaves room for the retries of its last delete.
const TERM: Duration = Duration::from_mins(3);
const POLL_PERIOD: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
struct Removal {
    images: Vec<ImageId>,
}

impl Store {
    /// For a node that has reported its use of an image. If this succeeds, the name stays while that use lasts.
    pub fn confirm_use(&self, id: &ImageId) -> Result<(), Error> {
        self.wait_out_removals(id)?;
        self.find(id.project(), id.name()).map(drop)
    }

    /// `None` if there is no such image.
    pub(super) fn examine(
        &self,
        id: &ImageId,
        reports: &Reports,
        leases: &Leases,
    ) -> Result<Option<Listed>, Error> {
        let Some(image) = self.read_hint::<Image>(&id.key(IMAGES))? else { return Ok(None) };
        let mut usage = self.usage(id, &image, reports, self.settled_use(id)?)?;
        let is_leased = image.layers.last().is_some_and(|top| leases.contains_key(&top.digest));
        usage.is_in_use = usage.is_in_use
            || (reports.are_incomplete && is_leased)
            || self.may_run_unreported(&image, leases)?;
        Ok(Some(Listed { image, usage, is_shared: false }))
    }

    /// Removes those of `images` that are not in use and for which `qualifies` holds. It frees no layer.
    pub(super) fn remove_unused(
        &self,
        images: &[ImageId],
        now: SystemTime,
        qualifies: impl Fn(&Listed) -> bool + Sync,
    ) -> Result<Vec<(ImageId, Listed)>, Error> {
        // Read once, since there is one for each layer in use, and reports are what a use must write.
        let leases = if images.is_empty() { Leases::new() } else { self.leases(now)? };
        let (mut removed, mut is_full) = (Vec::new(), false);
        for batch in images.chunks(MAX_NAMES) {
            let (key, began) = (format!("{REMOVALS}/{}.json", nonce()), Instant::now());
            match self.write_record(&key, &Removal { images: batch.into() }) {
                Err(Error::DiskFull { .. }) => {
                    is_full = true;
                    self.objects.put_heartbeat(&key, b"")?;
                }
                written => written?,
            }
            let remove = |id: &ImageId, reports: &Reports| match self.examine(id, reports, &leases)? {
                Some(found) if !found.usage.is_in_use && qualifies(&found) => {
                    if began.elapsed() > MAX_TIME {
                        return Err(Errno::TIMEDOUT).during("remove", &self.objects.locate(&id.key(IMAGES)));
                    }
                    Ok(self.objects.delete_durably(&id.key(IMAGES))?.then(|| (id.clone(), found)))
                }
                _ => Ok(None),
            };
            let outcome = self.reports(now).and_then(|mut reports| {
                reports.are_incomplete |= is_full;
                self.for_each(batch, |id| remove(id, &reports))
            });
            // A delete that was given up may still arrive.
            if outcome.is_ok() || !self.is_remote() {
                self.objects.delete(&key)?;
            }
            removed.extend(outcome?.into_iter().flatten());
        }
        Ok(removed)
    }

    /// Returns once every removal of the name that is under way now has ended.
    pub(super) fn wait_out_removals(&self, id: &ImageId) -> Result<(), Error> {
        let began = Instant::now();
        for (key, left) in self.removals()? {
            if self.read_hint::<Removal>(&key)?.is_none_or(|removal| removal.images.contains(id)) {
                while began.elapsed() < left && self.objects.exists(&key)? {
                    thread::sleep(POLL_PERIOD);
                }
            }
        }
        Ok(())
    }

    /// The keys of those that are under way, each with what is left of its term.
    pub(super) fn removals(&self) -> Result<Vec<(String, Duration)>, Error> {
        let mut running = Vec::new();
        for (name, written) in self.objects.list_with_times(REMOVALS)? {
            let key = format!("{REMOVALS}/{name}");
            match TERM.checked_sub(written.elapsed().unwrap_or_default()) {
                Some(left) => running.push((key, left)),
                None => self.objects.delete(&key)?,
            }
        }
        Ok(running)
    }
}
