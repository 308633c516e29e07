//! `dsec pause` and `dsec resume`.

use anyhow::Result;
use dsec_sdk::{Client, ErrorKind, Paused};
use futures_util::{StreamExt, stream};
use indicatif::HumanBytes;

use crate::output;
use crate::sandboxes::Selection;

/// Each reads its memory back from swap.
const RESUMES_AT_ONCE: usize = 32;

pub async fn pause(selection: Selection) -> Result<()> {
    let client = Client::from_env().await?;
    let mut lacks_swap = false;
    let mut summary = |paused: Paused| {
        lacks_swap |= paused.count > 0 && !paused.has_swap;
        let (reclaimed, resident) = (HumanBytes(paused.reclaimed_bytes), HumanBytes(paused.resident_bytes));
        format!("reclaimed {reclaimed}, {resident} still in memory")
    };
    let outcome = if let Some(labels) = selection.labels() {
        let paused = client.pause(&labels).await?;
        output::lines([format!("paused {}: {}", paused.count, summary(paused))])
    } else {
        let pause = async |id: &str, sandbox: dsec_sdk::Sandbox| {
            Ok(format!("{id}: {}", summary(sandbox.pause().await?)))
        };
        selection.for_each_id(&client, pause).await
    };
    if lacks_swap {
        eprintln!("dsec: the node has no swap, so only cached files were reclaimed; see `dsec doctor`");
    }
    outcome
}

pub async fn resume(selection: Selection) -> Result<()> {
    let client = Client::from_env().await?;
    let Some(labels) = selection.labels() else {
        return selection
            .for_each_id(&client, async |id, sandbox| sandbox.resume().await.map(|()| id.into()))
            .await;
    };
    let paused = client.list(&labels).await?.into_iter().filter(|sandbox| sandbox.state == "paused");
    let resumes = stream::iter(paused).map(async |sandbox| client.sandbox(sandbox.id).resume().await);
    let outcomes: Vec<_> = resumes.buffer_unordered(RESUMES_AT_ONCE).collect().await;
    output::lines([format!("resumed {}", outcomes.iter().flatten().count())])?;
    // One that was stopped since it was listed no longer has the labels.
    let mut failures = outcomes.into_iter().filter_map(Result::err);
    failures
        .find(|error| error.kind() != ErrorKind::SandboxNotFound)
        .map_or(Ok(()), |error| Err(error.into()))
}
