//! The list of the files that a sandbox has changed. The journal gets it when the sandbox ends.
//!
//! No result depends on it. So it wakes no sandbox, and a stop goes on without it rather than wait for long.

use std::time::Duration;

use dsec_journal::{History, Record, Spill};
use dsec_proto::journal::Changed;
use dsec_proto::message::ChangedFiles;
use dsec_proto::{Call, Code, Fault, Result, SandboxId};
use dsec_sched::sandbox::{Access, Event, INLINE_BYTES, Request};
use tracing::debug;

use super::{Sandbox, Sandboxes};
use crate::journal::spill::{self, Replay};

/// Listing takes milliseconds, unless the store is away or a guest is busy with a pack.
const LAST_LIST_TIMEOUT: Duration = Duration::from_secs(3);
const LIST_TIMEOUT: Duration = Duration::from_secs(30);

impl Sandbox {
    /// Comes before its guest goes out of reach.
    pub(super) async fn note_changes(&self) {
        if self.instance.has_files_in_guest() && !self.instance.is_saved() {
            let changes = self.list_changes(LAST_LIST_TIMEOUT).await;
            self.last_changes.replace(changes.ok().map(Box::new));
        }
    }

    async fn list_changes(&self, timeout: Duration) -> Result<ChangedFiles> {
        let timer = self.context.timer();
        let late = || {
            Fault::new(Code::Unavailable, format!("the sandbox's changes were not listed within {timeout:?}"))
        };
        let listed =
            timer.before(timer.now() + timeout, self.instance.changes()).await.unwrap_or_else(|| Err(late()));
        listed.inspect_err(|fault| debug!(sandbox = %self.id(), %fault, "cannot list changes"))
    }
}

impl Sandboxes {
    pub(super) async fn changes(&self, call: &Call, id: SandboxId) -> Result<ChangedFiles> {
        if let Some(sandbox) = self.get(id) {
            let list = async {
                self.state.access(id, Access::Ready).await?;
                if !sandbox.instance.is_saved() {
                    return sandbox.list_changes(LIST_TIMEOUT).await;
                }
                let message = "the sandbox was paused before its node's engine restarted: resume it to list its changes";
                sandbox.last_changes.borrow().as_deref().cloned().ok_or_else(|| Fault::invalid(message))
            };
            let listed = call.unless_failed(list).await;
            if sandbox.context.end_reason().is_none() {
                return listed;
            }
            call.unless_failed(self.until_removed(id)).await?;
        }
        self.recorded_changes(id).await
    }

    /// For one that has ended, and whose files are about to go.
    pub(super) async fn record_changes(&self, sandbox: &Sandbox) {
        let id = sandbox.id();
        let is_wanted = || self.state.index().history(id).is_some_and(|it| it.is_here() && !it.is_stub());
        if sandbox.is_infra() || !is_wanted() {
            return;
        }
        let changes = if sandbox.instance.has_files_in_guest() {
            // One that was lost may have run on since.
            let was_lost =
                sandbox.context.end_reason().is_some_and(|reason| reason.code == Code::SandboxLost);
            sandbox.last_changes.take().filter(|_| !was_lost).map(|changes| *changes)
        } else {
            sandbox.instance.kill();
            sandbox.list_changes(LAST_LIST_TIMEOUT).await.ok()
        };
        let Some(changes) = changes else { return };
        let Ok(record) = Record::new(changes.clone()) else { return };
        let (folder, sandbox) = (&self.writer.folder, id.to_string());
        let changed = if record.size_bytes() <= INLINE_BYTES as u64 {
            Changed { sandbox, files: Some(changes.into()), spilled_bytes: 0 }
        } else {
            let Ok(file) = spill::write(folder, id, Spill::CHANGES, None, vec![record]).await else { return };
            if !is_wanted() {
                return spill::discard(folder, id, Spill::CHANGES).await;
            }
            Changed { sandbox, files: None, spilled_bytes: file.length }
        };
        self.state.send(Event::Record(changed.into()));
    }

    async fn recorded_changes(&self, id: SandboxId) -> Result<ChangedFiles> {
        let recorded =
            self.state.index().history(id).filter(|it| it.moved_to().is_none()).map(History::changed);
        let missing = || {
            let why =
                "its files could not be read when it ended, or the list has been given up for lack of room";
            Fault::new(
                Code::ResultExpired,
                format!("the node does not know what sandbox {id} changed: {why}"),
            )
        };
        let changed = recorded.ok_or_else(|| self.state.read().end_reason(id))?.ok_or_else(missing)?;
        if let Some(files) = changed.files {
            return Ok(*files);
        }
        let file = Replay::open(&self.writer.folder, id, Spill::CHANGES, changed.spilled_bytes).await?;
        file.ok_or_else(missing)?.next().await?.pop().ok_or_else(missing)?.try_into()
    }

    /// For one that has ended. A stop then changes nothing, and is answered once it has been removed.
    async fn until_removed(&self, id: SandboxId) -> Result<()> {
        self.state.open(Request::Stop(id)).reply().await.map(drop)
    }
}
