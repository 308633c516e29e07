//! Who is calling. Projects and tokens are in etcd, and each gateway has a copy, so no call waits for it.

pub mod records;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use dsec_proto::message::NetworkRule;
use dsec_proto::mux::check_token;
use dsec_proto::{Code, Fault, Result, project};
use dsec_sched::quota::{Tree, lineage};
use tokio::sync::watch;
use tokio::time::timeout;

use self::records::{Secret, TokenRecord};

/// How long a token that another gateway has just made may take to get here.
const NEW_TOKEN_TIMEOUT: Duration = Duration::from_millis(500);

/// Tokens that were made by tokens, and so on.
pub const MAX_ISSUERS: usize = 16;

#[derive(Clone, Debug)]
pub enum Caller {
    /// Sees all projects, and makes things in the default one.
    Operator,
    Member {
        project: String,
        token: String,
    },
}

impl Caller {
    pub fn project(&self) -> Option<&str> {
        match self {
            Self::Operator => None,
            Self::Member { project, .. } => Some(project),
        }
    }
}

#[derive(Debug, Default)]
pub struct State {
    pub tree: Tree,
    /// Tells a project from an earlier one of its name.
    pub incarnations: HashMap<String, u64>,
    /// The projects whose sandboxes may have no network.
    pub offline: HashSet<String>,
    pub tokens: HashMap<String, TokenRecord>,
    /// The revision of the last change to any of these.
    pub serial: i64,
}

#[derive(Debug, Default)]
pub struct Iam {
    pub state: RefCell<State>,
    /// That of etcd, as far as it has been followed.
    pub revision: watch::Sender<i64>,
}

impl State {
    /// The default project needs no record.
    pub fn incarnation(&self, project: &str) -> Option<u64> {
        if project == project::DEFAULT { Some(0) } else { self.incarnations.get(project).copied() }
    }

    /// A token's id, and then that of each one that it descends from.
    pub fn issuers<'a>(&'a self, id: &'a str) -> impl Iterator<Item = &'a str> {
        std::iter::successors(Some(id), |id| self.tokens.get(*id)?.issuer.as_deref()).take(MAX_ISSUERS + 1)
    }

    pub fn is_valid(&self, id: &str) -> bool {
        let is_current = |token: &TokenRecord| self.incarnation(&token.project) == Some(token.incarnation);
        self.issuers(id).all(|id| self.tokens.get(id).is_some_and(is_current))
    }

    fn holder_of(&self, secret: &Secret) -> Option<Caller> {
        let record = self
            .tokens
            .get(&secret.id)
            .filter(|record| secret.matches(record) && self.is_valid(&secret.id))?;
        Some(Caller::Member { project: record.project.clone(), token: secret.id.clone() })
    }
}

impl Iam {
    /// A Unix socket is guarded by its permissions, so there a token can only narrow what the caller may do.
    pub async fn identify(
        &self,
        operator_token: Option<&str>,
        has_projects: bool,
        token: Option<&str>,
        is_local: bool,
    ) -> Result<Caller> {
        let wrong = || Fault::new(Code::Unauthenticated, "the token is wrong, or has been revoked");
        let refusal = match operator_token.map(|own| check_token(Some(own), token)) {
            _ if is_local && !(has_projects && token.is_some()) => return Ok(Caller::Operator),
            Some(Ok(())) => return Ok(Caller::Operator),
            Some(Err(fault)) => fault,
            None => wrong(),
        };
        let secret = token.and_then(Secret::parse).filter(|_| has_projects).ok_or(refusal)?;
        let mut revisions = self.revision.subscribe();
        let _ = timeout(
            NEW_TOKEN_TIMEOUT,
            revisions.wait_for(|_| self.state.borrow().tokens.contains_key(&secret.id)),
        )
        .await;
        self.state.borrow().holder_of(&secret).ok_or_else(wrong)
    }

    pub async fn until_revoked(&self, caller: &Caller) -> Fault {
        let Caller::Member { token, .. } = caller else { return std::future::pending().await };
        let _ = self.revision.subscribe().wait_for(|_| !self.state.borrow().is_valid(token)).await;
        revoked()
    }

    pub fn check(&self, caller: &Caller) -> Result<()> {
        match caller {
            Caller::Member { token, .. } if !self.state.borrow().is_valid(token) => Err(revoked()),
            _ => Ok(()),
        }
    }

    pub fn check_rules(&self, project: &str, rules: &[NetworkRule]) -> Result<()> {
        let state = self.state.borrow();
        match lineage(project).find(|project| state.offline.contains(*project)) {
            Some(project) if rules.iter().any(|rule| rule.allow) => Err(Fault::new(
                Code::Forbidden,
                format!("the project '{project}' is offline, so no sandbox of it has a network"),
            )),
            _ => Ok(()),
        }
    }

    pub async fn until_revision(&self, wanted: i64) {
        let _ = self.revision.subscribe().wait_for(|revision| *revision >= wanted).await;
    }
}

fn revoked() -> Fault {
    Fault::new(Code::Unauthenticated, "the token has been revoked")
}
