//! Keeps the store tidy with no operator: reports the node's uses of images, removes the names that have expired, and
//! frees their layers. One shard does this for the node, and all nodes of a store do it side by side.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dsec_image::store::{Collected, Filter, LEASE_RENEWAL, REPORT_PERIOD};
use dsec_image::{Error, Store};
use dsec_proto::limits::within;
use dsec_proto::message::{self, PruneImages};
use dsec_proto::{Call, Fault, Result};
use futures_lite::future;
use tracing::{info, warn};

use crate::host::Host;
use crate::images::{self, Requester, STORE_CHANGED, uses};
use crate::layers::Claim;
use crate::runtime::on_own_thread;

/// A use that has ended stays in the node's report for this long, so that a busy image's record is left alone.
const SETTLE_AFTER: Duration = Duration::from_secs(15);
const SETTLE_PERIOD: Duration = Duration::from_secs(5);

/// Between two looks at the store, for a folder and for a bucket, whose requests cost money.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const SHORTEST_REMOTE_PAUSE: Duration = Duration::from_secs(5);
/// By which a node learns of what others have published and removed.
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
/// A pause is at least so many times as long as the look before it, since a sweep reads every record.
const IDLE_SHARE: u32 = 10;

const MAX_UNUSED_S: f64 = 100.0 * 365.0 * 86_400.0;

pub async fn run(host: Rc<Host>) {
    let (timer, node) = (&host.timer, host.settings.node_id);
    let mut pause = REPORT_PERIOD;
    let inherited = loop {
        match in_store(&host, move |store| uses::inherit(store, node)).await {
            Ok(inherited) => break inherited,
            Err(fault) => warn!(%fault, "cannot read which images the last engine used"),
        }
        pause = (pause * 2).min(LONGEST_PAUSE);
        timer.sleep(pause).await;
    };
    let expire = async {
        // Until then, a sandbox that has outlived the last engine may not have noted its images.
        while Claim::any_is_open() {
            timer.sleep(REPORT_PERIOD / 10).await;
        }
        drop(inherited);
        keep_expiring(&host).await;
    };
    future::or(expire, future::or(keep_reporting(&host), keep_settling(&host))).await;
}

/// For an engine whose sandboxes end with it.
pub async fn leave(host: &Host) {
    let node = host.settings.node_id;
    if let Err(fault) = in_store(host, move |store| uses::end_all(store, node)).await {
        warn!(%fault, "cannot report the last uses of images");
    }
}

async fn keep_reporting(host: &Host) {
    let (timer, node, mut has_failed) = (&host.timer, host.settings.node_id, false);
    loop {
        let (began, outcome) = (timer.now(), in_store(host, move |store| uses::report(store, node)).await);
        if let (Err(fault), false) = (&outcome, has_failed) {
            warn!(%fault, "cannot report which images are in use");
        }
        has_failed = outcome.is_err();
        timer.sleep_until(began + REPORT_PERIOD).await;
        if !has_failed {
            timer.before(began + LEASE_RENEWAL, uses::CHANGED.notified()).await;
        }
    }
}

async fn keep_settling(host: &Host) {
    loop {
        host.timer.sleep(SETTLE_PERIOD).await;
        let ended = uses::ended(SETTLE_AFTER);
        if !ended.is_empty()
            && let Err(fault) = in_store(host, move |store| uses::settle(store, &ended)).await
        {
            warn!(%fault, "cannot write when images were last used");
            host.timer.sleep(LONGEST_PAUSE).await;
        }
    }
}

