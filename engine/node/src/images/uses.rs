//! The images that the node is using, by name. All shards note their uses here, and one reports them to the store.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use dsec_image::store::{LEASE_RENEWAL, Use, from_unix_ms, to_unix_ms};
use dsec_image::{Error, Image, ImageId, Store};
use dsec_proto::Result;
use dsec_sched::spec::SandboxSpec;
use tokio::sync::Notify;

use super::fault;
use super::flights::Flights;

/// A name that could expire sooner than this cannot wait for the next report.
const MARGIN: Duration = Duration::from_secs(10);
/// With more uses that have ended, all are settled at once.
const MAX_ENDED: usize = 4096;

static NAMES: Mutex<BTreeMap<ImageId, Name>> = Mutex::new(BTreeMap::new());
/// The last report and its time. It is locked while the next is written, so that they arrive in order.
static REPORTED: Mutex<Option<(Vec<Use>, Instant)>> = Mutex::new(None);
static SECURING: Flights<()> = Flights::new("uses of images that are about to expire");

/// The next report will differ from the last.
pub static CHANGED: Notify = Notify::const_new();

#[derive(Debug, Default)]
struct Name {
    users: usize,
    ended_unix_ms: u64,
    /// A name that was only asked for is never reported, and goes with its last user.
    was_found: bool,
    /// It will not expire before a report has it as ended.
    is_secure: bool,
    /// The end of the last use for which that held.
    secure_until: Option<SystemTime>,
}

/// Names that count as in use for as long as this lives.
#[derive(Debug)]
pub struct InUse(Vec<ImageId>);

impl InUse {
    /// They count from when they are [found](note_found).
    pub fn wanted<'a>(project: &str, names: impl IntoIterator<Item = &'a str>) -> Self {
        Self::new(ids(project, names), false)
    }

    pub fn found<'a>(project: &str, names: impl IntoIterator<Item = &'a str>) -> Self {
        Self::new(ids(project, names), true)
    }

    fn new(ids: Vec<ImageId>, was_found: bool) -> Self {
        let mut all = names();
        for id in &ids {
            let name = all.entry(id.clone()).or_default();
            let was_reported = name.was_found && name.users > 0;
            name.users += 1;
            name.was_found |= was_found;
            if name.was_found && !was_reported {
                CHANGED.notify_one();
            }
        }
        Self(ids)
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut all = names();
        for id in &self.0 {
            let Some(name) = all.get_mut(id) else { continue };
            name.users -= 1;
            if name.users == 0 && name.was_found {
                name.ended_unix_ms = to_unix_ms(SystemTime::now());
                CHANGED.notify_one();
            } else if name.users == 0 {
                all.remove(id);
            }
        }
    }
}

/// Its base, its workspace and its toolkits.
pub fn images_of(spec: &SandboxSpec) -> impl Iterator<Item = &str> {
    [&spec.image].into_iter().chain(&spec.workspace).chain(spec.toolkits.iter().flatten()).map(String::as_str)
}

/// For a caller that has the name [in use](InUse::wanted). After this, it does not expire under that.
///
/// Only a name that may be about to expire waits for the store.
pub async fn note_found(store: &Store, node: u32, project: &str, image: &Image) -> Result<()> {
    let Ok(id) = ImageId::new(project, &image.name) else { return Ok(()) };
    {
        let mut all = names();
        let Some(name) = all.get_mut(&id) else { return Ok(()) };
        if !std::mem::replace(&mut name.was_found, true) {
            CHANGED.notify_one();
        }
        name.is_secure |= has_time(image, name.secure_until);
        if name.is_secure {
            return Ok(());
        }
    }
    let (store, image, key) = (store.clone(), image.clone(), format!("{project} {}", image.name));
    let secure = move || {
        if !has_time(&image, store.settled_use(&id)?) {
            report(&store, node)?;
            store.confirm_use(&id)?;
        }
        names().get_mut(&id).into_iter().for_each(|name| name.is_secure = name.users > 0);
        Ok(())
    };
    SECURING.join(key, move || secure().map_err(fault)).await
}

fn has_time(image: &Image, last_use: Option<SystemTime>) -> bool {
    image.expires(last_use).is_none_or(|due| due > SystemTime::now() + MARGIN)
}

