//! Keeps sandboxes from filling the scratch disk while there is no engine to see it. It runs beside the cache, in the
//! one process that lives as long as they do.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use dsec_container::Containers;
use dsec_linux::Result;
use dsec_sched::disk::Level;
use tracing::warn;

use crate::disk::Disk;

/// Freezes them all while space is low. The next engine ends those that hold too much, and lets the others go on.
pub fn watch_scratch(containers: &Containers, orphan_timeout: Duration) -> Result<Infallible> {
    let (gauge, cgroups) = (containers.gauge()?, containers.cgroups());
    let disk = Disk::new(containers.scratch_bytes, move || gauge.read());
    let mut frozen_since = None;
    loop {
        let asked = Instant::now();
        let turn = containers.take_turn_watching()?;
        // An engine has had a turn.
        frozen_since.take_if(|_| asked.elapsed() > Duration::from_secs(1));
        let space = disk.look().ok();
        let is_low = space.is_some_and(|space| space.level() > Level::Ample);
        cgroups.set_all_frozen(is_low)?;
        if is_low && frozen_since.is_none() {
            warn!("the scratch disk is low and there is no engine, so all sandboxes are frozen");
        }
        frozen_since = is_low.then(|| frozen_since.unwrap_or_else(Instant::now));
        // A frozen VM cannot end itself.
        if frozen_since.is_some_and(|since| since.elapsed() > orphan_timeout) {
            cgroups.kill_all_sandboxes()?;
        }
        drop(turn);
        std::thread::sleep(
            space.filter(|_| !is_low).map_or(Duration::from_millis(200), |space| space.period()),
        );
    }
}
