//! When each image was last used, on any node, at no cost to a create.
//!
//! ```text
//! a use ─▶ the node's memory ─within a second─▶ its report ─once the image is idle─▶ the image's last use
//! ```
//!
//! A report is one object with all that its node is using, so its writes do not grow with the rate of creates.
//! A use leaves a report only after it is settled, and readers look at the two in that order.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::{LEASE_TERM, Store};
use crate::name::{ImageId, SHARED};
use crate::objects::IMAGES;
use crate::{Error, Image};

const REPORTS: &str = "reports";
pub(super) const USED: &str = "used";

/// A node reports what has changed at most this often.
pub const REPORT_PERIOD: Duration = Duration::from_secs(1);
/// A report that is so old is of a node that will not come back for it.
const ABANDONED_AFTER: Duration = Duration::from_hours(24);

/// A project's use of a name, which may be that of a shared image.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Use {
    #[serde(flatten)]
    pub image: ImageId,
    /// `None` while it lasts.
    pub ended_unix_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub last: Option<SystemTime>,
    pub is_in_use: bool,
}

/// An image as a project's list has it.
#[derive(Clone, Debug)]
pub struct Listed {
    pub image: Image,
    pub usage: Usage,
    /// It is another project's, and `usage` has only this one's uses.
    pub is_shared: bool,
}

#[derive(Serialize, Deserialize)]
struct Report {
    uses: Vec<Use>,
}

#[derive(Serialize, Deserialize)]
struct LastUse {
    unix_ms: u64,
}

/// All nodes' reports.
#[derive(Default)]
pub(super) struct Reports {
    /// By the name that was used, the project that used it.
    uses: HashMap<String, Vec<(String, Usage)>>,
    /// Some node may have uses that it had no room to report.
    pub are_incomplete: bool,
}

impl Usage {
    fn ended(at: Option<SystemTime>) -> Self {
        Self { last: at, is_in_use: false }
    }

    fn and(self, other: Self) -> Self {
        Self { last: self.last.max(other.last), is_in_use: self.is_in_use || other.is_in_use }
    }
}

impl Store {
    /// Replaces a node's report. One with a use that lasts must be renewed like a lease.
    pub fn report_uses(&self, node: u32, uses: Vec<Use>) -> Result<(), Error> {
        let key = report_key(node);
        if uses.is_empty() {
            return self.objects.delete(&key);
        }
        self.write_record(&key, &Report { uses }).inspect_err(|error| {
            // An empty one needs no room, and tells the others not to rely on the last.
            if matches!(error, Error::DiskFull { .. }) {
                let _ = self.objects.put_heartbeat(&key, b"");
            }
        })
    }

    /// What the node's last engine left.
    pub fn reported_uses(&self, node: u32) -> Result<Vec<Use>, Error> {
        Ok(self.read_hint::<Report>(&report_key(node))?.map_or_else(Vec::new, |report| report.uses))
    }

    /// Writes uses that have ended beside their images, so that reports can drop them.
    pub fn settle_uses(&self, uses: &[Use]) -> Result<(), Error> {
        let settle = |Use { image: id, ended_unix_ms }: &Use| {
            let (Some(unix_ms), shared) = (*ended_unix_ms, id.in_shared()) else { return Ok(()) };
            if !self.objects.exists(&id.key(IMAGES))? {
                if self.read_hint::<Image>(&shared.key(IMAGES))?.is_none_or(|image| image.is_packed) {
                    return Ok(());
                }
                self.note_last_use(&shared, from_unix_ms(unix_ms))?;
            }
            self.note_last_use(id, from_unix_ms(unix_ms))
        };
        self.for_each(uses, settle).map(drop)
    }

    /// The last use that has been settled.
    pub fn settled_use(&self, id: &ImageId) -> Result<Option<SystemTime>, Error> {
        Ok(self.read_hint(&id.key(USED))?.map(|LastUse { unix_ms }| from_unix_ms(unix_ms)))
    }

