//! A node's pulls: one for all who want an image, and none for a while after one has failed.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dsec_image::{Image, Reuse};
use dsec_proto::{Fault, Result};
use tracing::{info, warn};

use super::fault;
use super::flights::Flights;
use super::view::{Requester, View};

const FAILURE_MEMORY: Duration = Duration::from_secs(5);
const MAX_FAILURES: usize = 4096;

static PULLS: Flights<Image> = Flights::new("pulls");

/// For an image that the store has just been found to lack.
pub async fn if_missing(view: View, requester: Requester<'_>, name: String) -> Result<Image> {
    view.registries.check_pull(&name).map_err(fault)?;
    let key = key(requester, &name);
    let work = {
        let key = key.clone();
        // A pull of this name may have ended since the caller looked.
        move || match (view.find(&name), recent_failure(&key)) {
            (Ok(image), _) => Ok(image),
            (Err(_), Some(fault)) => Err(fault),
            (Err(_), None) => pull(&view, &name, Reuse::IfPresent, key),
        }
    };
    PULLS.join(key, work).await
}

/// Whatever the store has, and however the last pull ended.
pub async fn always(view: View, requester: Requester<'_>, name: String) -> Result<Image> {
    let key = key(requester, &name);
    PULLS.join(key.clone(), move || pull(&view, &name, Reuse::IfIntact, key)).await
}

/// A worker must not get the outcome of the operator's pull, which may have used credentials.
fn key(Requester { project, is_operator }: Requester<'_>, name: &str) -> String {
    format!("{project} {is_operator} {}", name.strip_suffix(":latest").unwrap_or(name))
}

fn pull(view: &View, name: &str, reuse: Reuse, key: String) -> Result<Image> {
    let outcome = view.pull(name, reuse).map_err(fault);
    match &outcome {
        Ok(_) => info!(image = name, "pulled"),
        Err(fault) => warn!(image = name, %fault, "not pulled"),
    }
    let mut failures = failures();
    failures.retain(|other, (ended, _)| *other != key && ended.elapsed() < FAILURE_MEMORY);
    outcome.inspect_err(|fault| {
        if failures.len() < MAX_FAILURES {
            failures.insert(key, (Instant::now(), fault.clone()));
        }
    })
}

fn recent_failure(key: &str) -> Option<Fault> {
    let (_, mut fault) = failures().get(key).filter(|(ended, _)| ended.elapsed() < FAILURE_MEMORY)?.clone();
    fault.message +=
        &format!(" (the node remembers this for {FAILURE_MEMORY:?}; `dsec image pull` asks again)");
    Some(fault)
}

fn failures() -> MutexGuard<'static, BTreeMap<String, (Instant, Fault)>> {
    static FAILURES: Mutex<BTreeMap<String, (Instant, Fault)>> = Mutex::new(BTreeMap::new());
    FAILURES.lock().unwrap_or_else(PoisonError::into_inner)
}