/// Looks often while things happen, and ever more rarely after that.
async fn keep_expiring(host: &Host) {
    let timer = &host.timer;
    let shortest = if host.images.store().is_remote() { SHORTEST_REMOTE_PAUSE } else { SHORTEST_PAUSE };
    if let Err(fault) = in_store(host, |store| store.free_abandoned(SystemTime::now())).await {
        warn!(%fault, "cannot free what was left in the store");
    }
    let mut pause = LONGEST_PAUSE;
    loop {
        let began = timer.now();
        let (is_busy, next_due) = expire(host).await.unwrap_or_else(|fault| {
            warn!(%fault, "cannot remove expired images");
            (false, None)
        });
        pause = if is_busy { shortest } else { (pause * 2).min(LONGEST_PAUSE) };
        let until_due = next_due.map(|due| due.duration_since(SystemTime::now()).unwrap_or_default());
        let (now, longest) = (timer.now(), until_due.map_or(pause, |left| left.min(pause)));
        timer.sleep(((now - began) * IDLE_SHARE).clamp(shortest, 10 * LONGEST_PAUSE)).await;
        if timer.before(now + longest, STORE_CHANGED.notified()).await.is_some() {
            pause = shortest / 2;
        }
    }
}

/// Gives whether there was anything to do, and when the next name is due.
async fn expire(host: &Host) -> Result<(bool, Option<SystemTime>)> {
    let node = host.settings.node_id;
    let expire = move |store: &Store| match uses::report(store, node) {
        // Expiry is what makes room, and it allows for that.
        Ok(()) | Err(Error::DiskFull { .. }) => store.expire(SystemTime::now()),
        Err(error) => Err(error),
    };
    let expired = in_store(host, expire).await?;
    let Collected { layers, stored_bytes } = expired.collected + give_up_unnamed(host).await?;
    if !expired.names.is_empty() || layers > 0 {
        info!(expired = expired.names.len(), layers, stored_bytes, "tidied the store");
    }
    // The report need not go on about names that have gone.
    let mut ended = if expired.names.is_empty() { Vec::new() } else { uses::ended(Duration::ZERO) };
    ended.retain(|it| expired.names.binary_search(&it.image).is_ok());
    if !ended.is_empty() {
        in_store(host, move |store| uses::settle(store, &ended)).await?;
    }
    Ok((expired.any_was_due || layers > 0, expired.next_due))
}

/// Ends the node's leases on idle layers that no image names, and frees those that then have none.
async fn give_up_unnamed(host: &Host) -> Result<Collected> {
    let unnamed = Arc::new(in_store(host, Store::unnamed_layers).await?);
    if unnamed.is_empty() {
        return Ok(Collected::default());
    }
    host.layers.release_if_idle(unnamed.clone()).await;
    in_store(host, move |store| store.free_given_up(&unnamed, SystemTime::now())).await
}

pub async fn prune(host: &Host, call: &Call, request: PruneImages) -> Result<message::Collected> {
    let PruneImages { unused_s, prefix, labels, is_dry_run } = request;
    let unused_s = unused_s.map(|seconds| within("unused_for", seconds, 0.0..=MAX_UNUSED_S)).transpose()?;
    if prefix.as_deref() == Some("") {
        return Err(Fault::invalid("an empty prefix would prune every image: to do that, give unused_for 0"));
    }
    let labels = labels.into_iter().flatten().map(|pair| (pair.name, pair.value)).collect();
    let filter = Filter { unused_for: unused_s.map(Duration::from_secs_f64), prefix, labels };
    let turn = async {
        // So that every node has reported the sandboxes that were made before the call.
        host.timer.sleep(2 * REPORT_PERIOD).await;
        host.threads.prunes.acquire().await.map_err(Fault::internal)
    };
    let _turn = call.unless_failed(turn).await?;
    let view = host.images.view(Requester::of(call));
    let pruned = Arc::new(in_store(host, move |_| view.prune(&filter, is_dry_run)).await?);
    let mut freed = Collected::default();
    if !is_dry_run {
        give_up_unnamed(host).await?;
        STORE_CHANGED.notify_one();
        let pruned = pruned.clone();
        freed = in_store(host, move |store| store.freed_of(&pruned)).await?;
    }
    for image in pruned.iter() {
        call.send(images::describe_listed(image)).await?;
    }
    Ok(message::Collected { layers: freed.layers.into(), stored_bytes: freed.stored_bytes })
}

async fn in_store<T: Send + 'static>(
    host: &Host,
    work: impl FnOnce(&Store) -> Result<T, Error> + Send + 'static,
) -> Result<T> {
    let store = host.images.store().clone();
    on_own_thread(move || work(&store).map_err(images::fault)).await
}
