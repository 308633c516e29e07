//! Which sandboxes a search selects. Most are ruled out without a look at their records.

use std::hash::{DefaultHasher, Hash, Hasher};

use dsec_proto::journal::Finished;
use dsec_proto::limits::within;
use dsec_proto::message::{Blame, Outcome, SandboxInfo, Search, Status};
use dsec_proto::search::Place;
use dsec_proto::{Fault, Result};

const STATES: [&str; 8] =
    ["starting", "running", "paused", "halted", "moving", "stopping", "stopped", "lost"];
/// As many as a sandbox may have, and a worker's own.
const MAX_LABELS: usize = 65;
const ID_DIGITS: usize = 32;

/// Something about a sandbox that never changes, and that a search can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Term<'a> {
    Project(&'a str),
    Label(&'a str, &'a str),
    Image(&'a str),
    Parent(&'a str),
    Group(&'a str),
}

fn image(name: &str) -> Term<'_> {
    Term::Image(name.strip_suffix(":latest").unwrap_or(name))
}

fn terms_of(info: &SandboxInfo) -> impl Iterator<Item = Term<'_>> {
    let images = [&info.image].into_iter().chain(&info.workspace).chain(info.toolkits.iter().flatten());
    let labels = info.labels.iter().map(|label| Term::Label(&label.name, &label.value));
    let ties = [info.parent.as_deref().map(Term::Parent), info.group.as_deref().map(Term::Group)];
    let ties = ties.into_iter().flatten().chain([Term::Project(&info.project)]);
    ties.chain(images.map(|name| image(name))).chain(labels)
}

/// A Bloom filter of a sandbox's terms.
#[derive(Clone, Copy, Debug)]
pub struct Signature([u64; 2]);

impl Signature {
    pub fn of(info: &SandboxInfo) -> Self {
        terms_of(info).collect()
    }

    fn may_have(self, wanted: Self) -> bool {
        self.0.iter().zip(wanted.0).all(|(bits, wanted)| bits & wanted == wanted)
    }
}

impl<'a> FromIterator<Term<'a>> for Signature {
    fn from_iter<I: IntoIterator<Item = Term<'a>>>(terms: I) -> Self {
        terms.into_iter().fold(Self([0; 2]), |Self([low, high]), term| {
            let mut hasher = DefaultHasher::new();
            term.hash(&mut hasher);
            let hash = hasher.finish();
            Self([low | 1 << (hash % 64), high | 1 << (hash >> 58)])
        })
    }
}

/// What some steps add up to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Activity {
    pub outcome: Outcome,
    pub commands: u64,
    pub cpu_s: f64,
    pub stalled_s: f64,
    /// A bit for each blame that a fault has had.
    blames: u8,
}

impl Activity {
    pub(crate) fn running() -> Self {
        Self { outcome: Outcome::Running, commands: 1, ..Self::default() }
    }

    pub(crate) fn of(finished: &Finished) -> Self {
        let Some(exit) = finished.exit.as_ref().filter(|_| finished.fault.is_none()) else {
            let fault = finished.fault.as_deref().map(Self::of_fault);
            return Self { commands: 1, ..fault.unwrap_or_default() };
        };
        let outcome = match exit.status {
            Status::Exited if exit.exit_code == 0 => Outcome::Succeeded,
            Status::TimedOut => Outcome::TimedOut,
            Status::OutOfMemory => Outcome::OutOfMemory,
            _ => Outcome::Failed,
        };
        Self { outcome, commands: 1, cpu_s: exit.cpu_s, stalled_s: exit.stalled_s, blames: 0 }
    }

    /// A command that its caller cut short, as a stop does a server, says nothing of how the rollout went.
    pub(crate) fn of_fault(fault: &Fault) -> Self {
        let outcome = if fault.blamed() == Blame::Caller { Outcome::NoCommand } else { Outcome::Faulted };
        Self { outcome, blames: 1 << fault.blamed().0, ..Self::default() }
    }

    #[must_use]
    pub(crate) fn then(self, next: Self) -> Self {
        Self {
            outcome: if next.outcome == Outcome::NoCommand { self.outcome } else { next.outcome },
            commands: self.commands + next.commands,
            cpu_s: self.cpu_s + next.cpu_s,
            stalled_s: self.stalled_s + next.stalled_s,
            blames: self.blames | next.blames,
        }
    }
}

/// A search that has been checked. A sandbox must pass each of its tests, which cost more in this order.
#[derive(Debug)]
pub struct Filter<'a> {
    search: &'a Search,
    terms: Vec<Term<'a>>,
    signature: Signature,
    id_prefix: String,
}

impl<'a> Filter<'a> {
    /// For a caller that is confined to `project`.
    pub fn new(search: &'a Search, project: Option<&'a str>) -> Result<Self> {
        within("the number of labels", search.labels.len(), 0..=MAX_LABELS)?;
        let states = search.states.as_deref().unwrap_or_default();
        let most_choices = states.len().max(search.outcomes.as_ref().map_or(0, Vec::len));
        within("the number of states or outcomes", most_choices, 0..=2 * STATES.len())?;
        if let Some(state) = states.iter().find(|state| !STATES.contains(&state.as_str())) {
            return Err(Fault::invalid(format!(
                "a state is one of {}, not '{state:.64}'",
                STATES.join(", ")
            )));
        }
        let id_prefix = search.id_prefix.as_deref().unwrap_or_default();
        if id_prefix.len() > ID_DIGITS || !id_prefix.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            let message =
                format!("no sandbox's id begins with '{id_prefix:.64}': an id is {ID_DIGITS} hex digits");
            return Err(Fault::invalid(message));
        }
        let named = [
            project.map(Term::Project),
            search.image.as_deref().map(image),
            search.parent.as_deref().map(Term::Parent),
            search.group.as_deref().map(Term::Group),
        ];
        let labels = search.labels.iter().map(|label| Term::Label(&label.name, &label.value));
        let terms: Vec<_> = named.into_iter().flatten().chain(labels).collect();
        let signature = terms.iter().copied().collect();
        Ok(Self { search, terms, signature, id_prefix: id_prefix.to_ascii_lowercase() })
    }

    pub fn may_select(&self, place: Place, signature: Signature) -> bool {
        signature.may_have(self.signature)
            && self.search.until_unix_s.is_none_or(|until| place.created_unix_s() <= until)
            && (self.id_prefix.is_empty() || place.id.to_string().starts_with(&self.id_prefix))
    }

    pub fn selects_life(&self, state: &str, ended_unix_s: Option<f64>) -> bool {
        let states = self.search.states.as_deref().unwrap_or_default();
        (states.is_empty() || states.iter().any(|wanted| wanted == state))
            && self.search.since_unix_s.zip(ended_unix_s).is_none_or(|(since, ended)| since <= ended)
    }

    pub fn selects_activity(&self, activity: &Activity) -> bool {
        let outcomes = self.search.outcomes.as_deref().unwrap_or_default();
        let has_blame =
            |blame: Blame| activity.blames.checked_shr(blame.0.into()).is_some_and(|it| it & 1 == 1);
        (outcomes.is_empty() || outcomes.contains(&activity.outcome))
            && self.search.blame.is_none_or(has_blame)
            && activity.stalled_s >= self.search.min_stalled_s
    }

    /// A group's infra container is no sandbox to its users.
    pub fn selects(&self, info: &SandboxInfo) -> bool {
        info.layout.is_none() && self.terms.iter().all(|wanted| terms_of(info).any(|term| term == *wanted))
    }
}
