//! Finding sandboxes that may have ended, and what they changed.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use dsec_proto::limits::MAX_SEARCH_RESULTS;
use dsec_proto::message::{self, ListChanges, Pair, Summarize};

use crate::info::{after_epoch, seconds};
use crate::{Client, Error, Result, Sandbox, SandboxInfo};

/// Which sandboxes to find. All that is set must hold. By default it finds all, live and ended.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Search {
    request: message::Search,
    outcomes: Vec<String>,
    blame: Option<String>,
    limit: Option<usize>,
    skips_unreachable_nodes: bool,
}

/// A sandbox, live or ended, with sums over its trajectory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// Once it has ended, its `state` is `stopped` or `lost`. From a search it has no annotations.
    pub info: SandboxInfo,
    pub ended: Option<SystemTime>,
    /// What a call on it now fails with.
    pub end_reason: Option<Error>,
    /// Of its last command: `no_command`, `running`, `succeeded`, `failed`, `timed_out`, `out_of_memory` or `faulted`.
    /// That last one also stands for a sandbox that was lost.
    pub outcome: &'static str,
    pub commands: u64,
    pub cpu: Duration,
    pub stalled: Duration,
}

/// What differs from a sandbox's image.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Changes {
    /// In the order of their paths.
    pub files: Vec<ChangedFile>,
    /// They were too many, so the contents of some folders are left out.
    pub is_abridged: bool,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChangedFile {
    pub path: PathBuf,
    /// `added`, `modified` or `deleted`.
    pub difference: String,
    /// With the kind of file, as in `stat`.
    pub mode: u32,
    pub size_bytes: u64,
    /// A folder whose contents are left out.
    pub is_abridged: bool,
}

impl Search {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.labels.push(Pair::new(name, value));
        self
    }

    pub fn id_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.request.id_prefix = Some(prefix.into());
        self
    }

    /// As its image, its workspace or a toolkit.
    pub fn image(mut self, name: impl Into<String>) -> Self {
        self.request.image = Some(name.into());
        self
    }

    /// With several, any of them.
    pub fn state(mut self, state: impl Into<String>) -> Self {
        self.request.states.get_or_insert_default().push(state.into());
        self
    }

    /// Adds every state but `stopping`, `stopped` and `lost`.
    pub fn live(self) -> Self {
        ["starting", "running", "paused", "halted", "moving"].into_iter().fold(self, Self::state)
    }

    /// As in [`Summary::outcome`]. With several, any of them.
    pub fn outcome(mut self, outcome: impl Into<String>) -> Self {
        self.outcomes.push(outcome.into());
        self
    }

    /// It was lost to a fault with this [blame](crate::Blame), or a command of it failed with one.
    pub fn blame(self, blame: impl ToString) -> Self {
        Self { blame: Some(blame.to_string()), ..self }
    }

    /// The forks of this sandbox, and what was restored from its checkpoints.
    pub fn parent(mut self, id: impl Into<String>) -> Self {
        self.request.parent = Some(id.into());
        self
    }

    pub fn group(mut self, id: impl Into<String>) -> Self {
        self.request.group = Some(id.into());
        self
    }

    /// It had not ended before this time.
    pub fn since(mut self, time: SystemTime) -> Self {
        self.request.since_unix_s = Some(unix_s(time));
        self
    }

    /// It had been created by this time.
    pub fn until(mut self, time: SystemTime) -> Self {
        self.request.until_unix_s = Some(unix_s(time));
        self
    }

    /// Finds only so many of the newest.
    pub fn limit(self, count: usize) -> Self {
        Self { limit: Some(count), ..self }
    }

    /// Otherwise a search fails if a node of the cluster cannot be reached.
    pub fn skip_unreachable_nodes(self) -> Self {
        Self { skips_unreachable_nodes: true, ..self }
    }
}

impl Client {
    /// The live sandboxes that fit, and the ended ones that their nodes still remember, newest first.
    pub async fn search(&self, search: Search) -> Result<Vec<Summary>> {
        let outcomes = search.outcomes.iter().map(|name| message::Outcome::named(name));
        let mut request = message::Search {
            outcomes: Some(outcomes.collect::<dsec_proto::Result<_>>()?),
            blame: search.blame.as_deref().map(message::Blame::named).transpose()?,
            needs_all_nodes: !search.skips_unreachable_nodes,
            ..search.request
        };
        let mut found = Vec::new();
        while let left @ 1.. = search.limit.unwrap_or(usize::MAX) - found.len() {
            request.limit = MAX_SEARCH_RESULTS.min(left.try_into().unwrap_or(u32::MAX));
            let page = self.collect(request.clone(), |it: message::Summary| it).await?;
            let is_last = page.len() < request.limit as usize;
            page.last().into_iter().for_each(|last| request.continue_after(&last.info));
            found.extend(page.into_iter().take(left).map(Summary::from_wire));
            if is_last {
                break;
            }
        }
        Ok(found)
    }
}

impl Sandbox {
    /// It can be read for a time after the sandbox has ended, too.
    pub async fn summary(&self) -> Result<Summary> {
        self.client().ask(Summarize { sandbox: self.id().to_owned() }).await.map(Summary::from_wire)
    }

    /// The files that differ from its image or, if it has ended, that did then. A paused sandbox stays paused.
    pub async fn changes(&self) -> Result<Changes> {
        let message::ChangedFiles { files, is_abridged } =
            self.client().ask(ListChanges { sandbox: self.id().to_owned() }).await?;
        let file = |message::ChangedFile { path, difference, mode, size_bytes, is_abridged }| {
            let (path, difference) =
                (OsString::from_vec(path).into(), message::Difference::label(difference));
            ChangedFile { path, difference, mode, size_bytes, is_abridged }
        };
        Ok(Changes { files: files.into_iter().map(file).collect(), is_abridged })
    }
}

impl Summary {
    fn from_wire(summary: message::Summary) -> Self {
        Self {
            info: SandboxInfo::from_wire(*summary.info),
            ended: summary.ended_unix_s.map(|time| after_epoch(seconds(time))),
            end_reason: summary.end_reason.map(|fault| (*fault).into()),
            outcome: summary.outcome.label(),
            commands: summary.commands,
            cpu: seconds(summary.cpu_s),
            stalled: seconds(summary.stalled_s),
        }
    }
}

fn unix_s(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