/// Takes over the last engine's report. Uses that lasted then go on until the result is dropped. It blocks.
pub fn inherit(store: &Store, node: u32) -> Result<InUse, Error> {
    let mut reported = lock(&REPORTED);
    let (uses, mut lasting) = (store.reported_uses(node)?, Vec::new());
    for Use { image, ended_unix_ms } in uses.clone() {
        let Some(ended) = ended_unix_ms else {
            lasting.push(image);
            continue;
        };
        let mut all = names();
        let name = all.entry(image).or_default();
        (name.was_found, name.ended_unix_ms) = (true, name.ended_unix_ms.max(ended));
    }
    // An empty one need not be written.
    *reported = reported.take().or(uses.is_empty().then(|| (uses, Instant::now())));
    Ok(InUse::new(lasting, true))
}

/// Writes the node's report, if that has changed or is due to be renewed. It blocks.
pub fn report(store: &Store, node: u32) -> Result<(), Error> {
    let mut reported = lock(&REPORTED);
    let describe = |(id, name): (&ImageId, &mut Name)| {
        let ended_unix_ms = (name.users == 0).then_some(name.ended_unix_ms);
        if ended_unix_ms.is_some() && std::mem::take(&mut name.is_secure) {
            name.secure_until = ended_unix_ms.map(from_unix_ms);
        }
        Use { image: id.clone(), ended_unix_ms }
    };
    let uses = Vec::from_iter(names().iter_mut().filter(|(_, name)| name.was_found).map(describe));
    let is_current = |(last, at): &(Vec<Use>, Instant)| {
        *last == uses && (uses.is_empty() || at.elapsed() < LEASE_RENEWAL / 2)
    };
    if !reported.as_ref().is_some_and(is_current) {
        // A write that fails may still arrive.
        *reported = None;
        store.report_uses(node, uses.clone())?;
        *reported = Some((uses, Instant::now()));
    }
    Ok(())
}

/// The uses that ended at least `age` ago.
pub fn ended(age: Duration) -> Vec<Use> {
    let (all, before) = (names(), to_unix_ms(SystemTime::now() - age));
    let ended = Vec::from_iter(all.iter().filter(|(_, name)| name.users == 0));
    let is_due = |(_, name): &&(_, &Name)| ended.len() > MAX_ENDED || name.ended_unix_ms <= before;
    let describe = |(id, name): &(&ImageId, &Name)| Use {
        image: (*id).clone(),
        ended_unix_ms: Some(name.ended_unix_ms),
    };
    ended.iter().filter(is_due).map(describe).collect()
}

/// Leaves these out of later reports, unless they have been used again. It blocks.
pub fn settle(store: &Store, uses: &[Use]) -> Result<(), Error> {
    store.settle_uses(uses)?;
    let mut all = names();
    for Use { image, ended_unix_ms } in uses {
        if all.get(image).is_some_and(|name| name.users == 0 && Some(name.ended_unix_ms) == *ended_unix_ms) {
            all.remove(image);
        }
    }
    CHANGED.notify_one();
    Ok(())
}

/// For a node whose sandboxes end with it. It blocks.
pub fn end_all(store: &Store, node: u32) -> Result<(), Error> {
    let (mut reported, now) = (lock(&REPORTED), to_unix_ms(SystemTime::now()));
    let describe = |(id, name): (&ImageId, &mut Name)| {
        let ended_unix_ms = Some(if name.users == 0 { name.ended_unix_ms } else { now });
        std::mem::take(&mut name.was_found).then(|| Use { image: id.clone(), ended_unix_ms })
    };
    let uses = Vec::from_iter(names().iter_mut().filter_map(describe));
    if !uses.is_empty() {
        *reported = None;
        // First, since this one write keeps them all.
        store.report_uses(node, uses.clone())?;
        store.settle_uses(&uses)?;
        store.report_uses(node, Vec::new())?;
    }
    Ok(())
}

fn ids<'a>(project: &str, names: impl IntoIterator<Item = &'a str>) -> Vec<ImageId> {
    names.into_iter().filter_map(|name| ImageId::new(project, name).ok()).collect()
}

fn names() -> MutexGuard<'static, BTreeMap<ImageId, Name>> {
    lock(&NAMES)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
