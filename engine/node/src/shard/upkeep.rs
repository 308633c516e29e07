//! What checkpoints leave behind once nothing needs them. Each is a task of one shard.

use std::rc::Rc;
use std::time::Duration;

use tracing::warn;

use crate::host::{Host, unavailable};
use crate::images;
use crate::runtime::on_own_thread;

const QUOTA_GROUP_PERIOD: Duration = Duration::from_secs(30);
const EXPIRY_PERIOD: Duration = Duration::from_hours(1);

pub async fn remove_stale_quota_groups(host: Rc<Host>) {
    loop {
        host.timer.sleep(QUOTA_GROUP_PERIOD).await;
        let settings = host.settings.clone();
        if let Err(fault) =
            on_own_thread(move || settings.containers.remove_stale_quota_groups().map_err(unavailable)).await
        {
            warn!(%fault, "cannot tidy the scratch disk");
        }
    }
}

pub async fn remove_expired_checkpoints(host: Rc<Host>) {
    loop {
        host.timer.sleep(EXPIRY_PERIOD).await;
        let store = host.images.store().clone();
        let remove = move || store.remove_expired_checkpoints()?.then(|| store.collect_garbage()).transpose();
        if let Err(fault) = on_own_thread(move || remove().map_err(images::fault)).await {
            warn!(%fault, "cannot remove expired checkpoints");
        }
    }
}