    /// [`Self::images`], with their uses.
    pub fn list(&self, project: &str, now: SystemTime) -> Result<Vec<Listed>, Error> {
        let (images, reports) = (self.own_and_shared(project)?, self.reports(now)?);
        let used = HashSet::<String>::from_iter(self.keys(&ImageId::folder(USED, project)?)?);
        self.for_each(images, |(image, is_shared)| {
            let id = ImageId::new(project, &image.name)?;
            let settled = if used.contains(&id.key(USED)) { self.settled_use(&id)? } else { None };
            Ok(Listed { usage: self.usage(&id, &image, &reports, settled)?, image, is_shared })
        })
    }

    pub(super) fn reports(&self, now: SystemTime) -> Result<Reports, Error> {
        let read =
            |(name, written): (String, SystemTime)| match self.read_record(&format!("{REPORTS}/{name}")) {
                Err(Error::Corrupt { .. }) => Ok((None::<Report>, written, true)),
                read => Ok((read?, written, false)),
            };
        let mut reports = Reports::default();
        for (report, written, is_unreadable) in self.for_each(self.objects.list_with_times(REPORTS)?, read)? {
            reports.are_incomplete |= is_unreadable && written + LEASE_TERM >= now;
            for Use { image, ended_unix_ms } in report.into_iter().flat_map(|report| report.uses) {
                let usage = match ended_unix_ms {
                    Some(ended) => Usage::ended(Some(from_unix_ms(ended))),
                    None if written + LEASE_TERM < now => Usage::ended(Some(written)),
                    None => Usage { last: Some(now), is_in_use: true },
                };
                reports
                    .uses
                    .entry(image.name().to_owned())
                    .or_default()
                    .push((image.project().into(), usage));
            }
        }
        Ok(reports)
    }

    /// `settled` must have been read after `reports`.
    pub(super) fn usage(
        &self,
        id: &ImageId,
        image: &Image,
        reports: &Reports,
        settled: Option<SystemTime>,
    ) -> Result<Usage, Error> {
        let (mut all, is_shared) = (Usage::ended(settled), id.project() == SHARED && !image.is_packed);
        for (project, usage) in reports.uses.get(id.name()).into_iter().flatten() {
            let has_its_own = || self.objects.exists(&ImageId::new(project, id.name())?.key(IMAGES));
            if project == id.project() || (is_shared && !has_its_own()?) {
                all = all.and(*usage);
            }
        }
        // An earlier use was of another image with that name.
        Ok(Usage { last: all.last.filter(|last| all.is_in_use || *last >= image.created()), ..all })
    }

    pub(super) fn note_last_use(&self, id: &ImageId, time: SystemTime) -> Result<(), Error> {
        if self.settled_use(id)? >= Some(time) {
            return Ok(());
        }
        self.write_record(&id.key(USED), &LastUse { unix_ms: to_unix_ms(time) })
    }

    pub(super) fn settle_abandoned_reports(&self, now: SystemTime) -> Result<(), Error> {
        for (name, written) in self.objects.list_with_times(REPORTS)? {
            let key = format!("{REPORTS}/{name}");
            if written + ABANDONED_AFTER < now {
                let mut uses = self.read_hint::<Report>(&key)?.map_or_else(Vec::new, |report| report.uses);
                uses.iter_mut().for_each(|it| _ = it.ended_unix_ms.get_or_insert(to_unix_ms(written)));
                self.settle_uses(&uses)?;
                self.objects.delete(&key)?;
            }
        }
        Ok(())
    }

    /// Of the last uses at `keys`, deletes those whose image has gone. `records` are the keys of some that have not.
    pub(super) fn remove_stray_uses(&self, keys: Vec<String>, records: &HashSet<&str>) -> Result<(), Error> {
        let remove = |id: ImageId| {
            let images = [id.key(IMAGES), id.in_shared().key(IMAGES)];
            // It may have been made since.
            if images.iter().any(|key| records.contains(key.as_str())) || self.objects.exists(&images[0])? {
                return Ok(());
            }
            self.objects.delete(&id.key(USED))
        };
        self.for_each(keys.iter().filter_map(|key| ImageId::of_key(key)), remove).map(drop)
    }
}

fn report_key(node: u32) -> String {
    format!("{REPORTS}/{node:08x}.json")
}

pub fn from_unix_ms(unix_ms: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(unix_ms)
}

pub fn to_unix_ms(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis().try_into().unwrap_or(u64::MAX)
}
