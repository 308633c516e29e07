//! The calls that describe sandboxes whether or not they have ended.

use dsec_journal::{Activity, Filter, History, Signature};
use dsec_proto::journal::Ended;
use dsec_proto::message::{Done, SandboxInfo, Search, Summary};
use dsec_proto::search::Place;
use dsec_proto::{Call, Code, Fault, Result, SandboxId};
use futures_lite::future;

use super::Sandboxes;

/// A search lets the shard's other calls run after it has looked at so many, or has found so many.
const LOOKS_IN_A_TURN: usize = 512;
const FINDS_IN_A_TURN: usize = 16;

impl Sandboxes {
    /// Answers for this shard.
    pub async fn search(&self, call: &Call, request: Search) -> Result<Done> {
        let filter = Filter::new(&request, call.project.as_deref())?;
        let (mut left, mut after) = (request.limit()?, request.after()?);
        if request.node.is_some_and(|node| node != self.env.node_id) {
            return Ok(Done {});
        }
        let mut starting = self.unrecorded(&filter, after);
        loop {
            let (mut found, last) = self.look(&filter, after);
            found.extend(starting.extract_if(.., |(place, _)| Some(*place) >= last));
            found.sort_by_key(|(place, _)| std::cmp::Reverse(*place));
            // One that was starting may have been recorded since.
            found.dedup_by_key(|(place, _)| *place);
            for (_, summary) in found {
                call.send(summary).await?;
                left -= 1;
                if left == 0 {
                    return Ok(Done {});
                }
            }
            if last.is_none() {
                return Ok(Done {});
            }
            after = last;
            call.unless_failed(async {
                future::yield_now().await;
                Ok(())
            })
            .await?;
        }
    }

    pub(super) fn summarize(&self, id: SandboxId) -> Result<Summary> {
        let machine = self.state.read();
        match (machine.journal().index.history(id), self.get(id)) {
            (Some(history), _) if history.moved_to().is_none() => Ok(self.summary(id, history)),
            (None, Some(starting)) => Ok(Summary { info: starting.info().into(), ..Summary::default() }),
            _ => Err(machine.end_reason(id)),
        }
    }

    /// Describes a sandbox that a create has made, although it may have ended.
    pub fn recall(&self, id: Option<SandboxId>) -> Result<SandboxInfo> {
        let index = self.state.index();
        let found = id.and_then(|id| Some((id, index.history(id)?)));
        let (id, history) = found.ok_or_else(|| Fault::new(Code::SandboxNotFound, "no such sandbox"))?;
        Ok(self.get(id).map_or_else(|| self.recorded_info(id, history), |sandbox| sandbox.info()))
    }

    /// One turn of a search. It also gives where that has stopped, unless nothing is left.
    fn look(&self, filter: &Filter, after: Option<Place>) -> (Vec<(Place, Summary)>, Option<Place>) {
        let (index, mut found) = (self.state.index(), Vec::new());
        for (looks, (place, history)) in (1..).zip(index.newest_first(after)) {
            found.extend(self.select(filter, place, history).map(|summary| (place, summary)));
            if looks == LOOKS_IN_A_TURN || found.len() == FINDS_IN_A_TURN {
                return (found, Some(place));
            }
        }
        (found, None)
    }

    fn select(&self, filter: &Filter, place: Place, history: &History) -> Option<Summary> {
        if !filter.may_select(place, history.signature()) || !history.is_here() {
            return None;
        }
        let ended = history.ended();
        let is_selected = filter
            .selects_life(self.state_of(place.id, ended.as_ref()), ended.map(|it| it.unix_s))
            && filter.selects_activity(&history.activity());
        let mut summary = is_selected.then(|| self.summary(place.id, history))?;
        // They may be megabytes.
        summary.info.annotations = None;
        filter.selects(&summary.info).then_some(summary)
    }

    /// Those that are still starting, and so not yet in the journal.
    fn unrecorded(&self, filter: &Filter, after: Option<Place>) -> Vec<(Place, Summary)> {
        let (index, live) = (self.state.index(), self.live.borrow());
        let select = |info: SandboxInfo| {
            let place = Place::of(&info).ok()?;
            let is_selected = after.is_none_or(|after| place < after)
                && filter.may_select(place, Signature::of(&info))
                && filter.selects_life(&info.state, None)
                && filter.selects_activity(&Activity::default())
                && filter.selects(&info);
            is_selected.then(|| (place, Summary { info: info.into(), ..Summary::default() }))
        };
        let unrecorded = live.values().filter(|sandbox| index.history(sandbox.id()).is_none());
        unrecorded.filter_map(|sandbox| select(sandbox.info())).collect()
    }

    fn summary(&self, id: SandboxId, history: &History) -> Summary {
        let Activity { outcome, commands, cpu_s, stalled_s, .. } = history.activity();
        let (ended_unix_s, end_reason) = history.ended().map(|ended| (ended.unix_s, ended.reason)).unzip();
        let live = self.get(id).filter(|_| history.is_alive());
        let info = live.map_or_else(|| self.recorded_info(id, history), |sandbox| sandbox.info()).into();
        Summary { info, ended_unix_s, end_reason, outcome, commands, cpu_s, stalled_s }
    }

    fn recorded_info(&self, id: SandboxId, history: &History) -> SandboxInfo {
        let info = *history.created().info;
        SandboxInfo {
            state: self.state_of(id, history.ended().as_ref()).into(),
            main_exit_code: history.main_exit_code(),
            annotations: history.annotations(),
            network_rules: history.network_rules().map(|set| set.rules).or(info.network_rules),
            ..info
        }
    }

    fn state_of(&self, id: SandboxId, ended: Option<&Ended>) -> &'static str {
        match ended {
            Some(ended) if ended.reason.code == Code::SandboxLost => "lost",
            Some(_) => "stopped",
            None => self.get(id).map_or("stopping", |sandbox| sandbox.state_name()),
        }
    }
}
